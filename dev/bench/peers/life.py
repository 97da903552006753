"""One step in a file's life, taken by new processes that have only imported PyTorch.

Bytes are made and checked by the input's formula, so that only the library reads the file.
"""

import json
import multiprocessing
import os
import resource
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
from job import DEVICE, Job, read_at
from tunings import peers_of

# A process that is forked from a server which has no GPU context starts in a fraction of the time.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["life"])

_ready: Any = None


@dataclass(frozen=True)
class Input:
    """The benchmark's input, as its header describes it."""

    size: int
    data_start: int
    header: dict[str, Any]

    @classmethod
    def of(cls, path: Path, size: int) -> "Input":
        length = int.from_bytes(read_at(path, 0, 8), "little")
        return cls(size, 8 + length, json.loads(read_at(path, 8, length)))


def words(offset: int, length: int, device: str) -> torch.Tensor:
    """The input's bytes from `offset` on: SplitMix64's output function, in signed arithmetic."""

    def signed(number: int) -> int:
        return int(numpy.uint64(number).astype(numpy.int64))

    def mix(word: torch.Tensor, shift: int) -> torch.Tensor:
        return word ^ ((word >> shift) & ((1 << 64 - shift) - 1))

    index = torch.arange(offset // 8, (offset + length) // 8, device=device)
    word = mix((index + 1) * signed(0x9E3779B97F4A7C15), 30)
    return mix(word * signed(0xBF58476D1CE4E5B9), 27).view(torch.uint8)


@dataclass
class LifeJob(Job):
    input: Input = field(kw_only=True)

    def tensor_ends(self) -> dict[str, int]:
        entries = self.input.header.items()
        return {name: self.input.data_start + entry["data_offsets"][1] for name, entry in entries}

    def tensors(self) -> dict[str, torch.Tensor]:
        tensors = {}
        for name, entry in self.input.header.items():
            start, end = entry["data_offsets"]
            raw = words(self.input.data_start + start, end - start, DEVICE)
            tensors[name] = raw.view(torch.bfloat16).reshape(entry["shape"])
        return tensors

    def check(self, found: bytes, offset: int) -> None:
        is_header = offset < self.input.data_start
        if not is_header and found != words(offset, len(found), "cpu").numpy().tobytes():
            raise ValueError(f"wrong bytes at offset {offset}")


def start(cpus: list[int], ready: Any) -> None:
    global _ready
    _ready = ready
    os.sched_setaffinity(0, cpus)
    torch.set_num_threads(len(cpus))
    torch.zeros(1, device=DEVICE).item()


def take_alone(source: Input, asked: dict[str, Any], step: dict[str, Any], _: int) -> object:
    workload = "life_save" if step["action"] == "save" else "life_load"
    names = asked["library"], asked["tuning"]
    peers = peers_of(workload, len(step["cpus"]))
    peer = next(peer for peer in peers if (peer.library, peer.tuning) == names)
    path = Path(step["path"])
    job = LifeJob(path, source.size, path.parent, path.parent, 1, False, input=source)
    _ready.wait()
    blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    moved = peer.work(job)
    blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock - blocks
    # A library that reads a plain range has left out the file's end.
    return {"seconds": job.seconds * path.stat().st_size / moved, "disk_bytes": 512 * blocks}


def take(source: Input, peer: dict[str, Any], step: dict[str, Any]) -> list[object]:
    """Each process's seconds, and the bytes that it had the disk read."""
    count = step["processes"]
    arguments = step["cpus"], CONTEXT.Barrier(count)
    with ProcessPoolExecutor(count, CONTEXT, start, arguments) as pool:
        return list(pool.map(partial(take_alone, source, peer, step), range(count)))
