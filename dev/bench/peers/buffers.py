"""The peers that move ranges of one buffer: KvikIO, and our own C library.

Each function times one run, and returns the bytes that it moved. Buffers and views are made off
the clock. They are CuPy's, whose addresses KvikIO finds faster than PyTorch's.
"""

import ctypes
import os
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes import byref, c_int64, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from job import MIB, PAGE, Job, read_at, sync


@dataclass(frozen=True)
class Pool:
    """KvikIO's settings, when they are not its defaults."""

    threads: int
    task_mib: int = 4
    direct: bool = False

    def __str__(self) -> str:
        return f"{self.threads} x {self.task_mib} MiB" + (", direct" if self.direct else "")


def new_buffer(size: int) -> Any:
    import cupy

    buffer = cupy.zeros(size, dtype="uint8")
    cupy.cuda.Device().synchronize()
    return buffer


def check_buffer(job: Job, buffer: Any) -> None:
    for offset in (0, job.size // 2, job.size - PAGE):
        job.check(buffer[offset : offset + PAGE].get().tobytes(), offset)


@contextmanager
def settings(pool: Pool | None) -> Iterator[Any]:
    """Gives the `kvikio` module, set up as `pool` says. Its defaults are restored afterwards."""
    import kvikio
    import kvikio.defaults

    changes = {}
    if pool:
        changes = {
            "compat_mode": kvikio.CompatMode.ON,
            "num_threads": pool.threads,
            "task_size": pool.task_mib * MIB,
            "auto_direct_io_read": pool.direct,
            "auto_direct_io_write": pool.direct,
        }
    with kvikio.defaults.set(changes):
        yield kvikio


@contextmanager
def warm_settings(job: Job, pool: Pool | None) -> Iterator[Any]:
    """As `settings`, after a read in which the pool's new threads have made their streams."""
    # KvikIO's future does not keep the buffer alive, so this name must.
    buffer = new_buffer(min(job.size, 256 * MIB))
    with settings(pool) as kvikio:
        with kvikio.CuFile(job.path, "r") as file:
            file.pread(buffer).get()
        yield kvikio


def read_whole(job: Job, kvikio: Any, is_mapped: bool = False) -> int:
    buffer = new_buffer(job.size)
    with job.clock():
        for _ in range(job.repeats):
            file = kvikio.Mmap(job.path) if is_mapped else kvikio.CuFile(job.path, "r")
            file.pread(buffer, job.size).get()
            file.close()
    check_buffer(job, buffer)
    return job.repeats * job.size


def kvikio_first(job: Job, pool: Pool) -> int:
    with settings(pool) as kvikio:
        return read_whole(job, kvikio)


def kvikio_whole(job: Job, pool: Pool | None, is_mapped: bool = False) -> int:
    with warm_settings(job, pool) as kvikio:
        return read_whole(job, kvikio, is_mapped)


def kvikio_ordered(job: Job, pool: Pool | None) -> int:
    import cupy

    buffer = new_buffer(job.size)
    stream = cupy.cuda.Stream(non_blocking=True)
    with warm_settings(job, pool) as kvikio, kvikio.CuFile(job.path, "r") as file, job.clock():
        file.raw_read_async(buffer, stream.ptr).check_bytes_done()
    check_buffer(job, buffer)
    return job.size


def kvikio_scattered(job: Job, pool: Pool | None, block: int, count: int) -> int:
    """Reads shuffled blocks. `count` is for a size of 4 GiB, and is scaled to the one in use."""
    count = max(1, count * job.size >> 32)
    buffer = new_buffer(job.size)
    places = range(0, job.size - block + 1, block)
    offsets = random.Random(1).sample(places, count)
    views = [buffer[at : at + block] for at in random.Random(2).sample(places, count)]
    with warm_settings(job, pool) as kvikio, kvikio.CuFile(job.path, "r") as file, job.clock():
        for future in [file.pread(view, file_offset=at) for view, at in zip(views, offsets)]:
            future.get()
    job.check(views[-1].get().tobytes(), offsets[-1])
    return count * block


def kvikio_files(job: Job, pool: Pool, with_futures: bool) -> int:
    """Reads the `kv` group's files on 32 threads. A task opens one, reads its blocks and closes it.

    The rate does not depend on the count of files, so a quarter of them will do.
    """
    import cupy

    block = 64 << 10
    blocks_in_a_file = 32
    names = sorted(job.folder.glob("kv/*/*.bin"), key=lambda name: int(name.stem))
    names = names[: max(1, len(names) // 4)]
    buffer = new_buffer(job.size)
    places = random.Random(1).sample(range(0, job.size, block), len(names) * blocks_in_a_file)
    views = [buffer[at : at + block] for at in places]

    def read_file(number: int) -> None:
        its_views = views[number * blocks_in_a_file : (number + 1) * blocks_in_a_file]
        blocks = [(view, position * block) for position, view in enumerate(its_views)]
        with kvikio.CuFile(names[number], "r") as file:
            if with_futures:
                for future in [file.pread(view, file_offset=at) for view, at in blocks]:
                    future.get()
            else:
                for view, at in blocks:
                    file.raw_read(view, file_offset=at)

    def make_context_current() -> None:
        cupy.cuda.Device().synchronize()

    threads = ThreadPoolExecutor(32, initializer=make_context_current)
    with warm_settings(job, pool) as kvikio, threads:
        # This starts the threads, which then make their streams.
        list(threads.map(read_file, range(min(64, len(names) - 1))))
        with job.clock():
            list(threads.map(read_file, range(len(names))))
    job.check(views[-1].get().tobytes(), (len(views) - 1) * block)
    return len(views) * block


def kvikio_write(job: Job, pool: Pool) -> int:
    """Writes a new file and syncs it. Its space is allocated first, as the disk's limit has it."""
    buffer = new_buffer(job.size)
    with settings(Pool(pool.threads)) as kvikio, kvikio.CuFile(job.path, "r") as file:
        file.pread(buffer).get()
    path = job.output / "buffer"
    with settings(pool) as kvikio, job.clock():
        with open(path, "xb") as new:
            os.posix_fallocate(new.fileno(), 0, job.size)
        with kvikio.CuFile(path, "r+") as file:
            file.pwrite(buffer).get()
        sync(path)
    job.check(read_at(path, job.size - PAGE, PAGE), job.size - PAGE)
    return job.size


@cache
def own_library(path: Path) -> tuple[ctypes.CDLL, c_void_p, Any]:
    """Our C library, with its handle of `path` and a stream that is registered as fixed."""
    import cupy

    library = ctypes.CDLL(str(Path(__file__).with_name("libhipfile.so")))
    handle = c_void_p()
    library.hipFileHandleRegister(byref(handle), (c_int64 * 3)(1, os.open(path, os.O_RDONLY), 0))
    stream = cupy.cuda.Stream(non_blocking=True)
    library.hipFileStreamRegister(c_void_p(stream.ptr), 7)
    return library, handle, stream


def own_read(job: Job, is_ordered: bool) -> int:
    buffer = new_buffer(job.size)
    library, handle, stream = own_library(job.path)
    memory = c_void_p(buffer.data.ptr)
    length = c_int64(job.size)
    zero = c_int64(0)
    result = c_int64(0)
    with job.clock():
        if is_ordered:
            arguments = byref(length), byref(zero), byref(zero), byref(result)
            library.hipFileReadAsync(handle, memory, *arguments, c_void_p(stream.ptr))
            stream.synchronize()
        else:
            library.hipFileRead(handle, memory, length, zero, zero)
    check_buffer(job, buffer)
    return job.size
