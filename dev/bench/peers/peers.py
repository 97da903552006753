#!/usr/bin/env python3
"""Times other libraries for `hipfile bench --peers`: peers.py INPUT SIZE FOLDER.

Each line of standard input is a question in JSON, and gets one line in answer: `{"ok": VALUE}` or
`{"error": TEXT}`. A task has a `workload`, the `cpus` to run on, and the `repeats` in one run.

    {"ask": "ready"}                              null, once PyTorch has a context
    {"ask": "peers", "task": TASK}                [PEER], each with its library, tuning and own
    {"ask": "run", "task": TASK, "peer": PEER}    its bytes, seconds, cpu_seconds and peer
    {"ask": "step", "step": STEP, "peer": PEER}   a run for each new process, with disk_bytes

The workload "first" is a library's first transfer.
"""

import gc
import os
import shutil
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import life
import torch
from child import Json, serve
from job import Entry, Job, open_device, read_header, sync, unmap_pages
from tunings import OWN, WHEEL, Peer, find_peer, peers_of

# For some milliseconds after gigabytes have been freed, copies are slower.
SECONDS_AFTER_FREEING = 0.02


def keep_to(cpus: list[int]) -> None:
    """Keeps every thread to `cpus`, and so those that they start."""
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)


def collect_garbage() -> None:
    gc.collect()
    # Later collections pass over the many objects that imports have made, and so take no time.
    gc.freeze()


def describe(peer: Peer) -> Json:
    return {"library": peer.library, "tuning": peer.tuning, "own": peer.library in (OWN, WHEEL)}


@dataclass(frozen=True)
class Server:
    path: Path
    size: int
    folder: Path

    @cached_property
    def entries(self) -> dict[str, Entry]:
        return read_header(self.path)

    def run(self, task: Json, peer: Peer) -> Json:
        cpus = task["cpus"]
        keep_to(cpus)
        if task["workload"] == "first":
            # Our own first load has to allocate its memory too.
            torch.cuda.empty_cache()
        output = self.folder / "peer-output"
        output.mkdir(exist_ok=True)
        is_cold = task["workload"] == "cold"
        job = Job(self.path, self.size, self.folder, output, task["repeats"], is_cold)
        try:
            moved = peer.work(job)
        finally:
            # Freeing memory and blocks must not fall in the next run.
            collect_garbage()
            torch.cuda.synchronize()
            unmap_pages(self.path)
            shutil.rmtree(output)
            if task["workload"] == "write":
                sync(self.folder)
            time.sleep(SECONDS_AFTER_FREEING)
        # CPU time is counted in ticks, hence the margin.
        if job.cpu_seconds > len(cpus) * (1.1 * job.seconds + 0.01):
            raise RuntimeError(f"it ran on more than its {len(cpus)} CPUs")
        return {"peer": describe(peer), **job.run(moved)}

    def answer(self, question: Json) -> object:
        if question["ask"] == "step":
            return life.take(self.size, self.entries, question["peer"], question["step"])
        task = question["task"]
        if question["ask"] == "peers":
            return [describe(peer) for peer in peers_of(task["workload"], len(task["cpus"]))]
        return self.run(task, find_peer(task["workload"], len(task["cpus"]), question["peer"]))


def start(_: Json) -> None:
    open_device()
    collect_garbage()


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    serve(start, Server(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])).answer)
