"""The weight transfer engine on each rank, beside vLLM's own reload of the same weights."""

import logging
from contextlib import contextmanager
from pathlib import Path
from unittest import TestCase, mock

import hipfile_rs
import pytest
import rank
import torch
import transformers
from models import SMALL, TENSOR_PARALLEL, digest, make, tensors_of

SERVED = "hipfile_rs._vllm.served"


def versions_of(model, count):
    """Each differs from the last in a hundredth of its values. All ranks get the same."""
    generator = torch.Generator().manual_seed(0)
    state = dict(sorted(tensors_of(Path(model)).items()))
    for _ in range(count):
        changed = {
            name: torch.rand(it.shape, generator=generator) < 0.01 for name, it in state.items()
        }
        state = {
            name: torch.where(changed[name], -it.float(), it.float()).to(it.dtype)
            for name, it in state.items()
        }
        yield state


class Server:
    """A rank's engine and model. Rank 0 is the trainer too."""

    def __init__(self, config, feed):
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
        from vllm.model_executor.model_loader import get_model

        self.config, self.model = config, get_model(vllm_config=config)
        self.engine = WeightTransferEngineFactory.create_engine(
            config.weight_transfer_config, config, torch.device("cpu"), self.model
        )
        self.engine.init_transfer_engine(self.engine.parse_init_info({"feed": str(feed)}))
        self.publisher = hipfile_rs.Publisher(feed)

    def publish(self, state):
        torch.distributed.barrier()
        if rank.number == 0:
            self.publisher.publish(state)
        torch.distributed.barrier()

    def fetch(self, **info):
        self.engine.start_weight_update()
        self.engine.receive_weights(self.engine.parse_update_info(info))

    def finish(self):
        """Gives what it has logged."""
        with TestCase().assertLogs("vllm.hipfile") as log:
            logging.getLogger("vllm.hipfile").info("finishing")
            self.engine.finish_weight_update()
        return "\n".join(log.output)

    def update(self, state):
        self.publish(state)
        before = self.digests()
        self.fetch(version=hipfile_rs.version_of(state))
        assert self.digests() == before
        log = self.finish()
        self.assert_has(state)
        return log

    def digests(self):
        return {name: digest(tensor) for name, tensor in self.model.named_parameters()}

    def reload(self, state):
        from vllm.model_executor.model_loader import reload

        reload.start_reload(self.model)
        self.model.load_weights(iter(state.items()))
        reload.finish_reload(self.model, self.config.model_config, torch.device("cpu"))

    def assert_has(self, state):
        found = self.digests()
        self.reload(state)
        assert found == self.digests()


@contextmanager
def serve(model, feed, *flags):
    transfer = ("--weight-transfer-config", '{"backend": "hipfile"}')
    with rank.engine(model, *flags, *transfer) as config:
        yield Server(config, feed)


def follow(model, feed, flags):
    with serve(model, feed, *flags) as server:
        first, second, third, fourth, fifth, sixth = versions_of(model, 6)
        assert "loaded version 0 whole" in server.update(first)
        assert "applied version 1 in place" in server.update(second)
        assert "version" not in server.update(second)
        server.publish(third)
        assert "applied version 3 in place" in server.update(fourth)
        server.reload(first)
        assert "loaded version 3 whole" in server.update(fourth)
        wider = {name: tensor.float() for name, tensor in fifth.items()}
        assert "cannot apply deltas" in server.update(wider)
        assert "loaded version 5 whole" in server.update(sixth)


@pytest.mark.parametrize("flags", [TENSOR_PARALLEL, ("-pp", "3")], ids=["tensor", "pipeline"])
def test_a_server_follows_in_place_whenever_it_has_the_base(on_ranks, tmp_path, flags):
    config = transformers.LlamaConfig(**SMALL | {"num_hidden_layers": rank.COUNT})
    on_ranks(follow, make(tmp_path / "model", config), tmp_path / "feed", flags)


def follow_with_no_kernel(model, feed, kernel):
    with (
        mock.patch(f"vllm.model_executor.layers.{kernel}"),
        serve(model, feed, *TENSOR_PARALLEL) as server,
    ):
        return [server.update(state) for state in versions_of(model, 3)][-1]


def test_experts_are_changed_in_place(on_ranks, experts, tmp_path):
    kernel = "fused_moe.unquantized_fused_moe_method.UnquantizedFusedMoEMethod._setup_kernel"
    for log in on_ranks(follow_with_no_kernel, experts, tmp_path, kernel):
        assert "applied version 2 in place" in log


def test_fp8_weights_and_scales_that_no_kernel_repacks_are_too(on_ranks, fp8, tmp_path):
    kernel = "quantization.fp8.init_fp8_linear_kernel"
    for log in on_ranks(follow_with_no_kernel, fp8, tmp_path, kernel):
        assert "applied version 2 in place" in log


def test_it_follows_through_a_prefix(on_ranks, llama, prefix):
    on_ranks(follow, llama, prefix, TENSOR_PARALLEL)


