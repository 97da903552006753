#!/usr/bin/env python3
"""Times other libraries for `hipfile bench --peers`: peers.py INPUT SIZE FOLDER.

Each line of standard input is a question in JSON, and gets one line in answer: `{"ok": VALUE}` or
`{"error": TEXT}`. A task has a `workload`, the `cpus` to run on, and the `repeats` in one run.

    {"ask": "ready"}                              null, once PyTorch has a context
    {"ask": "peers", "task": TASK}                [PEER], each with its library, tuning and own
    {"ask": "run", "task": TASK, "peer": PEER}    its peer, bytes, seconds and cpu_seconds
    {"ask": "step", "step": STEP, "peer": PEER}   the seconds and disk_bytes of each new process

The workload "first" is a library's first transfer. It has one tuning, whichever is asked for.
"""

import gc
import json
import os
import shutil
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import life
import torch
from job import DEVICE, Job, sync, unmap_pages
from tunings import OWN, WHEEL, Peer, peers_of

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


def describe(peer: Peer) -> dict[str, object]:
    return {"library": peer.library, "tuning": peer.tuning, "own": peer.library in (OWN, WHEEL)}


@dataclass(frozen=True)
class Server:
    path: Path
    size: int
    folder: Path

    @cached_property
    def input(self) -> life.Input:
        return life.Input.of(self.path, self.size)

    def run(self, task: dict[str, Any], peer: Peer) -> dict[str, object]:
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
        times = {"seconds": job.seconds, "cpu_seconds": job.cpu_seconds}
        return {"peer": describe(peer), "bytes": moved, **times}

    def answer(self, question: dict[str, Any]) -> object:
        if question["ask"] == "ready":
            return None
        if question["ask"] == "step":
            return life.take(self.input, question["peer"], question["step"])
        task = question["task"]
        peers = peers_of(task["workload"], len(task["cpus"]))
        if question["ask"] == "peers":
            return [describe(peer) for peer in peers]
        asked = question["peer"]
        for peer in peers:
            has_tuning = peer.tuning == asked["tuning"] or task["workload"] == "first"
            if peer.library == asked["library"] and has_tuning:
                return self.run(task, peer)
        raise ValueError(f"there is no such peer as {asked}")


def main() -> None:
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    # What a library prints goes to standard error, and not among the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    torch.zeros(1, device=DEVICE).item()
    collect_garbage()

    server = Server(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
    for line in sys.stdin:
        answer: dict[str, object]
        try:
            answer = {"ok": server.answer(json.loads(line))}
        except Exception as error:  # noqa: BLE001 - no failure of one peer may stop the others.
            answer = {"error": " ".join(f"{type(error).__name__}: {error}".split())}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
