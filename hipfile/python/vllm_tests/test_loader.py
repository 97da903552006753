"""`--load-format hipfile` gives each rank the weights that vLLM's own loader gives it."""

import logging
import os
import re
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from unittest import TestCase, mock

import hipfile_rs
import pytest
import rank
import torch
from models import TENSOR_PARALLEL, digest, tensors_of
from safetensors.torch import load_file, save_file

PIPELINE_PARALLEL = ("--pipeline-parallel-size", str(rank.COUNT))
EXPERT_PARALLEL = (*TENSOR_PARALLEL, "--enable-expert-parallel", "--enable-ep-weight-filter")
PLAN = ("--model-loader-extra-config", '{"plan": true}')
NO_PLAN = ("--model-loader-extra-config", '{"plan": false}')

RELOAD = "vllm.model_executor.model_loader.reload"
FP8_MODULE = "vllm.model_executor.layers.quantization.fp8"


class Load(NamedTuple):
    digests: dict[str, str]
    bytes_read: int
    log: str

    def counts(self):
        """How many tensors went straight into parameters, and how many were read whole."""
        found = re.search(r"read (\d+) tensors straight into parameters, and (\d+) whole", self.log)
        assert found, self.log
        return int(found[1]), int(found[2])


def load(path, flags, change=None):
    """Loads a model on this rank, up to where vLLM would repack it for kernels that it lacks."""
    with rank.engine(path, *flags) as config, ExitStack() as stack:
        from vllm.model_executor.model_loader import get_model_loader
        from vllm.utils.torch_utils import set_default_torch_dtype

        stack.enter_context(set_default_torch_dtype(config.model_config.dtype))
        # An FP8 layer picks its kernel when it is built, and most CPUs have none.
        stack.enter_context(mock.patch(f"{FP8_MODULE}.init_fp8_linear_kernel"))
        loader = get_model_loader(config.load_config)
        model = loader.create_model(config, config.model_config)
        for parameter in model.parameters():
            parameter.data.fill_(3)
        if change is not None:
            change(model, stack)
        log = stack.enter_context(TestCase().assertLogs("vllm.hipfile"))
        logging.getLogger("vllm.hipfile").info("loading")
        before, _ = rank.bytes_moved()
        loader.load_weights(model, config.model_config)
        after, _ = rank.bytes_moved()
        assert not any(hasattr(parameter, "_ckpt") for parameter in model.parameters())
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return Load({name: digest(t) for name, t in tensors}, after - before, "\n".join(log.output))


@pytest.fixture
def compare(on_ranks):
    """Loads with both formats, checks that the weights are equal, and gives our loads."""

    def compare(path, *flags, extra=PLAN, change=None):
        stock = on_ranks(load, path, flags, change)
        ours = on_ranks(load, path, (*flags, "--load-format", "hipfile", *extra), change)
        for wanted, found in zip(stock, ours, strict=True):
            assert wanted.bytes_read == 0
            assert found.digests == wanted.digests
        # Each rank has its own part of the model.
        assert stock[0].digests != stock[1].digests
        return ours

    return compare


def size_of(folder):
    files = Path(folder).glob("*.safetensors")
    return sum(tensor.nbytes for file in files for tensor in load_file(file).values())


def test_each_rank_reads_only_its_slices_straight_into_its_parameters(compare, smollm):
    for loaded in compare(smollm, *TENSOR_PARALLEL):
        assert loaded.counts() == (272, 0)
        assert loaded.bytes_read / size_of(smollm) == pytest.approx(1 / 3, abs=0.01)


def test_a_pipeline_stage_reads_only_its_layers(compare, smollm):
    _, middle, _ = compare(smollm, *PIPELINE_PARALLEL)
    assert middle.counts() == (10 * 9, 0)
    assert middle.bytes_read < size_of(smollm) / 3


def test_weights_that_are_transposed_and_converted_go_by_the_plan(compare, gpt2):
    # Its own activation cannot be built without vLLM's kernels.
    activation = ("--hf-overrides", '{"activation_function": "relu"}')
    for loaded in compare(gpt2, *TENSOR_PARALLEL, *activation, "--dtype", "bfloat16"):
        assert loaded.counts() == (76, 0)
        assert loaded.bytes_read < 0.4 * size_of(gpt2)


@pytest.mark.parametrize("flags", [TENSOR_PARALLEL, EXPERT_PARALLEL], ids=["sliced", "dealt out"])
def test_experts_go_by_the_plan(compare, experts, flags):
    for loaded in compare(experts, *flags):
        assert loaded.counts()[1] == 0
        assert loaded.bytes_read / size_of(experts) == pytest.approx(1 / 3, abs=0.01)


def test_without_a_plan_every_tensor_is_read_whole(compare, smollm):
    for loaded in compare(smollm, *TENSOR_PARALLEL, extra=NO_PLAN):
        assert loaded.bytes_read == size_of(smollm)


