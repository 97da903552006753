"""Measures one library: one_peer.py LIBRARY GROUP FILE SIZE. Prints its figures, by row, as JSON.

As for hipfile, imports and the GPU's context are ready before the clock starts.
"""

import ctypes
import json
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int64, c_void_p
from pathlib import Path
from typing import Any

Tensors = dict[str, Any]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def evict(path: str) -> None:
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def check(found: bytes, path: str, offset: int) -> None:
    with open(path, "rb") as file:
        if found != os.pread(file.fileno(), len(found), offset):
            sys.exit(f"wrong bytes at offset {offset}")


def run_kvikio(group: str, path: str, size: int) -> dict[str, float]:
    import cupy
    import kvikio

    buffer = cupy.zeros(size, dtype="uint8")
    cupy.cuda.Device().synchronize()

    def whole() -> None:
        with kvikio.CuFile(path, "r") as file:
            file.pread(buffer, size).get()

    def scattered(block: int, count: int) -> float:
        """Blocks a second. The views are made off the clock."""
        sources, targets = (random.Random(s).sample(range(size // block), count) for s in (1, 2))
        pairs = [(buffer[t * block : (t + 1) * block], s * block) for s, t in zip(sources, targets)]
        with kvikio.CuFile(path, "r") as file:

            def read() -> None:
                for future in [file.pread(view, file_offset=at) for view, at in pairs]:
                    future.get()

            rate = count / min(seconds(read) for _ in range(2))
        check(pairs[-1][0].get().tobytes(), path, pairs[-1][1])
        return rate

    if group == "ranges":
        block, scale = 144 << 10, size / 2**32
        # Its rate on small ranges does not depend on their count, so an eighth of them will do.
        return {
            "blocks": scattered(block, max(1, int(23_829 * scale))) * block / 1e9,
            "pages": scattered(4096, max(1, int(32_768 * scale))) / 1e3,
        }
    if group == "cold":
        evict(path)
    rates = [size / 1e9 / seconds(whole) for _ in range(1 if group == "cold" else 6)]
    check(buffer[-4096:].get().tobytes(), path, size - 4096)
    if group == "cold":
        return {"cold": rates[0]}

    stream = cupy.cuda.Stream(non_blocking=True)
    with kvikio.CuFile(path, "r") as file:
        ordered = seconds(lambda: file.raw_read_async(buffer, stream.ptr).check_bytes_done())
    later = statistics.median(rates[1:])
    return {"first": rates[0], "cached": later, "ordered": size / 1e9 / ordered}


def run_kvikio_files(path: str, size: int) -> dict[str, float]:
    """Reads the files that the `kv` group has left beside `path`, on a pool of 32 threads.

    A task opens one file, reads its blocks and closes it. The views are made off the clock.
    """
    import cupy
    import kvikio

    block, blocks_in_a_file = 64 << 10, 32
    names = sorted(Path(path).parent.glob("kv/*/*.bin"), key=lambda name: int(name.stem))
    buffer = cupy.zeros(size, dtype="uint8")
    pages = random.Random(1).sample(range(size // block), len(names) * blocks_in_a_file)
    views = [buffer[page * block : (page + 1) * block] for page in pages]

    def blocks_of(number: int) -> list[tuple[Any, int]]:
        its_views = views[number * blocks_in_a_file : (number + 1) * blocks_in_a_file]
        return [(view, position * block) for position, view in enumerate(its_views)]

    def one_by_one(number: int) -> None:
        with kvikio.CuFile(names[number], "r") as file:
            for view, offset in blocks_of(number):
                file.raw_read(view, file_offset=offset)

    def all_at_once(number: int) -> None:
        with kvikio.CuFile(names[number], "r") as file:
            for future in [file.pread(view, file_offset=at) for view, at in blocks_of(number)]:
                future.get()

    def make_context_current() -> None:
        cupy.cuda.Device().synchronize()

    with ThreadPoolExecutor(32, initializer=make_context_current) as pool:

        def restore(read_file: Callable[[int], None]) -> float:
            buffer.fill(0)
            cupy.cuda.Device().synchronize()
            taken = seconds(lambda: list(pool.map(read_file, range(len(names)))))
            check(views[-1].get().tobytes(), path, (len(views) - 1) * block)
            return taken

        best = min(restore(read_file) for read_file in 2 * [one_by_one, all_at_once])
    return {"kv_files": len(views) * block / 1e9 / best}


def run_libhipfile(path: str, size: int) -> dict[str, float]:
    """Our own C ABI: a blocking read, and one on a stream that is registered as fixed."""
    import cupy

    library = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "libhipfile.so"))
    buffer, stream = cupy.zeros(size, dtype="uint8"), cupy.cuda.Stream(non_blocking=True)
    handle, memory, raw_stream = c_void_p(), c_void_p(buffer.data.ptr), c_void_p(stream.ptr)
    library.hipFileHandleRegister(byref(handle), (c_int64 * 3)(1, os.open(path, os.O_RDONLY), 0))
    library.hipFileStreamRegister(raw_stream, 7)
    length, zero, result = c_int64(size), c_int64(0), c_int64(0)

    def ordered() -> None:
        arguments = byref(length), byref(zero), byref(zero), byref(result)
        library.hipFileReadAsync(handle, memory, *arguments, raw_stream)
        stream.synchronize()

    def rate(read: Callable[[], object]) -> float:
        buffer.fill(0)
        cupy.cuda.Device().synchronize()
        median = statistics.median(seconds(read) for _ in range(9))
        check(buffer[-4096:].get().tobytes(), path, size - 4096)
        return size / 1e9 / median

    blocking = rate(lambda: library.hipFileRead(handle, memory, length, zero, zero))
    return {"cached": blocking, "ordered": rate(ordered)}


def loader(library: str) -> Callable[[str], Tensors]:
    if library == "safetensors":
        from safetensors.torch import load_file

        return lambda path: dict(load_file(path, device="cuda:0"))

    if library == "fastsafetensors":
        from fastsafetensors import fastsafe_open

        # Its tensors are views of a buffer that closing frees, so it is left open.
        open_files = []

        def fast(path: str) -> Tensors:
            open_files.append(file := fastsafe_open([path], device="cuda:0", nogds=True))
            return {name: file.get_tensor(name) for name in list(file.keys())}

        return fast

    if library == "InstantTensor":
        from instanttensor import safe_open

        def instant(path: str) -> Tensors:
            with safe_open(path, framework="pt", device=0) as file:
                return dict(file.tensors())

        return instant

    from runai_model_streamer import SafetensorsStreamer

    def streamed(path: str) -> Tensors:
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(path)
            return {name: tensor.to("cuda:0") for name, tensor in streamer.get_tensors()}

    return streamed


def run_loader(library: str, group: str, path: str) -> dict[str, float]:
    import torch

    load, size = loader(library), os.path.getsize(path)
    torch.zeros(1, device="cuda").item()
    tensors: Tensors = {}

    def once() -> float:
        tensors.clear()
        return size / 1e9 / seconds(lambda: (tensors.update(load(path)), torch.cuda.synchronize()))

    if group == "cold":
        evict(path)
    rows = ["model_cold"] if group == "cold" else ["model_first", "model"]
    figures = {row: once() for row in rows}
    last = tensors["layers.9.post_norm"].view(torch.uint8).cpu().numpy().tobytes()
    check(last, path, size - len(last))
    return figures


def main() -> None:
    library, group, path, size = sys.argv[1:]
    if library == "KvikIO" and group == "kv":
        print(json.dumps(run_kvikio_files(path, int(size))))
    elif library == "KvikIO":
        print(json.dumps(run_kvikio(group, path, int(size))))
    elif library == "libhipfile":
        print(json.dumps(run_libhipfile(path, int(size))))
    else:
        print(json.dumps(run_loader(library, group, path)))


if __name__ == "__main__":
    main()