def follow_with_a_kernel_that_repacks(model, feed):
    with serve(model, feed, *TENSOR_PARALLEL) as server:
        # No checksum covers a slice of columns.
        layer = server.model.model.layers[0].mlp.down_proj
        repack = lambda layer: layer.weight.data.copy_(layer.weight.flip(1))
        layer.quant_method.process_weights_after_loading = repack
        return [server.update(state) for state in versions_of(model, 2)][-1]


def test_a_layout_that_is_not_the_files_is_reloaded_whole(on_ranks, llama, tmp_path):
    for log in on_ranks(follow_with_a_kernel_that_repacks, llama, tmp_path):
        assert "loaded version 1 whole" in log


def follow_with_no_plan(model, feed):
    layerwise = mock.patch.dict("os.environ", VLLM_RELOAD_MODE="layerwise")
    with layerwise, serve(model, feed, *TENSOR_PARALLEL) as server:
        return "".join(server.update(state) for state in versions_of(model, 2))


def test_a_model_with_no_plan_is_given_whole_tensors(on_ranks, llama, tmp_path):
    for log in on_ranks(follow_with_no_plan, llama, tmp_path):
        assert "has no plan" in log and "loaded version 1 whole" in log


def fail_before_the_change(model, feed):
    with serve(model, feed, *TENSOR_PARALLEL) as server:
        (state,), before = versions_of(model, 1), server.digests()
        with pytest.raises(ValueError, match="no version yet"):
            server.fetch()
        server.publish(state)
        with pytest.raises(ValueError, match="newest version is"):
            server.fetch(version="0123456789abcdef")
        torch.distributed.barrier()
        if rank.number == 0:
            (path,) = feed.iterdir()
            with path.open("r+b") as file:
                file.seek(-5000, 2)
                file.write(b"damage")
        torch.distributed.barrier()
        with pytest.raises(ValueError, match="checksum"):
            server.fetch()
        assert server.digests() == before
        assert "compute_logits" not in vars(server.model)


def test_an_empty_stale_or_damaged_feed_changes_nothing(on_ranks, llama, tmp_path):
    on_ranks(fail_before_the_change, llama, tmp_path)


def fail_halfway_on_one_rank(model, feed):
    with serve(model, feed, *TENSOR_PARALLEL) as server:
        (state,) = versions_of(model, 1)
        server.publish(state)
        server.fetch()
        failure = RuntimeError("the GPU has failed") if rank.number == 1 else None
        failing = mock.patch(f"{SERVED}.logger.info", side_effect=failure)
        with failing, pytest.raises(RuntimeError, match="the GPU has failed"):
            server.engine.finish_weight_update()
        for serving in (server.model, server.model.compute_logits):
            with pytest.raises(RuntimeError, match="failed halfway"):
                serving(torch.zeros(1))
        server.update(state)
        assert not {"forward", "compute_logits"} & set(vars(server.model))


def test_no_rank_serves_after_one_has_failed_halfway(on_ranks, llama, tmp_path):
    on_ranks(fail_halfway_on_one_rank, llama, tmp_path)


def fetch_while_the_trainer_publishes(model, feed):
    with serve(model, feed, *TENSOR_PARALLEL) as server:
        first, second = versions_of(model, 2)
        server.publish(first)
        if rank.number == 0:
            server.engine.start_weight_update()
            server.engine._fetching.result()
        server.publish(second)
        if rank.number != 0:
            server.engine.start_weight_update()
        server.finish()
        server.assert_has(second)


def test_ranks_that_find_different_versions_fetch_again(on_ranks, llama, tmp_path):
    on_ranks(fetch_while_the_trainer_publishes, llama, tmp_path)


@pytest.mark.parametrize("is_sender", [True, False])
def test_the_trainers_side_publishes_and_drives_its_client(tmp_path, is_sender):
    from hipfile_rs.vllm import TrainerInitInfo
    from vllm.distributed.weight_transfer import ModuleSource, WeightTransferTrainerFactory

    model, client = torch.nn.Linear(4, 4), mock.Mock()
    info = TrainerInitInfo(tmp_path, rank=0 if is_sender else 1)
    sender = WeightTransferTrainerFactory.trainer_init(
        info, client=client, source=ModuleSource(model)
    )
    wanted = [mock.call.init_weight_transfer_engine({"feed": str(tmp_path)})]
    for publishes_first in (False, True):
        model.bias.data += 1
        version = hipfile_rs.version_of(model.state_dict())
        if publishes_first:
            sender.publish()
            model.bias.data += 1
        sender.send_weights()
        wanted += [mock.call.start_weight_update(), mock.call.update_weights({"version": version})]
        wanted += [mock.call.finish_weight_update()]
    assert client.mock_calls == (wanted if is_sender else [])
    newest = hipfile_rs.Follower(tmp_path, "cpu").fetch()
    assert (newest.number, newest.version) == (1, version) if is_sender else newest is None