def test_without_a_plan_other_ranks_experts_are_not_read(compare, experts):
    foreign_bytes = 2 * 4 * 3 * 192 * 192 * torch.bfloat16.itemsize
    for loaded in compare(experts, *EXPERT_PARALLEL, extra=NO_PLAN):
        assert loaded.bytes_read == size_of(experts) - foreign_bytes


def double_the_norm(model, _stack):
    model.model.norm.weight.weight_loader = lambda own, given: own.data.copy_(2 * given)


def test_a_tensor_that_the_model_computes_on_is_the_only_one_read_whole(compare, llama):
    for loaded in compare(llama, *TENSOR_PARALLEL, change=double_the_norm):
        assert loaded.counts() == (20, 1)


def clear_and_demand_embeddings(model, stack):
    double_the_norm(model, stack)
    load_weights, head = model.load_weights, model.lm_head.weight
    load_head = head.weight_loader
    head.weight_loader = lambda own, given: (own.data.zero_(), load_head(own, given))

    def load_and_check(weights):
        loaded = load_weights(weights)
        assert "model.embed_tokens.weight" in loaded
        return loaded

    model.load_weights = load_and_check


def test_each_call_of_the_models_loader_has_every_name(compare, llama):
    for loaded in compare(llama, *TENSOR_PARALLEL, change=clear_and_demand_embeddings):
        assert loaded.counts() == (20, 1)


def have_little_room(_model, stack):
    stack.enter_context(mock.patch("hipfile_rs._vllm.whole.room_on", lambda _: 300_000))


def collect(model, stack):
    have_little_room(model, stack)
    load_weights = model.load_weights
    model.load_weights = lambda weights: load_weights([(name, it[...]) for name, it in weights])


def test_a_model_that_collects_its_tensors_gets_only_those_that_the_device_has_room_for(
    compare, llama
):
    for loaded in compare(llama, *TENSOR_PARALLEL, extra=NO_PLAN, change=have_little_room):
        assert loaded.bytes_read == size_of(llama)
    for loaded in compare(llama, *TENSOR_PARALLEL, extra=NO_PLAN, change=collect):
        assert "on the host" in loaded.log
        assert 300_000 < loaded.bytes_read < size_of(llama) * 0.6


def make_traces_cheap(_model, stack):
    stack.enter_context(mock.patch("hipfile_rs._vllm.loader.TRACE_COST_BYTES", 1000))


def test_a_plan_is_made_only_if_it_spares_enough_bytes(compare, llama):
    for loaded in compare(llama, *TENSOR_PARALLEL, extra=()):
        assert "would cost more than it saves" in loaded.log
    for loaded in compare(llama, *TENSOR_PARALLEL, extra=(), change=make_traces_cheap):
        assert loaded.counts() == (21, 0)


def derive_a_buffer_once(model, _stack):
    load_weights = model.load_weights

    def load_and_derive(weights):
        loaded = load_weights(weights)
        if not hasattr(model, "derived"):
            model.register_buffer("derived", 2 * model.lm_head.weight)
        return loaded

    model.load_weights = load_and_derive


def keep_the_norm(model, _stack):
    model.model.norm.weight.weight_loader = lambda _, given: model.register_buffer("kept", given)


def collect_and_compute(model, stack):
    double_the_norm(model, stack)
    load_weights = model.load_weights
    model.load_weights = lambda weights: load_weights(list(weights))


def lack_a_private_part(_model, stack):
    stack.enter_context(mock.patch(f"{RELOAD}.bake._TargetGuard", None))


def plan_wrongly(_model, stack):
    from hipfile_rs._vllm.plan_check import check_release
    from vllm.model_executor.model_loader.reload import plan

    check_release.cache_clear()
    stock = plan._dest
    stack.enter_context(mock.patch.object(plan, "_dest", lambda *given: stock(*given).clone()))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (derive_a_buffer_once, "reads the destination"),
        (keep_the_norm, "keeps a tensor of the checkpoint"),
        (collect_and_compute, "collects its tensors"),
        (lack_a_private_part, "has no plan"),
        (plan_wrongly, "planned a sample wrongly"),
    ],
)
def test_the_iterator_takes_over_where_a_plan_could_be_wrong(compare, llama, change, reason):
    for loaded in compare(llama, *TENSOR_PARALLEL, change=change):
        assert reason in loaded.log
        assert loaded.bytes_read == size_of(llama)


def as_one_file(llama, folder):
    shutil.copy(llama / "config.json", folder)
    return tensors_of(llama)


def test_a_quantized_models_weights_and_scales_go_by_the_plan(compare, fp8):
    for loaded in compare(fp8, *TENSOR_PARALLEL):
        assert loaded.counts() == (len(tensors_of(fp8)), 0)


