"""What each call leaves in the page cache, its priority, and what the package reports."""

import ctypes
import mmap
import os
import subprocess
import sys

import hipfile_rs
import hipfile_rs.dcp
import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hipfile_rs import File, Model
from hipfile_rs.safetensors.torch import load_file, save_file

STATE = {str(number): torch.full((1 << 20,), float(number)) for number in range(8)}


def cached_pages(path):
    pages = numpy.memmap(path, mode="r")
    states = numpy.zeros(-(-len(pages) // mmap.PAGESIZE), "uint8")
    address, length = ctypes.c_size_t(pages.ctypes.data), ctypes.c_size_t(len(pages))
    assert ctypes.CDLL(None).mincore(address, length, ctypes.c_size_t(states.ctypes.data)) == 0
    return states & 1


def is_cached(path):
    """Whether the page cache has all of a file. If not, it has little more than the header."""
    share = cached_pages(path).mean()
    assert share == 1 or share < 0.3
    return share == 1


def evict(path):
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture
def path(tmp_path):
    """A model that is not cached."""
    path = tmp_path / "model.safetensors"
    save_file(STATE, path)
    evict(path)
    if is_cached(path):
        pytest.skip("this file system's cache cannot be emptied")
    return path


LOADS = {
    "load_file": load_file,
    "load_into": lambda path, device, **options: hipfile_rs.load_into(
        path, {name: torch.empty_like(it, device=device) for name, it in STATE.items()}, **options
    ),
    "iter_weights": lambda path, device, **options: list(
        hipfile_rs.iter_weights(Model(path, cache="auto"), device, **options)
    ),
    "read": lambda path, device, **options: File(path, cache="auto").read(
        torch.empty(path.stat().st_size, dtype=torch.uint8, device=device), **options
    ),
}


@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
def test_a_load_leaves_its_file_cached_unless_told_not_to(path, device, load):
    for cache in ("bypass", "noreuse"):
        load(path, device, cache=cache)
        assert not is_cached(path)
    load(path, device)
    assert is_cached(path)


def test_opening_a_file_caches_only_its_header(path):
    hipfile_rs.safetensors.safe_open(path, "pt")
    assert cached_pages(path).sum() == 1


def test_only_save_file_is_left_cached_unless_asked(path, device):
    state = {name: tensor.to(device) for name, tensor in STATE.items()}
    save_file(state, path)
    assert is_cached(path)
    save_file(state, path, cache="bypass")
    assert not is_cached(path)
    hipfile_rs.save_async(state, path).result()
    assert not is_cached(path)
    hipfile_rs.save_async(state, path, cache="use").result()
    assert is_cached(path)
    assert all(torch.equal(tensor, STATE[name]) for name, tensor in load_file(path).items())


@pytest.mark.parametrize("options", [{}, {"cache": "use"}])
def test_distributed_checkpoints_and_kv_files_stay_out_unless_asked(path, options):
    folder = path.parent / "step"
    dcp.save(STATE, storage_writer=hipfile_rs.dcp.Writer(folder, **options))
    (shard,) = folder.glob("*.safetensors")
    assert is_cached(shard) == bool(options)
    evict(shard)
    target = {name: torch.zeros_like(tensor) for name, tensor in STATE.items()}
    dcp.load(target, storage_reader=hipfile_rs.dcp.Reader(folder, **options))
    assert is_cached(shard) == bool(options)

    block = path.parent / "block.bin"
    files = [(block, [(STATE["1"].data_ptr(), 1 << 20, 0)])]
    hipfile_rs.transfer_raw("write", files, device="cpu", **options).result()
    assert is_cached(block) == bool(options)


def test_the_variable_overrides_the_default_and_not_the_code(path):
    def load(keywords):
        program = (
            f"import hipfile_rs.safetensors.numpy as it; it.load_file({str(path)!r}{keywords})"
        )
        environment = os.environ | {"HIPFILE_CACHE": "bypass"}
        subprocess.run([sys.executable, "-c", program], env=environment, check=True)

    load("")
    assert not is_cached(path)
    load(", cache='use'")
    assert is_cached(path)


def test_explain_says_whether_the_cache_is_used_and_why(path, device):
    model = Model(path)
    explanation = model.explain(device)
    assert (explanation.uses_cache, explanation.caching) == (True, "Fits")
    assert explanation.backend == ("in place" if device == "cpu" else "staged")
    assert "page cache: used, because" in str(explanation)
    assert model.explain(device, cache="bypass").caching == "BypassRequested"

    tensor = torch.empty(5 << 20, dtype=torch.uint8, device=device)
    with File(path, "r+") as file:
        assert file.explain(tensor, 16 << 20).caching == "Partial"
        assert file.explain(tensor, direction="write").caching == "LargeWrite"
    assert not is_cached(path)


def test_each_call_runs_at_its_priority_and_is_counted(path, device):
    def counts():
        stats = hipfile_rs.stats()["cpu" if device == "cpu" else "cuda:0"]
        moved = sum(totals["bytes"] for totals in stats["read"]["backends"].values())
        return moved, stats["queues"]["high"]["ended"], stats["queues"]["low"]["ended"]

    tensor = torch.zeros(1000, dtype=torch.uint8, device=device)
    file = File(path, priority="low")
    file.read(tensor)
    moved, high, low = counts()
    file.read(tensor, 0, priority="high")
    file.read_batch_async(tensor, [0], [0], 10).result()
    assert counts() == (moved + 1010, high + 1, low + 1)
    load_file(path, device, priority="high")
    save_file({"a": tensor}, path, priority="low")
    assert counts()[1] > high + 1 and counts()[2] > low + 1


@pytest.mark.parametrize("options", [{"cache": "on"}, {"priority": "urgent"}])
def test_an_unknown_choice_is_refused_by_name(path, options):
    for call in (File, Model, load_file, lambda *_, **given: save_file(STATE, path, **given)):
        with pytest.raises(ValueError, match=next(iter(options.values()))):
            call(path, **options)
    with pytest.raises(TypeError, match="cached"):
        File(path, cached=True)
