"""One step in a file's life, taken by new processes that have only imported PyTorch.

Bytes are made and checked by the input's formula, so that only the library reads the file.
"""

import multiprocessing
import os
import resource
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from child import Json
from job import DEVICE, Entry, Job, open_device, words
from tunings import find_peer

# A process that is forked from a server which has no GPU context starts in a fraction of the time.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["life"])

_ready: Any = None


@dataclass
class LifeJob(Job):
    # Of the benchmark's input, which is not always the file at `path`.
    entries: dict[str, Entry] = field(kw_only=True)

    def header(self) -> dict[str, Entry]:
        return self.entries

    def tensors(self) -> dict[str, torch.Tensor]:
        tensors = {}
        for name, entry in self.entries.items():
            raw = words(entry.start, entry.end - entry.start, DEVICE)
            tensors[name] = raw.view(torch.bfloat16).reshape(entry.shape)
        return tensors

    def check(self, found: bytes, offset: int) -> None:
        is_header = offset < min(entry.start for entry in self.entries.values())
        if not is_header and found != words(offset, len(found), "cpu").numpy().tobytes():
            raise ValueError(f"wrong bytes at offset {offset}")


def start(cpus: list[int], ready: Any) -> None:
    global _ready
    _ready = ready
    os.sched_setaffinity(0, cpus)
    torch.set_num_threads(len(cpus))
    open_device()


def take_alone(job: LifeJob, peer: Json, step: Json, _: int) -> Json:
    work = find_peer(f"life_{step['action']}", len(step["cpus"]), peer).work
    _ready.wait()
    blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    moved = work(job)
    blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock - blocks
    return {**job.run(moved), "disk_bytes": 512 * blocks}


def take(size: int, entries: dict[str, Entry], peer: Json, step: Json) -> list[Json]:
    """Each process's run, with the bytes that it had the disk read."""
    path, count = Path(step["path"]), step["processes"]
    job = LifeJob(path, size, path.parent, path.parent, entries=entries)
    arguments = step["cpus"], CONTEXT.Barrier(count)
    with ProcessPoolExecutor(count, CONTEXT, start, arguments) as pool:
        return list(pool.map(partial(take_alone, job, peer, step), range(count)))
