"""Which peers run each workload, and at which tunings. Each costs GPU time, so there are few."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import buffers
import models
from buffers import Pool
from child import Json
from job import DEVICE, PAGE, Job

# Times one run, and returns the bytes that it moved.
Work = Callable[[Job], int]

# Our own C library and our wheel, which are compared with the Rust API.
OWN = "libhipfile"
WHEEL = "hipfile_rs"


@dataclass(frozen=True)
class Peer:
    library: str
    tuning: str
    work: Work


def kvikio(work: Callable[..., int], pool: Pool | None, **options: int) -> Peer:
    return Peer("KvikIO", str(pool or "default"), partial(work, pool=pool, **options))


def prefetch(threads: int) -> Peer:
    work = partial(models.load_prefetch, threads=threads)
    return Peer("safetensors", f"prefetch x {threads}", work)


def fastsafetensors(threads: int, direct: bool = False) -> Peer:
    work = partial(models.load_fastsafetensors, threads=threads, direct=direct)
    return Peer("fastsafetensors", f"{'direct' if direct else 'buffered'} x {threads}", work)


def own(is_ordered: bool) -> Peer:
    return Peer(OWN, "C ABI", partial(buffers.own_read, is_ordered=is_ordered))


STOCK_LOADER = Peer("safetensors", "default", models.load_safetensors)
WHEEL_LOADER = Peer(WHEEL, "default", models.load_hipfile)
RUNAI = Peer("Run:ai", "to the GPU", partial(models.load_runai, device=DEVICE))


def tuned_readers(cpus: int) -> list[Peer]:
    pools = [Pool(cpus), Pool(cpus, task_mib=2), Pool(2 * cpus)]
    mapped = partial(buffers.kvikio_whole, pool=Pool(cpus), is_mapped=True)
    return [
        *(kvikio(buffers.kvikio_whole, pool) for pool in pools),
        Peer("KvikIO", f"mmap, {Pool(cpus)}", mapped),
    ]


def tuned_loaders(cpus: int) -> list[Peer]:
    instant = partial(models.load_instanttensor, backend="MMAP", concurrency=cpus)
    return [
        prefetch(cpus),
        prefetch(2 * cpus),
        fastsafetensors(cpus),
        fastsafetensors(8 if cpus == 16 else 16),
        Peer("InstantTensor", f"mmap x {cpus}", instant),
    ]


def first_calls(cpus: int) -> list[Peer]:
    """One cached transfer for each library, which is the first that the process gives it."""
    loaders = {peer.library: peer for peer in reversed(tuned_loaders(cpus))}
    return [kvikio(buffers.kvikio_first, Pool(cpus)), *loaders.values(), RUNAI, own(False)]


def scattered(cpus: int, block: int, count: int) -> list[Peer]:
    pools = [Pool(cpus), Pool(max(1, cpus // 2)), None]
    return [kvikio(buffers.kvikio_scattered, pool, block=block, count=count) for pool in pools]


def cold_readers() -> list[Peer]:
    # InstantTensor's default depth of 512 pins 4 GiB for each load.
    instant = partial(models.load_instanttensor, backend="URING,AIO", io_depth=16)
    return [
        kvikio(buffers.kvikio_whole, Pool(16, direct=True)),
        prefetch(16),
        fastsafetensors(16, direct=True),
        Peer("InstantTensor", "direct x 16", instant),
        Peer("Run:ai", "default", partial(models.load_runai, device="cpu")),
    ]


def file_readers(cpus: int) -> list[Peer]:
    work = partial(buffers.kvikio_files, pool=Pool(cpus))
    return [
        Peer("KvikIO", "blocking", partial(work, with_futures=False)),
        Peer("KvikIO", f"futures, {Pool(cpus)}", partial(work, with_futures=True)),
    ]


def life_loaders(cpus: int) -> list[Peer]:
    tuned = [peer for peer in first_calls(cpus) if peer.library != OWN]
    return [WHEEL_LOADER, STOCK_LOADER, *tuned]


def peers_of(workload: str, cpus: int) -> list[Peer]:
    match workload:
        case "first":
            return first_calls(cpus)
        case "cpus":
            return tuned_readers(cpus) + tuned_loaders(cpus)
        case "cached":
            return [*tuned_readers(cpus), kvikio(buffers.kvikio_whole, None), own(False)]
        case "ordered":
            return [kvikio(buffers.kvikio_ordered, Pool(cpus)), own(True)]
        case "model":
            return [*tuned_loaders(cpus), STOCK_LOADER, RUNAI]
        case "blocks":
            return scattered(cpus, block=144 << 10, count=23_829)
        case "pages":
            # KvikIO's rate does not depend on their count, so a sixteenth of them will do.
            return scattered(cpus, block=PAGE, count=16_384)
        case "cold":
            return cold_readers()
        case "write":
            saver = Peer("fastsafetensors", "ParallelSaver", models.save_fastsafetensors)
            return [kvikio(buffers.kvikio_write, Pool(16, direct=True)), saver]
        case "life_load":
            return life_loaders(cpus)
        case "life_ours":
            return [WHEEL_LOADER]
        case "life_save":
            stock = Peer("safetensors", "default", models.save_safetensors)
            return [Peer(WHEEL, "default", models.save_hipfile), stock]
        case "kv_files":
            return file_readers(cpus)
    raise ValueError(f"no workload is called {workload!r}")


def find_peer(workload: str, cpus: int, asked: Json) -> Peer:
    """The workload "first" has one tuning for each library, whichever is asked for."""
    for peer in peers_of(workload, cpus):
        has_tuning = peer.tuning == asked["tuning"] or workload == "first"
        if peer.library == asked["library"] and has_tuning:
            return peer
    raise ValueError(f"there is no such peer as {asked}")
