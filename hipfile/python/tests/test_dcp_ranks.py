"""`hipfile_rs.dcp` on real ranks, over gloo on loopback. This file is also each rank's program."""

import inspect
import os
import shutil
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import hipfile_rs
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hipfile_rs.dcp import Reader, Writer
from torch import distributed
from torch.distributed._shard import sharded_tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

PLACEMENTS = {"rows": Shard(0), "columns": Shard(1), "one_row": Shard(0), "copied": Replicate()}


def whole_tensors():
    torch.manual_seed(0)
    return {
        "rows": torch.randn(1001, 512),
        "columns": torch.randn(64, 3001).bfloat16(),
        "one_row": torch.randn(1, 5),
        "copied": torch.randn(17),
    }


def sharded(tensors):
    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    return {
        name: distribute_tensor(tensor, mesh, [PLACEMENTS[name]], src_data_rank=None)
        for name, tensor in tensors.items()
    }


def zeros():
    return {name: torch.zeros_like(tensor) for name, tensor in whole_tensors().items()}


def share_moved(before, direction):
    """The part of the model's bytes that this rank has read (0) or written (1)."""
    counts = hipfile_rs.bytes_moved()
    moved = sum(counts[backend][direction] - before[backend][direction] for backend in counts)
    return moved / sum(tensor.nbytes for tensor in whole_tensors().values())


class DyingWriter(Writer):
    def write_data(self, plan, planner):
        written = super().write_data(plan, planner)
        distributed.barrier()
        if distributed.get_rank() == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return written


def die_midway(folder):
    dcp.save({"model": sharded(zeros())}, storage_writer=DyingWriter(folder / "ours"))


def save(folder):
    state = {"model": sharded(whole_tensors()), "step": 12}
    dcp.save(
        {"model": state["model"]},
        storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "torch"), save_distributed=True),
    )
    before = hipfile_rs.bytes_moved()
    future = dcp.async_save(state, storage_writer=Writer(folder / "ours"))
    for tensor in state["model"].values():
        tensor.to_local().zero_()
    future.result()
    assert 0.45 < share_moved(before, 1) < 0.55
    save_two_chunks_on_each_rank(folder)
    fail_on_one_rank(folder)


def save_two_chunks_on_each_rank(folder):
    rank = distributed.get_rank()
    whole = torch.arange(12.0).view(4, 3)
    shards = [
        sharded_tensor.Shard.from_tensor_and_offsets(whole[row : row + 1], [row, 0], rank)
        for row in (rank, rank + 2)
    ]
    state = {"rows": sharded_tensor.init_from_local_shards(shards, 4, 3)}
    future = dcp.async_save(state, storage_writer=Writer(folder / "chunks"))
    whole.zero_()
    future.result()
    dcp.load(state, storage_reader=Reader(folder / "chunks"))
    assert [int(shard.tensor[0, 0]) for shard in shards] == [3 * rank, 3 * rank + 6]


def fail_on_one_rank(folder):
    rank = distributed.get_rank()
    with pytest.raises(dcp.CheckpointException, match="unseen"):
        dcp.load({"step": 0}, storage_reader=Reader(folder / ["ours", "unseen"][rank]))
    state = {str(rank): torch.ones(1, dtype=[torch.float, torch.cdouble][rank])}
    with pytest.raises(dcp.CheckpointException, match="complex128"):
        dcp.save(state, storage_writer=Writer(folder / "failed"))


def load(folder):
    expected = {name: tensor.to_local() for name, tensor in sharded(whole_tensors()).items()}
    for name, values in [("ours", {"step": 0}), ("torch", {})]:
        state = {"model": sharded(zeros()), **values}
        before = hipfile_rs.bytes_moved()
        dcp.load(state, storage_reader=Reader(folder / name))
        # Columns that lie close together may be read with the gaps between them.
        assert 0.3 < share_moved(before, 0) < 0.5
        found = {name: tensor.to_local() for name, tensor in state["model"].items()}
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        assert state.get("step", 12) == 12


def environment(**variables):
    inherited = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return inherited | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **variables}


def run_ranks(work, count, *arguments):
    """The exit code of each rank. `torchrun` would stop them all when one dies."""
    command = [sys.executable, inspect.getfile(work), work.__name__, *arguments]
    ranks = [
        subprocess.Popen(command, env=environment(RANK=it, LOCAL_RANK=it, WORLD_SIZE=str(count)))
        for it in map(str, range(count))
    ]
    try:
        return [rank.wait(timeout=180) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def torchrun(work, count, folder):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", f"--nproc-per-node={count}"]
    command = [*launcher, *options, __file__, work.__name__, folder]
    subprocess.run(command, env=environment(), timeout=180, check=True)


def test_killed_save_leaves_nothing_and_two_ranks_save_what_three_load(tmp_path):
    victim, survivor = run_ranks(die_midway, 2, tmp_path)
    assert survivor != 0
    assert victim == -signal.SIGKILL
    assert not (tmp_path / "ours").exists()
    assert len(list((tmp_path / ".ours.draft").glob("shard-*"))) == 2
    retry = Writer(tmp_path / "ours")
    retry.set_up_storage_writer(is_coordinator=True)
    assert not any((tmp_path / ".ours.draft").glob("shard-*")), (
        "the space is free before the retry writes"
    )
    del retry

    torchrun(save, 2, tmp_path)
    assert not (tmp_path / ".ours.draft").exists()
    files = sorted((tmp_path / "ours").glob("*.safetensors"))
    assert len(files) == 2
    torchrun(load, 3, tmp_path)

    state = {"model": zeros()}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path / "ours")))
    torch.testing.assert_close(state["model"], whole_tensors(), rtol=0, atol=0)

    for lost in files:
        damaged = shutil.copytree(tmp_path / "ours", tmp_path / f"without-{lost.stem}")
        (damaged / lost.name).unlink()
        with pytest.raises(ValueError, match="a file is missing"):
            Reader(damaged)


def be_a_rank(functions):
    """Calls the function that the command line names, with its arguments. The last is a folder."""
    work, *arguments, folder = sys.argv[1:]
    distributed.init_process_group(
        "gloo",
        init_method=f"file://{folder}/{work}.store",
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=timedelta(seconds=120),
    )
    functions[work](*arguments, Path(folder))
    distributed.destroy_process_group()


if __name__ == "__main__":
    be_a_rank(globals())
