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
from child import Json

MIB = 1 << 20
PAGE = 4096
DEVICE = "cuda:0"


def open_device(device: str = DEVICE) -> None:
    """The first use of the device starts its driver, which is no part of a run."""
    torch.zeros(1, device=device).item()


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@dataclass(frozen=True)
class Entry:
    """A tensor, and its place in its file."""

    start: int
    end: int
    shape: list[int]


class Clock:
    seconds = 0.0
    cpu_seconds = 0.0

    @contextmanager
    def clock(self) -> Iterator[None]:
        """Times its block, until the GPU has done all that the block queued."""
        synchronize()
        cpu_start = time.process_time()
        start = time.perf_counter()
        yield
        synchronize()
        self.seconds = time.perf_counter() - start
        self.cpu_seconds = time.process_time() - cpu_start

    def run(self, moved: int) -> Json:
        """The last block's figures, as the Rust side reads them."""
        return {"bytes": moved, "seconds": self.seconds, "cpu_seconds": self.cpu_seconds}


@dataclass
class Job(Clock):
    # The input, a safetensors file. A peer that reads a plain range takes its first `size` bytes.
    path: Path
    size: int
    # It has the `kv` group's files.
    folder: Path
    # An empty folder, which is removed after the run.
    output: Path
    repeats: int = 1
    is_cold: bool = False

    @contextmanager
    def clock(self) -> Iterator[None]:
        if self.is_cold:
            with open(self.path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with super().clock():
            yield

    def header(self) -> dict[str, Entry]:
        return read_header(self.path)

    def tensors(self) -> dict[str, torch.Tensor]:
        """The input's tensors, on the GPU."""
        from safetensors.torch import load_file

        return dict(load_file(self.path, DEVICE))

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


def read_header(path: Path) -> dict[str, Entry]:
    length = int.from_bytes(read_at(path, 0, 8), "little")
    header = json.loads(read_at(path, 8, length))
    header.pop("__metadata__", None)
    entries = {}
    for name, entry in header.items():
        start, end = (8 + length + offset for offset in entry["data_offsets"])
        entries[name] = Entry(start, end, entry["shape"])
    return entries


def words(offset: int, length: int, device: str) -> torch.Tensor:
    """The input's bytes from `offset` on, as hipfile/cli/src/harness/input.rs makes them."""

    # PyTorch's integers are signed, so the shifts need a mask, and the factors wrap.
    def mix(word: torch.Tensor, shift: int) -> torch.Tensor:
        return word ^ ((word >> shift) & ((1 << 64 - shift) - 1))

    index = torch.arange(offset // 8, (offset + length) // 8, device=device)
    word = mix((index + 1) * (0x9E3779B97F4A7C15 - 2**64), 30)
    return mix(word * (0xBF58476D1CE4E5B9 - 2**64), 27).view(torch.uint8)


def sync(path: Path) -> None:
    """Makes a file or a folder durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
