"""Times our plug-ins beside vLLM's own ways, in the same engines. It runs first, while they are new."""

import mmap
import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import hipfile_rs
import inside
import models
import torch
from engines import WORK, Engine
from trainer import Trainer

MODELS = ["dense", "experts"]
ROUNDS = 3

# The disk's own rate is that of this many threads, each of which reads this much at once.
READERS = 4
READ_BYTES = 8 << 20

LONG_PROMPT = [8001]

Engines = dict[str, Engine]


def report(workload: str, seconds: Sequence[float], nbytes: int | None = None) -> None:
    median = statistics.median(seconds)
    rate = "" if nbytes is None else f"{nbytes / median / 1e9:7.2f} GB/s"
    runs = ", ".join(f"{1e3 * it:.1f}" for it in seconds)
    print(f"\n{workload:58}{1e3 * median:9.1f} ms{rate:13}  ({runs})", end="")


def measure_loads(engines: Engines) -> None:
    """These engines have never used hipfile, so the first of our runs is a process's first."""
    for model in MODELS:
        time_loads(engines[f"{model}-stock"], model)


def time_loads(engine: Engine, model: str) -> None:
    ways: dict[str, Callable[[], float]] = {
        "hipfile": partial(engine, inside.load_again, "hipfile"),
        "hipfile, told to plan": partial(engine, inside.load_again, "hipfile", plan=True),
        "vLLM's default": partial(engine, inside.load_again, "auto"),
    }
    rounds = [[way() for way in ways.values()] for _ in range(ROUNDS)]
    for name, seconds in zip(ways, zip(*rounds, strict=True), strict=True):
        report(f"A cached load, {model}: {name}", seconds, models.size_of(engine.folder))


def evict_sleep_file() -> tuple[int, float]:
    """Gives its size, and the seconds that the disk takes to read it."""
    with inside.sleep_file().open("rb") as file:
        os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    direct = os.open(inside.sleep_file(), os.O_RDONLY | os.O_DIRECT)
    size = os.fstat(direct).st_size

    def read(first: int) -> None:
        block = mmap.mmap(-1, READ_BYTES, mmap.MAP_PRIVATE)
        block.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(first * READ_BYTES, size, READERS * READ_BYTES):
            os.preadv(direct, [block], offset)

    with ThreadPoolExecutor(READERS) as threads:
        seconds = inside.timed(lambda: list(threads.map(read, range(READERS))))
    os.close(direct)
    return size, seconds


def pinned_bytes() -> Any:
    counters = hipfile_rs.stats()["cuda:0"]
    return counters["pinned_bytes"] + counters["lent_bytes"]


def measure_sleeps(engines: Engines) -> None:
    for name in ("dense-stock", "dense-ours"):
        engine = engines[name]
        calls = [("sleep", 1), ("wake_up", None)]
        rounds = [[engine(inside.call, *call) for call in calls] for _ in range(1 + ROUNDS)]
        sleeps, wakes = zip(*rounds, strict=True)
        report(f"The first sleep: {name}", sleeps[:1])
        report(f"A later sleep: {name}", sleeps[1:])
        report(f"Waking from memory: {name}", wakes)

    engine(inside.call, "sleep", 1)
    print(f"\nPinned while asleep: {engine(pinned_bytes) >> 20} MiB", end="")
    size, disk_seconds = engine(evict_sleep_file)
    report("Waking from the disk", [engine(inside.call, "wake_up")], size)
    report("  disk", [disk_seconds], size)


def sparse_disk_pauses(model: Path, folder: Path) -> list[float]:
    from vllm.distributed.weight_transfer import sparse_disk_engine as theirs

    def update(version: int) -> None:
        inside.llm.start_weight_update()
        inside.llm.update_weights({"update_info": {"version": version}})
        inside.llm.finish_weight_update()

    folder.mkdir()
    inside.llm.init_weight_transfer_engine({"init_info": {"patch_dir": str(folder)}})
    update(0)
    state, seconds = models.state_of(model), []
    for version in (1, 2):
        old = {name: it.clone() for name, it in state.items()}
        models.step(state, version)
        changed = {name: (it != old[name]).flatten().nonzero()[:, 0] for name, it in state.items()}
        patches = [
            theirs.SparseWeightPatch(name, at, state[name].flatten()[at], tuple(state[name].shape))
            for name, at in changed.items()
            if len(at)
        ]
        theirs.save_sparse_patches(patches, folder, version)
        seconds.append(inside.timed(partial(update, version)))
    return seconds


def measure_updates(engines: Engines, folder: Path) -> None:
    for model in MODELS:
        time_updates(engines[f"{model}-ours"], folder / model, model)


def time_updates(engine: Engine, folder: Path, model: str) -> None:
    trainer, rounds = Trainer(engine, folder), []
    for _ in range(1 + ROUNDS):
        trainer.step()
        trainer.sender.send_weights()
        rounds.append(dict(trainer.seconds))
    report(f"The first update, which is whole, {model}", [rounds[0]["finish_weight_update"]])
    for call in ("start_weight_update", "update_weights", "finish_weight_update"):
        report(f"With 1 % changed, {model}: {call}", [it[call] for it in rounds[1:]])
    engine(inside.load_again, "hipfile")


def measure_sparse_disk(engines: Engines, folder: Path) -> None:
    engine = engines["dense-stock"]
    try:
        report(
            "vLLM's sparse_disk, dense: the pause",
            engine(sparse_disk_pauses, engine.folder, folder),
        )
    finally:
        engine(inside.load_again, "auto")


class Restored(NamedTuple):
    nbytes: int
    # Both count from the call that submits the blocks.
    submitted_seconds: float
    seconds: float


def restore(*, checksums: bool = True) -> Restored:
    """Has vLLM load a long prompt's blocks."""
    from hipfile_rs._vllm import kv

    submit, loads = kv.HipfileWorker.submit_io, []

    def submit_and_wait(worker: Any, files: Any, is_store: bool, event: Any) -> Any:
        began = time.perf_counter()
        transfers = submit(worker, files, is_store, event)
        submitted = time.perf_counter()
        if not is_store:
            nbytes = transfers[0].result()
            loads.append(Restored(nbytes, submitted - began, time.perf_counter() - began))
        return transfers

    def transfer(*args: Any, **kwargs: Any) -> Any:
        return hipfile_rs.transfer_raw(*args, **kwargs | {"checksums": checksums})

    inside.forget()
    with (
        mock.patch.object(kv.HipfileWorker, "submit_io", submit_and_wait),
        mock.patch.object(kv, "transfer_raw", transfer),
    ):
        inside.generate(LONG_PROMPT, 1)
    (load,) = loads
    return load


def measure_kv(engines: Engines) -> None:
    engine = engines["dense-kv"]
    engine(inside.generate, LONG_PROMPT, 1)
    size, _, cold_seconds = engine(restore)
    report("KV blocks from the disk", [cold_seconds], size)
    for path in (WORK / "kv").rglob("*.bin"):
        path.read_bytes()
    rounds = [(engine(restore), engine(restore, checksums=False)) for _ in range(2 * ROUNDS)]
    report("KV blocks from the page cache", [checked.seconds for checked, _ in rounds], size)
    report("  of that, submitting", [checked.submitted_seconds for checked, _ in rounds])
    report("  with no checksums", [unchecked.seconds for _, unchecked in rounds], size)
    pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    copy = partial(torch.empty_like(pinned, device="cuda").copy_, pinned, non_blocking=True)
    report("  link", [inside.timed(copy) for _ in range(ROUNDS)], size)
