"""`Run` under `torchrun`, over gloo on loopback. This file is also each rank's program."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import flip
from hipfile_rs import Run
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def training(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(301, 700), torch.nn.Linear(700, 5))
    if distributed.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (distributed.get_world_size(),)))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def train(state):
    state["model"](torch.ones(2, 301)).square().sum().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def whole(state):
    """Each parameter and its first moment."""
    moments = state["optimizer"].state
    pairs = [(it, moments[it]["exp_avg"]) for it in state["model"].parameters()]
    gather = (lambda it: it.full_tensor()) if distributed.is_initialized() else (lambda it: it)
    return [gather(tensor.detach()).clone() for pair in pairs for tensor in pair]


def on_each_rank(folder):
    rank = distributed.get_rank()
    state, run = training(0), Run(folder, keep=2)
    assert run.resume(state) is None
    history = {}
    for step in (1, 2, 3):
        train(state)
        run.save(step, state | {"own": {rank: rank + step}})
        history[step] = whole(state)
    run.wait()

    # Only the second rank reads this file.
    if rank == 0:
        torch.save(history[2], folder / "expected.pt")
        flip(next(folder.glob("step-3/shard-00002-*")), "model.0.weight", 0)
    distributed.barrier()
    state = training(1) | {"own": {rank: None}}
    with pytest.warns(RuntimeWarning, match="step 3 is damaged.*shard-00002"):
        assert Run(folder).resume(state) == 2
    assert state["own"] == {rank: rank + 2}
    train(state)
    torch.testing.assert_close(whole(state), history[3], rtol=0, atol=0)

    with pytest.raises(KeyError, match="only-on-1"):
        run.resume({"own": {0: None}} if rank == 0 else {"only-on-1": None})
    with pytest.raises(ValueError, match="1 is before 2"):
        run.save(1, state).result()


def test_ranks_agree_on_a_step_and_another_number_of_them_can_resume_it(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([*launch, *meeting, __file__, tmp_path], env=variables, check=True, timeout=300)
    assert sorted(path.name for path in tmp_path.glob("step-*")) == ["step-2", "step-3"]

    state = training(2)
    with pytest.warns(RuntimeWarning, match="step 3 is damaged"):
        assert Run(tmp_path).resume(state) == 2
    torch.testing.assert_close(whole(state), torch.load(tmp_path / "expected.pt"), rtol=0, atol=0)


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    on_each_rank(Path(sys.argv[1]))
    distributed.destroy_process_group()
