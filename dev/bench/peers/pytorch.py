#!/usr/bin/env python3
"""Times what PyTorch users wait for, beside the stock way: pytorch.py FOLDER [PART]...

The parts are load_file, from_pretrained, dcp, batch and rows. The model is a Llama of 4.45 GB.
"""

import gc
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import hipfile_rs
import hipfile_rs.dcp
import hipfile_rs.transformers
import models
import numpy
import torch
import torch.distributed.checkpoint as dcp
from hipfile_rs.safetensors.torch import load_file
from job import DEVICE, MIB, PAGE, Job, sync
from side_by_side import LAYERS, ROUNDS, llama, medians, report, timed
from transformers import AutoModelForCausalLM
from tunings import tuned_loaders

RANGES = 262_144
ROW_BYTES = 256

# A process's first load. Its imports and its GPU context are off the clock.
FIRST_LOAD = """
import sys, time, torch, safetensors
from hipfile_rs.safetensors.torch import load_file
torch.zeros(1, device="cuda").item()
start = time.perf_counter()
if sys.argv[1] == "hipfile":
    tensors = load_file(sys.argv[2], "cuda:0")
else:
    with safetensors.safe_open(sys.argv[2], framework="pt", device="cuda:0") as file:
        tensors = dict(file.prefetch())
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        model = llama(LAYERS, DEVICE)
        model.save_pretrained(folder / "model")
        self.path = folder / "model/model.safetensors"
        sync(self.path)
        self.state = model.state_dict()
        self.size = sum(tensor.nbytes for tensor in self.state.values())

    def check_and_clear(self, tensors: dict[str, Any]) -> None:
        """Clears them too, since the allocator keeps bytes that a later load could pass off."""
        for name, expected in self.state.items():
            if not torch.equal(tensors[name], expected):
                raise ValueError(f"WRONG BYTES in {name}")
            tensors[name].zero_()

    def link_seconds(self) -> float:
        """The time that the link needs for the model's bytes."""
        source = torch.empty(256 * MIB, dtype=torch.uint8, pin_memory=True)
        target = torch.empty_like(source, device=DEVICE)
        seconds, _ = timed(lambda: [target.copy_(source, non_blocking=True) for _ in range(8)])
        return seconds * self.size / (8 * 256 * MIB)

    def load_file(self) -> None:
        def peer_seconds(work: Callable[[Job], int]) -> float:
            job = Job(self.path, self.size, self.folder, self.folder)
            work(job)
            return job.seconds

        def our_seconds() -> float:
            seconds, tensors = timed(lambda: load_file(self.path, DEVICE))
            self.check_and_clear(tensors)
            return seconds

        def first_seconds(library: str) -> float:
            command = [sys.executable, "-c", FIRST_LOAD, library, str(self.path)]
            return float(subprocess.check_output(command))

        runs: dict[str, Callable[[], float]] = {"hipfile": our_seconds, "link": self.link_seconds}
        for peer in tuned_loaders(len(os.sched_getaffinity(0))):
            runs[f"{peer.library} ({peer.tuning})"] = partial(peer_seconds, peer.work)
        seconds = medians(**runs)
        seconds["safetensors (default)"] = peer_seconds(models.load_safetensors)
        report("load_file, later calls", seconds.pop("hipfile"), seconds)
        theirs = {"safetensors' first prefetch": first_seconds("safetensors")}
        report("load_file, a process's first", first_seconds("hipfile"), theirs)

    def from_pretrained(self) -> None:
        def load(through: Callable[[], Any]) -> tuple[float, int]:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            work = partial(
                AutoModelForCausalLM.from_pretrained, self.path.parent, device_map="cuda"
            )
            with through():
                seconds, model = timed(work)
            peak = torch.cuda.max_memory_allocated() - before
            self.check_and_clear(model.state_dict())
            del model
            gc.collect()
            return seconds, peak

        ways = [hipfile_rs.transformers.enable, nullcontext]
        ours, stock = zip(*([load(way) for way in ways] for _ in range(ROUNDS)), strict=True)
        stock_seconds = {"stock": median(seconds for seconds, _ in stock)}
        report("from_pretrained", median(seconds for seconds, _ in ours), stock_seconds)
        print(f"  the peak is {ours[-1][1] / MIB:.0f} MiB, and stock's {stock[-1][1] / MIB:.0f}")

    def save(self, writer: Any) -> tuple[float, float]:
        """The stall of an asynchronous save, and the seconds until it is durable."""

        def begin() -> tuple[float, Any]:
            return time.perf_counter(), dcp.async_save(self.state, storage_writer=writer)

        stall, (start, pending) = timed(begin)
        pending.result()
        return stall, time.perf_counter() - start

    def dcp(self) -> None:
        theirs, first, later = (self.folder / name for name in ["theirs", "first", "later"])
        writer = dcp.FileSystemWriter(theirs, cache_staged_state_dict=True, overwrite=True)
        stock_first = self.save(writer)
        our_first = self.save(hipfile_rs.dcp.Writer(first))
        stock_later = self.save(writer)
        our_later = self.save(hipfile_rs.dcp.Writer(later))
        report("DCP async_save, the first stall", our_first[0], {"stock": stock_first[0]})
        report("DCP async_save, a later stall", our_later[0], {"stock": stock_later[0]})
        report("DCP async_save, first, until durable", our_first[1], {"stock": stock_first[1]})
        report("DCP async_save, later, until durable", our_later[1], {"stock": stock_later[1]})
        shutil.rmtree(first)

        target = {name: torch.zeros_like(tensor) for name, tensor in self.state.items()}

        def load(reader: Any) -> float:
            seconds, _ = timed(lambda: dcp.load(target, storage_reader=reader))
            self.check_and_clear(target)
            return seconds

        # Ours was written around the page cache, and stock's through it.
        for file in later.glob("*.safetensors"):
            with open(file, "rb") as source, open(os.devnull, "wb") as sink:
                shutil.copyfileobj(source, sink, 16 * MIB)
        ours = median(load(hipfile_rs.dcp.Reader(later)) for _ in range(ROUNDS))
        report("DCP load", ours, {"stock": load(dcp.FileSystemReader(theirs))})
        shutil.rmtree(theirs)
        shutil.rmtree(later)

    def batch(self) -> None:
        pages = (4 << 30) // PAGE
        random = numpy.random.default_rng(15)
        sources, targets = (random.permutation(pages)[:RANGES] * PAGE for _ in range(2))
        buffer = torch.zeros(pages * PAGE, dtype=torch.uint8, device=DEVICE)
        with hipfile_rs.File(self.path) as file:
            read = partial(file.read_batch, buffer, targets, sources, PAGE)
            ours = median(timed(read)[0] for _ in range(3 * ROUNDS))
        job = Job(self.path, self.size, self.folder, self.folder)
        for source, target in zip(sources[::997], targets[::997], strict=True):
            job.check(buffer[target : target + PAGE].cpu().numpy().tobytes(), int(source))

        tool = Path(__file__).with_name("hipfile")
        options = ["--only", "ranges", "--rounds", "1", "--json"]
        output = subprocess.check_output([tool, "bench", self.folder, *options])
        rust = next(row for row in json.loads(output)["rows"] if row["id"] == "pages")
        report(f"A batch of {RANGES} ranges", ours, {"from Rust": RANGES / 1e3 / rust["hipfile"]})

    def rows(self) -> None:
        """Random rows of the cached file, beside NumPy's `take` from a mapping and one copy."""
        count = self.path.stat().st_size // ROW_BYTES
        mapping = numpy.memmap(self.path, numpy.uint8, "r", shape=(count, ROW_BYTES))
        table = hipfile_rs.File(self.path).table(ROW_BYTES, rows=count)
        random = numpy.random.default_rng(21)

        def by_numpy(pinned: torch.Tensor, rows: torch.Tensor, indices: Any) -> None:
            numpy.take(mapping, indices, 0, pinned.numpy(), "clip")
            rows.copy_(pinned)

        def seconds(read: Callable[[torch.Tensor, Any], Any], rows: torch.Tensor) -> float:
            indices = random.integers(0, count, len(rows))
            start = time.perf_counter()
            read(rows, indices)
            elapsed = time.perf_counter() - start
            if not numpy.array_equal(rows.cpu().numpy(), mapping[indices]):
                raise ValueError("WRONG BYTES in the rows")
            return elapsed

        for wanted in (16, 1024, 32_768, 1 << 20):
            pinned = torch.empty(wanted, ROW_BYTES, dtype=torch.uint8, pin_memory=True)
            rows = torch.empty_like(pinned, device=DEVICE)
            ways: list[Callable[..., Any]] = [table.read_rows, partial(by_numpy, pinned)]
            rounds = max(ROUNDS, min(300, (1 << 20) // wanted))
            ours, theirs = (median(seconds(way, rows) for _ in range(rounds)) for way in ways)
            report(f"{wanted} cached rows of {ROW_BYTES} bytes", ours, {"NumPy": theirs})


def main() -> None:
    parts = {
        "load_file": Bench.load_file,
        "from_pretrained": Bench.from_pretrained,
        "batch": Bench.batch,
        "rows": Bench.rows,
        "dcp": Bench.dcp,
    }
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(parts):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
        bench = Bench(Path(folder))
        print(f"{torch.cuda.get_device_name()}, {bench.size / 1e9:.2f} GB; medians")
        for name in sys.argv[2:] or parts:
            parts[name](bench)


if __name__ == "__main__":
    main()
