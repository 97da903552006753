#!/usr/bin/env python3
"""Packing and deltas beside zstd and ZipNN: packing.py FOLDER [PART]...

The parts `sizes` and `unpack` download SmolLM2, and need no GPU. `update` needs a GPU, and no network.
All need the package zstandard, and `unpack` needs zipnn.
"""

import os
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import hipfile_rs
import numpy
import torch
import zstandard
from job import DEVICE, MIB
from side_by_side import LAYERS, llama, medians, report, timed
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Adam's first steps move every weight by the whole learning rate, which later ones do not.
STEPS = 24
TOKENS = 96

# The CPUs share a tensor in pieces of this size.
PIECE_BYTES = 8 * MIB

State = Mapping[str, Any]


def bytes_of(tensor: Any) -> Any:
    return tensor.detach().cpu().flatten().view(torch.uint8).numpy()


def size_of(state: State) -> int:
    return sum(tensor.nbytes for tensor in state.values())


def xor_and_zstd(old: Any, new: Any) -> bytes:
    packed: bytes = zstandard.compress((old ^ new).data, 1)
    return packed


def report_packed(name: str, state: State, folder: Path) -> None:
    path = folder / "state.hipack"
    hipfile_rs.save_async(state, path).result()
    print(f"{name:52}{size_of(state) / path.stat().st_size:9.4f} x smaller", flush=True)


def train(learning_rate: float) -> tuple[State, State, Any]:
    """The weights as bfloat16 before the last step and after it, and the optimizer."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    parameters = dict(model.named_parameters())
    torch.manual_seed(0)
    for weight in parameters.values():
        # After real training, the masters do not lie on bfloat16's values.
        noise = torch.randint_like(weight, -32767, 32767, dtype=torch.int32)
        weight.data.view(torch.int32).add_(noise * (weight != 0))
    optimizer = torch.optim.AdamW(parameters.values(), learning_rate)
    text = Path("/usr/share/common-licenses/GPL-3").read_text()
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    for batch in tokens.split(TOKENS, dim=1)[:STEPS]:
        before = {name: weight.detach().bfloat16() for name, weight in parameters.items()}
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return before, {name: it.detach().bfloat16() for name, it in parameters.items()}, optimizer


def sizes(folder: Path) -> None:
    published = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    report_packed("SmolLM2 in bfloat16", dict(published.named_parameters()), folder)
    noise = torch.randint(256, (256 * MIB,), dtype=torch.uint8).view(torch.bfloat16)
    report_packed("Noise", {"noise": noise}, folder)
    for learning_rate in (1e-5, 1e-6):
        old, new, optimizer = train(learning_rate)
        ours = hipfile_rs.Delta.between(old, new).nbytes
        theirs = sum(len(xor_and_zstd(bytes_of(old[it]), bytes_of(new[it]))) for it in new)
        changed = 2 * sum(int((old[it] != new[it]).sum()) for it in new) / size_of(new)
        step = f"A step at {learning_rate}, which changes {changed:.2%}"
        print(f"{step:52}{size_of(new) / ours:9.1f} x smaller")
        print(
            f"  {'XOR and zstd-1':50}{size_of(new) / theirs:9.1f} x; we are {theirs / ours:.2f} x"
        )
    masters = {str(number): it for number, it in enumerate(optimizer.state)}
    report_packed("Its masters in float32", masters, folder)
    for moment in ("exp_avg", "exp_avg_sq"):
        state = {name: optimizer.state[it][moment] for name, it in masters.items()}
        report_packed(f"Adam's {moment}", state, folder)


def unpack(folder: Path) -> None:
    """Ours reads a cached file and checks it. ZipNN starts from memory. Use `taskset` to set the CPUs."""
    from zipnn import ZipNN

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    weights = torch.cat([it.detach().flatten() for it in model.parameters()])
    target, path = torch.zeros_like(weights), folder / "weights.hipack"
    hipfile_rs.save_async({"w": weights}, path, cache="use").result()
    cpus = len(os.sched_getaffinity(0))
    zipnn = ZipNN(input_format="torch", threads=cpus)
    packed = zipnn.compress(weights.clone())
    seconds = medians(
        ours=lambda: timed(lambda: hipfile_rs.load_into(path, {"w": target}))[0],
        ZipNN=lambda: timed(lambda: zipnn.decompress(packed))[0],
    )
    if not torch.equal(target, weights):
        raise ValueError("WRONG BYTES")
    workload = f"Unpacking on {cpus} CPUs, at {weights.nbytes / seconds['ours'] / 1e9:.2f} GB/s"
    report(workload, seconds.pop("ours"), seconds)
    print(f"ZipNN's is {weights.nbytes / len(packed):.4f} x smaller")


def update(folder: Path) -> None:
    """The other way patches a pinned copy on all the CPUs, and uploads it. It checks nothing."""
    served = llama(LAYERS, DEVICE).state_dict()
    old = {name: it.clone() for name, it in served.items()}
    new = {name: it.clone() for name, it in served.items()}
    for tensor in new.values():
        is_changed = torch.rand(tensor.shape, device=DEVICE) < 0.01
        tensor.view(torch.int16).add_(
            is_changed * (2 * torch.randint_like(tensor, 2, dtype=torch.int16) - 1)
        )
    hipfile_rs.Delta.between(old, new).save(folder / "step.hipack")

    def cut(array: Any) -> list[Any]:
        return [array[start : start + PIECE_BYTES] for start in range(0, len(array), PIECE_BYTES)]

    def patch(piece: Any, stored: bytes) -> None:
        piece ^= numpy.frombuffer(zstandard.decompress(stored), numpy.uint8)

    copies = {name: it.cpu().pin_memory() for name, it in old.items()}
    pieces = [piece for copy in copies.values() for piece in cut(bytes_of(copy))]
    threads = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    new_pieces = [piece for it in new.values() for piece in cut(bytes_of(it))]
    stored = list(threads.map(xor_and_zstd, pieces, new_pieces))

    def by_zstd() -> None:
        list(threads.map(patch, pieces, stored))
        for name, copy in copies.items():
            served[name].copy_(copy, non_blocking=True)

    def seconds_of(way: Any) -> float:
        for name, tensor in old.items():
            served[name].copy_(tensor)
            copies[name].copy_(tensor)
        seconds, _ = timed(way)
        if not all(torch.equal(served[name], new[name]) for name in new):
            raise ValueError("WRONG BYTES")
        return seconds

    seconds = medians(
        ours=lambda: seconds_of(
            lambda: hipfile_rs.Delta(folder / "step.hipack", DEVICE).apply(served)
        ),
        zstd_and_a_reload=lambda: seconds_of(by_zstd),
    )
    report(
        f"An update of {size_of(new) / 1e9:.2f} GB with 1 % changed", seconds.pop("ours"), seconds
    )


def main() -> None:
    parts = {"sizes": sizes, "unpack": unpack, "update": update}
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(parts):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
        for name in sys.argv[2:] or ["update"]:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
