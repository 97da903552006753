"""One run of one peer: what it is to do, its clock, and the checks of its bytes."""

import ctypes
import json
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

MIB = 1 << 20
PAGE = 4096
DEVICE = "cuda:0"


@dataclass
class Job:
    # The input, a safetensors file. A peer that reads a plain range takes its first `size` bytes.
    path: Path
    size: int
    # It has the `kv` group's files.
    folder: Path
    # An empty folder, which is removed after the run.
    output: Path
    repeats: int
    is_cold: bool
    seconds: float = 0.0
    cpu_seconds: float = 0.0

    @contextmanager
    def clock(self) -> Iterator[None]:
        """Times its block, until the GPU has done all that the block queued."""
        if self.is_cold:
            with open(self.path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        torch.cuda.synchronize()
        cpu_start = time.process_time()
        start = time.perf_counter()
        yield
        torch.cuda.synchronize()
        self.seconds = time.perf_counter() - start
        self.cpu_seconds = time.process_time() - cpu_start

    def tensor_ends(self) -> dict[str, int]:
        """The offset in the input at which each tensor ends."""
        return tensor_ends(self.path)

    def tensors(self) -> dict[str, torch.Tensor]:
        """The input's tensors, on the GPU."""
        from safetensors.torch import load_file

        return load_file(self.path, DEVICE)

    def check(self, found: bytes, offset: int) -> None:
        """Checks that `found` are the input's bytes from `offset` on."""
        if not found or found != read_at(self.path, offset, len(found)):
            raise ValueError(f"wrong bytes at offset {offset}")


def unmap_pages(path: Path) -> None:
    """Empties the mappings of `path` that a library has left, whose pages could not be evicted."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    for line in Path("/proc/self/maps").read_text().splitlines():
        if line.endswith(f" {path.resolve()}"):
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            madvise(start, end - start, mmap.MADV_DONTNEED)


def read_at(path: Path, offset: int, length: int) -> bytes:
    with open(path, "rb") as file:
        return os.pread(file.fileno(), length, offset)


def tensor_ends(path: Path) -> dict[str, int]:
    """The offset in the file at which each tensor ends."""
    length = int.from_bytes(read_at(path, 0, 8), "little")
    header = json.loads(read_at(path, 8, length))
    header.pop("__metadata__", None)
    return {name: 8 + length + entry["data_offsets"][1] for name, entry in header.items()}


def sync(path: Path) -> None:
    """Makes a file or a folder durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
