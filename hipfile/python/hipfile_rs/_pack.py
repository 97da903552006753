"""Row-major copies of PyTorch tensors, made by PyTorch with a bounded amount of memory."""

import mmap
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ._memory import gpu_of_torch
from ._url import Location

# The most that the copies of one save take beside their tensors. The rest goes to a file.
SCRATCH_BYTES = 256 << 20

# PyTorch packs a tensor on its own device before it moves it, so larger ones move in pieces.
PIECE_BYTES = 64 << 20

# Each copy in a shared buffer starts at a multiple of this, which suits every type.
_ALIGNMENT = 64


def check_tensor(name: str, tensor: Any) -> None:
    """Refuses what is not a dense tensor with all its elements in its own storage."""
    import torch

    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name!r} is a {type(tensor).__name__}; hipfile_rs.dcp saves any value")
    if not is_plain(tensor):
        raise TypeError(
            f"{name!r} is a {type(tensor).__name__}, which wraps other tensors; "
            "hipfile_rs.dcp saves distributed ones"
        )
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise ValueError(f"{name!r} is sparse, quantized or nested, which safetensors cannot hold")
    gpu_of_torch(tensor.device)
    end = tensor.storage_offset() * tensor.element_size() + span_bytes(tensor)
    if tensor.numel() > 0 and end > tensor.untyped_storage().nbytes():
        raise ValueError(f"{name!r} has no storage for its elements: it was freed")


def span_bytes(tensor: Any) -> int:
    """The bytes from the start of its first element to the end of its last."""
    sides = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((side - 1) * stride for side, stride in sides)
    return int((last + 1) * tensor.element_size()) if tensor.numel() > 0 else 0


def is_plain(tensor: Any) -> bool:
    """Whether a tensor's storage holds its elements, where a `DTensor` only wraps another tensor."""
    import torch

    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not is_wrapper and not hasattr(tensor, "local_shards")


def pack(tensors: Mapping[str, Any], path: Location | None) -> dict[str, Any]:
    """The tensors, with a copy in place of each one whose bytes are not its row-major elements.

    The copies that do not fit in the scratch memory are in a nameless file beside `path`, or if
    that is no local one in the folder for temporary files.
    """
    packed = {}
    too_large = {}
    free_bytes = SCRATCH_BYTES
    for name, tensor in tensors.items():
        if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
            packed[name] = tensor
        elif tensor.nbytes <= free_bytes:
            free_bytes -= tensor.nbytes
            packed[name] = tensor.new_empty(tensor.shape).copy_(tensor.detach())
        else:
            too_large[name] = tensor
    if too_large:
        buffer = Carver(_map_new_file(path, sum(map(padded_size, too_large.values()))))
        for name, tensor in too_large.items():
            packed[name] = buffer.take(tensor)
            copy_in_pieces(packed[name], tensor.detach(), non_blocking=False)
    return packed


def _map_new_file(path: Location | None, size: int) -> mmap.mmap:
    folder = None
    if isinstance(path, Path):
        folder = next(place for place in (path, *path.absolute().parents) if place.is_dir())
    with tempfile.TemporaryFile(dir=folder) as file:
        # A full disk is an error here, where a store to the mapping would kill the process.
        os.posix_fallocate(file.fileno(), 0, size)
        return mmap.mmap(file.fileno(), size)


def padded_size(tensor: Any) -> int:
    """The bytes that a `Carver` uses for it."""
    return int(tensor.nbytes + -tensor.nbytes % _ALIGNMENT)


class Carver:
    """Cuts tensors from a buffer of host memory. Each keeps the buffer alive."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer
        self._used = 0

    def take(self, like: Any) -> Any:
        """A contiguous tensor with the type and shape of `like`, which must not be empty."""
        import torch

        raw = torch.frombuffer(
            self._buffer, dtype=torch.uint8, offset=self._used, count=like.nbytes
        )
        self._used += padded_size(like)
        return raw.view(like.dtype).view(like.shape)


def copy_in_pieces(target: Any, source: Any, *, non_blocking: bool) -> None:
    """Copies on the current stream, with at most `PIECE_BYTES` of temporary memory."""
    if source.nbytes <= PIECE_BYTES or source.is_contiguous():
        target.copy_(source, non_blocking=non_blocking)
        return
    axis = next(axis for axis, side in enumerate(source.shape) if side > 1)
    for halves in zip(target.chunk(2, axis), source.chunk(2, axis), strict=True):
        copy_in_pieces(*halves, non_blocking=non_blocking)