@pytest.mark.parametrize("extra", [PLAN, NO_PLAN], ids=["plan", "no plan"])
def test_a_packed_model_loads_as_the_plain_one_does(on_ranks, llama, tmp_path, extra):
    tensors = as_one_file(llama, tmp_path)
    hipfile_rs.save_async(tensors, tmp_path, shard_bytes=500_000, packed=True).result()
    stock = on_ranks(load, llama, TENSOR_PARALLEL)
    ours = on_ranks(load, tmp_path, (*TENSOR_PARALLEL, "--load-format", "hipfile", *extra))
    assert [loaded.digests for loaded in ours] == [loaded.digests for loaded in stock]


def test_a_pickled_model_is_left_to_vllm(compare, llama, tmp_path):
    torch.save(as_one_file(llama, tmp_path), tmp_path / "pytorch_model.bin")
    for loaded in compare(tmp_path, *TENSOR_PARALLEL):
        assert "not plain safetensors" in loaded.log


def test_a_weight_that_the_files_lack_is_an_error(on_ranks, llama, tmp_path):
    tensors = as_one_file(llama, tmp_path)
    del tensors["model.norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="not initialized.*model.norm.weight"):
        on_ranks(load, tmp_path, (*TENSOR_PARALLEL, "--load-format", "hipfile"))


def start_and_reload(path):
    """Takes the whole of vLLM's way to a model, and then its way to fresh weights."""
    with rank.engine(path, *TENSOR_PARALLEL, "--load-format", "hipfile") as config:
        from vllm.model_executor.model_loader import get_model, get_model_loader

        model = get_model(vllm_config=config)
        weights = get_model_loader(config.load_config).get_all_weights(config.model_config, model)
        return digest(model.model.norm.weight), {name: digest(tensor) for name, tensor in weights}


def test_vllm_builds_a_model_and_gets_its_weights_again(on_ranks, llama, tmp_path):
    wanted = {name: digest(tensor) for name, tensor in as_one_file(llama, tmp_path).items()}
    for norm, weights in on_ranks(start_and_reload, llama):
        assert norm == wanted["model.norm.weight"]
        assert weights == wanted


def upload(folder, prefix):
    for path in folder.iterdir():
        with hipfile_rs.File(f"{prefix}/{path.name}", "w") as file:
            file.write(path.read_bytes())


@pytest.mark.parametrize(("extra", "share"), [((), 1 / 3), (NO_PLAN, 1)], ids=["plan", "no plan"])
def test_a_model_on_s3_loads_as_its_folder_does_with_no_local_copy(
    on_ranks, llama, prefix, extra, share
):
    upload(llama, prefix)
    with hipfile_rs.File(f"{prefix}/not-in-the-index.safetensors", "w") as file:
        file.write(b"It is never opened.")
    stock = on_ranks(load, llama, TENSOR_PARALLEL)
    ours = on_ranks(load, prefix, (*TENSOR_PARALLEL, "--load-format", "hipfile", *extra))
    for wanted, found in zip(stock, ours, strict=True):
        assert found.digests == wanted.digests
        assert found.bytes_read / size_of(llama) == pytest.approx(share, abs=0.02)
    copied = {path.name for path in Path(os.environ["VLLM_ASSETS_CACHE"]).rglob("*")}
    assert "config.json" in copied
    assert not any(name.endswith(".safetensors") for name in copied)


def bytes_moved_by_configuring(url):
    before = rank.bytes_moved()
    with rank.engine(url, *TENSOR_PARALLEL, "--load-format", "hipfile") as config:
        assert config.model_config.model_weights == url
    return sum(rank.bytes_moved()) - sum(before)


def test_the_process_that_vllm_forks_its_workers_from_makes_no_transfer(on_ranks, llama, prefix):
    upload(llama, prefix)
    assert on_ranks(bytes_moved_by_configuring, prefix) == [0] * rank.COUNT


def test_vllm_gets_the_weights_again_from_s3(on_ranks, llama, prefix, tmp_path):
    wanted = as_one_file(llama, tmp_path)
    save_file(wanted, tmp_path / "model.safetensors")
    upload(tmp_path, prefix)
    for _, weights in on_ranks(start_and_reload, prefix):
        assert weights == {name: digest(tensor) for name, tensor in wanted.items()}


def test_a_prefix_that_we_cannot_load_says_why(on_ranks, llama, prefix, tmp_path):
    flags = (*TENSOR_PARALLEL, "--load-format", "hipfile")
    with pytest.raises(FileNotFoundError, match="no object under"):
        on_ranks(load, prefix, flags)
    torch.save(as_one_file(llama, tmp_path), tmp_path / "pytorch_model.bin")
    upload(tmp_path, prefix)
    with pytest.raises(FileNotFoundError, match="has no safetensors"):
        on_ranks(load, prefix, flags)


def refusal_of_format(url, load_format):
    with pytest.raises(ValueError) as raised, rank.engine(url, "--load-format", load_format):
        pass
    return str(raised.value)


def test_vllm_still_refuses_s3_for_its_own_formats(on_ranks, llama, prefix):
    upload(llama, prefix)
    for refusal in on_ranks(refusal_of_format, prefix, "safetensors"):
        assert "from object storage" in refusal
