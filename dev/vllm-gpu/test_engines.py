"""Real vLLM on a GPU has the same parameters and gives the same tokens with our plug-ins as without."""

import os
import resource
from unittest import mock

import hipfile_rs
import inside
import models
import pytest
import torch
from engines import WORK
from trainer import Trainer

MODELS = ["dense", "experts", "fp8"]

# All of each prompt but its last token is in whole blocks.
BLOCK_TOKENS = 64
PROMPTS = [blocks * BLOCK_TOKENS + 1 for blocks in range(2, 18)]
BYTES_PER_TOKEN = 18 * 2 * 8 * 128 * 2


@pytest.fixture(scope="session")
def wanted(engines):
    return {model: engines[f"{model}-stock"](inside.behaviour) for model in MODELS}


def test_an_fp8_model_starts_by_plan_as_with_the_default_loader(engines, wanted):
    engine = engines["fp8-ours"]
    assert "straight into parameters" in engine(inside.take_log)
    assert engine(inside.behaviour) == wanted["fp8"]


@pytest.mark.parametrize("plan", [True, False])
@pytest.mark.parametrize("model", ["dense", "experts"])
def test_either_way_to_load_gives_the_default_loaders_model(engines, wanted, model, plan):
    engine = engines[f"{model}-ours"]
    engine(inside.take_log)
    before, _ = engine(inside.bytes_moved)
    engine(inside.load_again, "hipfile", plan=plan)
    assert engine(inside.bytes_moved)[0] - before > 0.99 * models.size_of(engine.folder)
    assert ("straight into parameters" in engine(inside.take_log)) == plan
    assert engine(inside.behaviour) == wanted[model]


def test_tensors_that_are_kept_take_a_bounded_part_of_the_gpu(engines):
    from hipfile_rs._vllm import whole

    file = hipfile_rs.Model(WORK / "dense")
    arguments = [whole.Shard(file, dict(file.tensors))], file.tensors, torch.device("cuda", 0)
    with mock.patch.object(whole, "room_on", lambda _: 1e9):
        assert all(tensor.is_cuda for _, tensor in whole.read_whole(*arguments))
        kept = dict(whole.read_whole(*arguments))
    assert 1e9 < sum(tensor.nbytes for tensor in kept.values() if tensor.is_cuda) < 1.5e9
    assert all(
        torch.equal(kept[name].cuda(), it) for name, it in models.state_of(WORK / "dense").items()
    )


def test_kv_blocks_come_back_for_many_prompts_at_once(engines):
    engine = engines["dense-kv"]
    engine(inside.generate, PROMPTS, 1, at_once=True)
    from_the_gpu = engine(inside.generate, PROMPTS, 2)
    engine(inside.forget)
    before, _ = engine(inside.bytes_moved)
    engine(inside.generate, PROMPTS, 1, at_once=True)
    read = engine(inside.bytes_moved)[0] - before
    assert read == sum(length - 1 for length in PROMPTS) * BYTES_PER_TOKEN
    assert engine(inside.generate, PROMPTS, 2) == from_the_gpu


def test_damaged_kv_files_are_computed_and_stored_again(engines):
    engine, prompt = engines["dense-kv"], [1601]
    engine(inside.forget)
    older = set((WORK / "kv").rglob("*.bin"))
    computed = engine(inside.generate, prompt, 4)
    from_the_gpu = engine(inside.generate, prompt, 4)
    engine(inside.forget)
    files = sorted(set((WORK / "kv").rglob("*.bin")) - older)
    sound = [path.read_bytes() for path in files]
    assert len(files) == 1600 // BLOCK_TOKENS
    for path in files[::2]:
        path.write_bytes(bytes(path.stat().st_size))
    for path in files[1::4]:
        os.truncate(path, 4096)

    assert engine(inside.generate, prompt, 4) == computed
    engine(inside.forget)
    assert [path.name for path, it in zip(files, sound) if path.read_bytes() != it] == []
    before, _ = engine(inside.bytes_moved)
    assert engine(inside.generate, prompt, 4) == from_the_gpu
    assert engine(inside.bytes_moved)[0] - before == 1600 * BYTES_PER_TOKEN


def test_a_sleep_frees_the_gpu_and_an_unchanged_model_is_not_written_again(engines, wanted):
    engine = engines["dense-ours"]
    size = models.size_of(engine.folder)
    for _ in range(2):
        free, (read, written) = torch.cuda.mem_get_info()[0], engine(inside.bytes_moved)
        engine(inside.call, "sleep", 1)
        assert torch.cuda.mem_get_info()[0] - free > size
        engine(inside.call, "wake_up", ["weights"])
        engine(inside.call, "wake_up", ["kv_cache"])
        assert engine(inside.behaviour) == wanted["dense"]
    read_by_now, written_by_now = engine(inside.bytes_moved)
    assert read_by_now - read > 0.99 * size
    assert written_by_now - written < size / 20


def sleep_on_a_full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, limits[1]))
    try:
        inside.llm.sleep(1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def has_driver_mapped_cache():
    return inside.worker().model_runner.extensible_kv_cache is not None


def test_a_model_whose_sleep_fails_goes_on_serving(engines, wanted):
    engine = engines["dense-kv"]
    assert engine(has_driver_mapped_cache)
    # The second time, its prompts' blocks come from files, as they will from then on.
    engine(inside.behaviour)
    before = engine(inside.behaviour)
    assert before[0] == wanted["dense"][0]
    with pytest.raises(RuntimeError, match="stays awake.*too large"):
        engine(sleep_on_a_full_disk)
    engine(inside.call, "wake_up")
    assert engine(inside.behaviour) == before
    engine(inside.call, "sleep", 1)
    engine(inside.call, "wake_up")
    assert engine(inside.behaviour) == before


@pytest.mark.parametrize("model", MODELS)
def test_a_chain_of_updates_gives_what_vllms_own_reload_does(engines, wanted, folder, model):
    engine, stock = engines[f"{model}-ours"], engines[f"{model}-stock"]
    trainer = Trainer(engine, folder)
    for number in range(3):
        trainer.step()
        engine(inside.take_log)
        before = engine(inside.behaviour)
        trainer.sender.publish()
        assert engine(inside.behaviour) == before
        trainer.sender.send_weights()
        # vLLM gives the fused matrices of this FP8 model one scale, which changes their bytes.
        assert ("in place" in engine(inside.take_log)) == (number > 0 and model != "fp8")
        stock(inside.reload, stock.folder, trainer.seeds)
        assert engine(inside.behaviour) == stock(inside.behaviour) != before

    if model == "dense":
        engine(inside.call, "sleep", 2)
        engine(inside.call, "wake_up")
        trainer.sender.send_weights()
        assert engine(inside.behaviour) == stock(inside.behaviour)
    for each in (engine, stock):
        each(inside.reload, each.folder, [])
