"""The snapshot that an asynchronous save is written from."""

import copy
import ctypes
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.tensor import DTensor

from .._memory import gpu_of_torch
from .._native import PinnedMemory, check_unpinned, pinned_budget
from .._pack import Carver, check_tensor, copy_in_pieces, is_plain, padded_size
from .._save import check_sizes, default_device_bytes
from ._subclasses import inner_tensors


class Stager(AsyncStager):
    """Takes the snapshot for `dcp.async_save`, at this point of the current stream.

    Up to `pinned_bytes` of a snapshot go to pinned memory, which is kept for the next save, and the
    rest to ordinary memory. By default, all snapshots together may pin a quarter of the host's free
    memory. One that would not fit in the rest raises `MemoryError`.

    `device_bytes` counts only in a `Writer`. A lone stager leaves nothing on a GPU, because
    PyTorch's writer does not wait for its copies from any GPU but the first.
    """

    _synchronize_after_execute = False
    _may_stay_on_gpu = False

    def __init__(self, *, device_bytes: int | None = None, pinned_bytes: int | None = None) -> None:
        check_sizes(device_bytes=device_bytes, pinned_bytes=pinned_bytes)
        self._device_bytes = device_bytes
        self._pinned_bytes = pinned_bytes
        self._pinned: PinnedMemory | None = None
        # It is alive while a snapshot is in the pinned memory.
        self._lease: weakref.ref[Any] | None = None

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """A copy of the state dict, which any thread may read on the CPU or the default stream."""
        # The first pass only collects the tensors, so that they can be given their memory together.
        sources: dict[int, torch.Tensor] = {}
        _visit(state_dict, "", sources)
        with torch.no_grad():
            copies = self._copy_tensors(sources)
            staged: dict[str, Any] = _rebuild(state_dict, lambda tensor: copies[id(tensor)])
        for device in {tensor.device for tensor in sources.values() if tensor.is_cuda}:
            stream = torch.cuda.current_stream(device)
            if stream != torch.cuda.default_stream(device):
                torch.cuda.default_stream(device).wait_stream(stream)
        return staged

    def synchronize_staging(self) -> None:
        """There is nothing to wait for once `stage` has returned."""
        return

    def close(self) -> None:
        """Frees the pinned memory, once no save needs it."""
        self._pinned = None
        self._lease = None

    def __getstate__(self) -> dict[str, Any]:
        """A writer may be sent to another process, which has no use for our memory."""
        return {**vars(self), "_pinned": None, "_lease": None}

    def _copy_tensors(self, sources: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        copies = self._copy_on_gpus(sources) if self._may_stay_on_gpu else {}
        rest = {key: source for key, source in sources.items() if key not in copies}
        pinned = self._pin(rest)
        check_unpinned(sum(source.nbytes for key, source in rest.items() if key not in pinned))
        for key, source in rest.items():
            if key in pinned:
                copies[key] = pinned[key]
            else:
                copies[key] = torch.empty(source.shape, dtype=source.dtype, device="cpu")
        try:
            for key, source in rest.items():
                copy_in_pieces(copies[key], source, non_blocking=key in pinned)
        finally:
            for device in {source.device for source in rest.values() if source.is_cuda}:
                torch.cuda.current_stream(device).synchronize()
        return copies

    def _copy_on_gpus(self, sources: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """Copies of the tensors that their own GPUs have room for."""
        devices = {source.device for source in sources.values() if source.is_cuda}
        limit = self._device_bytes
        budget = {it: default_device_bytes(it) if limit is None else limit for it in devices}
        copies = {}
        with suppress(torch.OutOfMemoryError):
            for key, source in sources.items():
                if source.is_cuda and source.nbytes <= budget[source.device]:
                    budget[source.device] -= source.nbytes
                    copies[key] = source.clone(memory_format=torch.contiguous_format)
                    source.record_stream(torch.cuda.current_stream(source.device))
        return copies

    def _pin(self, sources: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """Unfilled tensors in pinned memory, for the sources on GPUs that it has room for."""
        on_gpus = {key: it for key, it in sources.items() if _gains_from_pinning(it)}
        if not on_gpus:
            return {}
        limit = pinned_budget() if self._pinned_bytes is None else self._pinned_bytes
        is_free = self._lease is not None and self._lease() is None
        if is_free and self._pinned is not None:
            limit = max(limit, self._pinned.nbytes)
        chosen = {}
        size = 0
        for key, source in on_gpus.items():
            if size + padded_size(source) <= limit:
                chosen[key] = source
                size += padded_size(source)
        if not chosen:
            return {}

        if not is_free or self._pinned is None or self._pinned.nbytes < size:
            self.close()
            self._pinned = PinnedMemory(gpu_of_torch(next(iter(chosen.values())).device), size)
        lease: Any = (ctypes.c_ubyte * size).from_address(self._pinned.address)
        lease.owner = self._pinned
        self._lease = weakref.ref(lease)
        carver = Carver(lease)
        return {key: carver.take(source) for key, source in chosen.items()}


def _gains_from_pinning(source: torch.Tensor) -> bool:
    return source.is_cuda and source.nbytes > 0


def _is_dense(value: Any) -> bool:
    """Whether it is a tensor that we copy ourselves."""
    return isinstance(value, torch.Tensor) and is_plain(value) and value.layout == torch.strided


def _visit(value: Any, name: str, found: dict[int, torch.Tensor]) -> None:
    """Checks each dense tensor in `value`, and adds it to `found` under its identity."""
    if isinstance(value, DTensor):
        _visit(value._local_tensor, name, found)
    elif isinstance(value, ShardedTensor):
        _visit([shard.tensor for shard in value.local_shards()], name, found)
    elif _is_dense(value):
        check_tensor(name, value)
        found[id(value)] = value
    elif isinstance(value, torch.Tensor):
        _visit(inner_tensors(value), name, found)
    elif isinstance(value, Mapping) or type(value) in (list, tuple):
        for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            _visit(member, f"{name}.{key}" if name else str(key), found)


def _rebuild(value: Any, copy_of: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy of `value` that has `copy_of` each dense tensor."""
    if isinstance(value, DTensor):
        # `from_local` would move a copy in host memory back to the GPU.
        return DTensor(_rebuild(value._local_tensor, copy_of), value._spec, requires_grad=False)
    if isinstance(value, ShardedTensor):
        return _rebuild_sharded(value, copy_of)
    if isinstance(value, torch.Tensor):
        if _is_dense(value):
            staged = copy_of(value)
        elif inner := inner_tensors(value):
            wrapper: Any = value
            _, context = wrapper.__tensor_flatten__()
            inner = _rebuild(inner, copy_of)
            staged = wrapper.__tensor_unflatten__(inner, context, value.shape, value.stride())
        else:
            staged = copy.deepcopy(value.detach().cpu())
        # Attributes can say which shard a tensor is.
        vars(staged).update(vars(value) | vars(staged))
        return staged
    if isinstance(value, Mapping):
        members = copy.copy(value) if isinstance(value, dict) else {}
        for key, member in value.items():
            members[key] = _rebuild(member, copy_of)
        return members
    if type(value) in (list, tuple):
        return type(value)(_rebuild(member, copy_of) for member in value)
    return copy.deepcopy(value)


def _rebuild_sharded(value: Any, copy_of: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """The constructors would refuse a shard that has left the device of its placement."""
    staged = torch.Tensor._make_wrapper_subclass(type(value), value.size(), dtype=value.dtype)
    shards = [copy.copy(shard) for shard in value.local_shards()]
    for shard in shards:
        shard.tensor = _rebuild(shard.tensor, copy_of)
    vars(staged).update(vars(value), _local_shards=shards)
    return staged
