"""`save_async` and its pool."""

import fcntl
import os
import signal
import subprocess
import sys
import threading
import weakref

import hipfile_rs
import pytest
import safetensors.torch as stock
import torch
from conftest import freed, needs_gpu
from hipfile_rs import SnapshotPool, _native, _pack, save_async
from hipfile_rs.dcp import Stager


def awkward_state(device):
    weight = torch.randn(300, 500, device=device)
    return {
        "weight": torch.nn.Parameter(weight),
        "tied": weight,
        "transposed": weight.T,
        "columns": weight[:, 3:200:2],
        "expanded": weight[0].expand(7, 500),
        "conjugate": torch.randn(9, dtype=torch.complex64, device=device).conj(),
        "half": torch.randn(70_001, device=device).bfloat16(),
        "empty": torch.empty(0, 4, device=device),
        "step": torch.tensor(7),
        "on_cpu": torch.arange(100_000),
    }


def copy_to_cpu(state):
    return {name: tensor.detach().cpu().clone() for name, tensor in state.items()}


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


POOLS = {
    "default": None,
    "empty": {},
    "small": {"device_bytes": 300_000, "pinned_bytes": 1_000_000},
    "pinned": {"pinned_bytes": 8 << 20},
}


@pytest.mark.parametrize("sizes", POOLS.values(), ids=POOLS)
def test_later_changes_are_not_saved(device, tmp_path, sizes):
    pool = None if sizes is None else SnapshotPool(**sizes)
    state = awkward_state(device)
    saves = []
    for step in range(3):
        path = tmp_path / f"{step}.safetensors"
        saves.append((path, copy_to_cpu(state), save_async(state, path, pool=pool)))
        for name in ["tied", "half", "step", "on_cpu"]:
            state[name].add_(1)
    for path, expected, future in saves:
        assert future.result() is None
        assert_equal(stock.load_file(path), expected)


@pytest.fixture
def locked(tmp_path):
    """Keeps saves of shards to `tmp_path` waiting, until it is called."""
    descriptor = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    yield lambda: fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def test_snapshots_share_one_budget_and_ctrl_c_ends_the_wait_past_it(tmp_path, locked, monkeypatch):
    # With this many ranks, each has about 20 MiB.
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(_native.pinned_budget() // (20 << 20)))
    state = {"weight": torch.ones(8 << 20, dtype=torch.uint8)}
    waiting = [save_async(state, tmp_path, shard_bytes=1) for _ in range(2)]
    assert _native.pinned_budget() < 8 << 20
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        save_async(state, tmp_path, shard_bytes=1)
    locked()
    assert [future.result() for future in waiting] == [None, None]
    assert _native.pinned_budget() > 16 << 20
    with pytest.raises(MemoryError, match="available for a snapshot"):
        Stager().stage({"huge": torch.zeros(1).expand(100 << 20)})


def test_layouts_past_the_scratch_memory_go_through_a_file(device, tmp_path, monkeypatch):
    monkeypatch.setattr(_pack, "SCRATCH_BYTES", 20_000)
    monkeypatch.setattr(_pack, "PIECE_BYTES", 10_000)
    sizes = []
    map_new_file = _pack._map_new_file
    monkeypatch.setattr(
        _pack, "_map_new_file", lambda path, size: sizes.append(size) or map_new_file(path, size)
    )
    state = awkward_state(device)
    save_async(state, tmp_path / "m").result()
    assert sizes[0] >= state["transposed"].nbytes + state["columns"].nbytes
    assert_equal(stock.load_file(tmp_path / "m"), copy_to_cpu(state))
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_future_keeps_no_tensor(device, tmp_path):
    state = {"weight": torch.full((1 << 22,), 3.0, device=device)}
    storage = weakref.ref(state["weight"].untyped_storage())
    future = save_async(state, tmp_path / "m")
    state.clear()
    assert storage() is None
    torch.zeros(1 << 22, device=device)
    future.result()
    assert stock.load_file(tmp_path / "m")["weight"].eq(3).all()


@needs_gpu
def test_snapshot_is_at_its_point_of_the_current_stream(tmp_path):
    weight = torch.zeros(1 << 22, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        weight.fill_(1)
        future = save_async({"weight": weight}, tmp_path / "m")
        weight.fill_(2)
    future.result()
    torch.cuda.synchronize()
    assert stock.load_file(tmp_path / "m")["weight"].eq(1).all()


def test_shards_and_metadata(device, tmp_path):
    state = awkward_state(device)
    save_async(state, tmp_path / "m", metadata={"step": "7"}, shard_bytes=1 << 20).result()
    assert hipfile_rs.Model(tmp_path / "m").metadata == {"step": "7"}
    shards = [stock.load_file(path) for path in (tmp_path / "m").glob("*.safetensors")]
    assert len(shards) > 1
    assert_equal({name: shard[name] for shard in shards for name in shard}, copy_to_cpu(state))


def test_bad_input_is_refused_and_the_old_file_stays(device, tmp_path):
    path = tmp_path / "m"
    path.write_bytes(b"old")
    for value, kind, words in [
        (3, TypeError, "'bad' is a int"),
        (freed(torch.ones(4, 4, device=device).T), ValueError, "'bad' has no storage"),
        (torch.eye(2).to_sparse(), ValueError, "sparse"),
        (torch.ones(2, device="meta"), ValueError, "meta"),
        (torch.ones(2, dtype=torch.complex128), ValueError, "complex128"),
    ]:
        with pytest.raises(kind, match=words):
            save_async({"good": torch.ones(2), "bad": value}, path)
    with pytest.raises(ValueError, match="negative"):
        SnapshotPool(pinned_bytes=-1)
    with pytest.raises(FileNotFoundError):
        save_async({"good": torch.ones(2)}, tmp_path / "missing" / "m").result()
    assert path.read_bytes() == b"old"


def test_exit_finishes_a_save(device, tmp_path):
    program = (
        "import sys, torch, hipfile_rs\n"
        "hipfile_rs.save_async({'ones': torch.ones(1 << 24, device=sys.argv[1])}, sys.argv[2])"
    )
    subprocess.run([sys.executable, "-c", program, device, tmp_path / "m"], check=True, timeout=120)
    assert stock.load_file(tmp_path / "m")["ones"].eq(1).all()
