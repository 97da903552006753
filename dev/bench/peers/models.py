"""The peers that load or save a safetensors file as PyTorch tensors.

Each `load_` or `save_` function times one run, and returns the bytes that it moved.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from job import DEVICE, PAGE, Job, read_at, read_header, sync, synchronize

Tensors = dict[str, Any]


def timed_load(job: Job, load: Callable[[], Tensors]) -> int:
    tensors: Tensors = {}
    with job.clock():
        for _ in range(job.repeats):
            tensors.clear()
            tensors.update(load())
    for name, entry in job.header().items():
        tail = tensors[name].reshape(-1).view(torch.uint8)[-PAGE:]
        job.check(tail.cpu().numpy().tobytes(), entry.end - len(tail))
        # The allocator keeps these bytes, which a later load could pass for its own.
        tail.zero_()
    synchronize()
    return job.repeats * job.path.stat().st_size


def load_safetensors(job: Job) -> int:
    from safetensors.torch import load_file

    return timed_load(job, lambda: load_file(str(job.path), device=DEVICE))


def load_hipfile(job: Job) -> int:
    from hipfile_rs.safetensors.torch import load_file

    return timed_load(job, lambda: load_file(job.path, DEVICE))


def load_prefetch(job: Job, threads: int) -> int:
    from safetensors import safe_open

    def load() -> Tensors:
        with safe_open(str(job.path), framework="pt", device=DEVICE) as file:
            return dict(file.prefetch(threads=threads))

    return timed_load(job, load)


def load_fastsafetensors(job: Job, threads: int, direct: bool) -> int:
    from fastsafetensors import SafeTensorsFileLoader

    os.environ["FASTSAFETENSORS_ODIRECT"] = str(int(direct))

    def load() -> Tensors:
        # Each load pins its bounce buffer, so that is kept to the default's 16 MiB. With
        # `set_numa`, the threads would leave the CPUs that they were given.
        loader = SafeTensorsFileLoader(
            None,
            DEVICE,
            bbuf_size_kb=1024 * min(4 * threads, 16),
            max_threads=threads,
            nogds=True,
            set_numa=False,
        )
        loader.add_filenames({0: [str(job.path)]})
        buffer = loader.copy_files_to_device()
        tensors = {name: buffer.get_tensor(name) for name in loader.get_keys()}
        buffer.close()
        loader.close()
        return tensors

    return timed_load(job, load)


def load_instanttensor(job: Job, backend: str, **options: int) -> int:
    from instanttensor import Backend, safe_open

    def load() -> Tensors:
        backends = [Backend[name] for name in backend.split(",")]
        with safe_open(str(job.path), "pt", DEVICE, backend=backends, **options) as file:
            return dict(file.tensors())

    return timed_load(job, load)


def load_runai(job: Job, device: str) -> int:
    """`device` is where the streamer puts its tensors: the GPU, or else by default the CPU."""
    from runai_model_streamer import SafetensorsStreamer

    def load() -> Tensors:
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(str(job.path), device=device)
            return {name: tensor.to(DEVICE) for name, tensor in streamer.get_tensors()}

    return timed_load(job, load)


def save_safetensors(job: Job) -> int:
    """Saves to the job's path, and syncs that as ours does. The load that follows checks it."""
    from safetensors.torch import save_file

    tensors = job.tensors()
    with job.clock():
        save_file(tensors, str(job.path))
        sync(job.path)
    return job.path.stat().st_size


def save_hipfile(job: Job) -> int:
    from hipfile_rs.safetensors.torch import save_file

    tensors = job.tensors()
    with job.clock():
        save_file(tensors, job.path)
    return job.path.stat().st_size


def save_fastsafetensors(job: Job) -> int:
    from fastsafetensors import ParallelSaver

    tensors = job.tensors()
    with job.clock():
        shards = ParallelSaver(fsync=True).save(tensors, str(job.output / "model"))
    unchecked = job.header()
    for shard in map(Path, shards):
        for name, entry in read_header(shard).items():
            job.check(read_at(shard, entry.end - PAGE, PAGE), unchecked.pop(name).end - PAGE)
    if unchecked:
        raise ValueError(f"{len(unchecked)} tensors were not saved")
    return job.path.stat().st_size
