"""Saving a state dict while training goes on."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Unpack

from . import _native
from ._frameworks import FORMAT_NAMES, saved_tensor
from ._future import Future
from ._memory import current_stream, gpu_of_torch, locate_torch
from ._options import Options
from ._pack import check_tensor, pack
from ._url import as_location, shown

# Bytes beyond a snapshot's own size, so that it can lie in its pages as direct I/O needs.
_PADDING_BYTES = 1 << 20


class Destination(NamedTuple):
    """Where to save, and how. With `shard_bytes`, the path is a folder."""

    path: str | os.PathLike[str]
    shard_bytes: int | None
    hints: _native.Hints
    checksums: bool
    # It is `None` if the path's ending is to decide.
    packed: bool | None
    # Whether the files are to have the bytes that `safetensors` itself would give them.
    is_like_stock: bool = False


class SnapshotPool:
    """Memory for the snapshots of `save_async`. Make it once, and give it to every save.

    A snapshot goes to `device_bytes` of its tensors' GPU, and then to `pinned_bytes` of the host.
    The first save allocates them, and they stay until the pool is dropped and its saves have ended.
    A save waits while earlier ones hold memory that it needs.
    """

    def __init__(self, *, device_bytes: int = 0, pinned_bytes: int = 0) -> None:
        check_sizes(device_bytes=device_bytes, pinned_bytes=pinned_bytes)
        self._device_bytes = device_bytes
        self._pinned_bytes = pinned_bytes
        self._allocated: dict[_native.Gpu | None, _native.SnapshotPool] = {}

    def _on(self, gpu: _native.Gpu | None) -> _native.SnapshotPool:
        if gpu not in self._allocated:
            device_bytes = 0 if gpu is None else self._device_bytes
            self._allocated[gpu] = _native.SnapshotPool(gpu, device_bytes, self._pinned_bytes)
        return self._allocated[gpu]


def save_async(
    state_dict: Mapping[str, Any],
    path: str | os.PathLike[str],
    *,
    metadata: Mapping[str, str] | None = None,
    shard_bytes: int | None = None,
    pool: SnapshotPool | None = None,
    checksums: bool = True,
    packed: bool | None = None,
    **options: Unpack[Options],
) -> Future[None]:
    """Saves PyTorch tensors as safetensors, as they are at this point of the current stream.

    Once this has returned, the stream's later work may change them, and they may be freed. The
    future ends when the checkpoint is durable, and until then `path` keeps its old content. With
    `shard_bytes`, `path` is a folder of shards and their index. Exit waits for the save.
    `path` may be a URL on an object store.

    The tensors may be on the CPU and on one GPU, and have any strides. Tied tensors are saved
    under each of their names. With `checksums`, each gets a field in the header that our loads
    check and other readers ignore.

    With `packed`, the files are 1.5 times smaller for bfloat16 and 1.2 for other floats, and only
    hipfile reads them. That is the default for a path that ends in `.hipack`.

    With no `pool`, the snapshot takes at most half of the GPU's free memory, and then host memory,
    of which all snapshots together get a quarter. It gives them back when the save ends. What fits
    in neither is written before this returns.

    The keywords `cache` and `priority` are those of `Options`. By default the checkpoint stays out
    of the page cache.
    """
    destination = Destination(path, shard_bytes, _native.Hints(**options), checksums, packed)
    check_sizes(shard_bytes=shard_bytes)
    location = as_location(path)
    device = check_state(state_dict)
    gpu = None if device is None else gpu_of_torch(device)

    tensors = pack(state_dict, location)
    entries = [
        saved_tensor(name, dtype_name(tensor), tensor.shape, _memory_for_snapshot(tensor))
        for name, tensor in tensors.items()
    ]
    # Packing may have moved all that a GPU had to the host.
    if not any(tensor.is_cuda for tensor in tensors.values()):
        gpu = None
    native = (pool or _default_pool(tensors, device))._on(gpu)
    request = _native.save(entries, dict(metadata or {}), destination, native, current_stream(gpu))
    return Future(request, lambda _: None, f"the save to {shown(location)}")


def check_sizes(**sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None and size < 0:
            raise ValueError(f"{name} is {size}, which is negative")


def default_device_bytes(device: Any) -> int:
    """Half of what a GPU has free. What PyTorch has cached for training does not count as free."""
    import torch

    free, _ = torch.cuda.mem_get_info(device)
    return int(free) // 2


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def check_state(tensors: Mapping[str, Any]) -> Any:
    """Refuses what cannot be saved. Gives the PyTorch device of those on a GPU, or `None`."""
    for name, tensor in tensors.items():
        check_tensor(name, tensor)
        if dtype_name(tensor) not in FORMAT_NAMES:
            raise ValueError(f"{name!r} has the type {tensor.dtype}, which safetensors cannot hold")
    devices = {tensor.device for tensor in tensors.values() if tensor.is_cuda}
    if len(devices) > 1:
        raise ValueError(f"the tensors are on several GPUs: {', '.join(sorted(map(str, devices)))}")
    return next(iter(devices), None)


def _memory_for_snapshot(tensor: Any) -> _native.Memory:
    """A tensor's bytes. The caller keeps it until the save has started, and the result does not."""
    import torch

    memory = locate_torch(tensor).memory
    if tensor.is_cuda and memory.nbytes > 0:
        if not tensor.untyped_storage().resizable():
            # Another library owns it, and may reuse it before the stream has made its copy.
            return memory
        # The allocator now holds it back until the stream has made its copy.
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return _native.Memory(memory.address, memory.nbytes, memory.gpu, None)


def _default_pool(tensors: Mapping[str, Any], device: Any) -> SnapshotPool:
    on_gpu = sum(tensor.nbytes for tensor in tensors.values() if tensor.is_cuda)
    on_host = sum(tensor.nbytes for tensor in tensors.values() if not tensor.is_cuda)
    device_bytes = min(on_gpu + _PADDING_BYTES, default_device_bytes(device)) if on_gpu else 0
    rest = on_host + max(0, on_gpu - device_bytes)
    pinned_bytes = min(rest + _PADDING_BYTES, _native.pinned_budget()) if rest else 0
    return SnapshotPool(device_bytes=device_bytes, pinned_bytes=pinned_bytes)
