"""The sleep backend on each rank, over an allocator of host memory that acts as vLLM's does."""

import os
import resource
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import hipfile_rs
import pytest
import rank
import torch
from models import TENSOR_PARALLEL

SIZE = 1 << 20
TAGS = ["weights", "runtime", "kv_cache", "weights"]


class Allocator:
    def __init__(self):
        from vllm.device_allocator import AllocationData

        self.tensors = [torch.randint(1, 256, (SIZE,), dtype=torch.uint8) for _ in TAGS]
        self.pointer_to_data = {
            tensor.data_ptr(): AllocationData((0, SIZE, tensor.data_ptr(), 0), tag)
            for tensor, tag in zip(self.tensors, TAGS, strict=True)
        }
        last = self.tensors[-1].data_ptr()
        snapshot = [{"address": last, "blocks": [{"state": "active", "address": last}]}]
        self.allocator_and_pools = {"weights": [(SimpleNamespace(snapshot=lambda: snapshot), None)]}
        self._wanted = [tensor.clone() for tensor in self.tensors]

    def sleep(self, offload_tags):
        assert offload_tags == ()
        for tensor, allocation in zip(self.tensors, self.pointer_to_data.values(), strict=True):
            tensor.zero_()
            allocation.is_asleep = True

    def wake_up(self, tags):
        for allocation in self.pointer_to_data.values():
            if tags is None or allocation.tag in (*tags, "runtime"):
                allocation.is_asleep = False

    def change(self, index):
        self._wanted[index][-1] = self.tensors[index][-1] = self.tensors[index][-1] ^ 1

    def are_whole(self):
        return list(map(torch.equal, self.tensors, self._wanted))


@contextmanager
def sleeper(model, folder):
    with (
        rank.engine(model, *TENSOR_PARALLEL),
        mock.patch.dict(os.environ, HIPFILE_SLEEP_FOLDER=str(folder / "sleep")),
    ):
        from vllm.device_allocator.sleep_mode_backend import SleepModeBackendFactory

        backend, allocator = SleepModeBackendFactory.get_backend_class("hipfile")(), Allocator()
        with mock.patch("vllm.device_allocator.get_mem_allocator_instance", lambda: allocator):
            yield backend, allocator


def sleep_several_times(model, folder):
    with sleeper(model, folder) as (backend, allocator):
        for wanted_bytes in (3 * SIZE, 0, SIZE):
            _, before = rank.bytes_moved()
            backend.suspend()
            assert rank.bytes_moved()[1] - before == wanted_bytes
            backend.resume(["kv_cache"])
            assert allocator.are_whole() == [False, True, False, False]
            backend.resume(["weights"])
            assert allocator.are_whole() == [True, True, False, True]
            if wanted_bytes == 0:
                allocator.change(0)
        assert list((folder / "sleep").iterdir()) == []

        backend.suspend({allocator.tensors[-1].data_ptr()})
        del allocator.pointer_to_data[allocator.tensors[0].data_ptr()]
        backend.resume()
        assert allocator.are_whole() == [False, True, False, False]


def test_it_writes_what_has_changed_and_wakes_what_is_asked_for(on_ranks, llama, tmp_path):
    on_ranks(sleep_several_times, llama, tmp_path)


@contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * SIZE if rank.number == 1 else -1, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def sleep_on_a_full_disk(model, folder):
    with sleeper(model, folder) as (backend, allocator):
        with full_disk(), pytest.raises(RuntimeError, match="stays awake.*too large"):
            backend.suspend()
        assert all(allocator.are_whole())
        backend.suspend()
        backend.resume()
        assert allocator.are_whole() == [True, True, False, True]


def test_every_rank_stays_awake_if_one_cannot_write(on_ranks, llama, tmp_path):
    on_ranks(sleep_on_a_full_disk, llama, tmp_path)


def wake_from_a_damaged_file(model, folder):
    with sleeper(model, folder) as (backend, allocator):
        backend.suspend()
        links = Path("/proc/self/fd").iterdir()
        path = next(link for link in links if folder / "sleep" in link.resolve().parents)
        with open(path, "r+b", buffering=0) as file:
            first = file.read(1)
            os.pwrite(file.fileno(), b"\0", 0)
            for _ in range(2):
                with pytest.raises(hipfile_rs.ChecksumError):
                    backend.resume()
            with pytest.raises(RuntimeError, match="woken first"):
                backend.suspend()
            os.pwrite(file.fileno(), first, 0)
        backend.resume()
        assert allocator.are_whole() == [True, True, False, True]


def test_a_damaged_file_never_wakes(on_ranks, llama, tmp_path):
    on_ranks(wake_from_a_damaged_file, llama, tmp_path)
