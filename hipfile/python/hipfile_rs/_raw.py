"""The one call that takes raw addresses."""

import os
import sys
from array import array
from collections.abc import Iterable
from itertools import chain
from typing import Any, Literal, NamedTuple, Unpack

from . import _native
from ._frameworks import Torch
from ._future import Future
from ._memory import DEFAULT_STREAM, current_stream, gpu_of_torch
from ._options import Options
from ._url import local_only

_NOT_TRIPLES = "each range must be three integers: an address, a size and a file offset"


class Description(NamedTuple):
    files: list[tuple[str, bytes]]
    is_write: bool
    gpu: _native.Gpu | None
    is_host_memory: bool
    event: int | None
    stream: int
    keeper: _native.Memory
    hints: _native.Hints
    checksums: bool


def transfer_raw(
    direction: Literal["read", "write"],
    files: Iterable[tuple[str | os.PathLike[str], Any]],
    *,
    device: Any,
    after: Any = None,
    checksums: bool = False,
    **options: Unpack[Options],
) -> Future[int]:
    """Starts moving bytes between many files and raw addresses. The result is their count.

    **A wrong address does harm.** A read overwrites whatever is there, a write puts it in the
    file, and either can crash the process. The driver is asked whether a GPU's range is inside
    one of its allocations, but such an allocation may hold many tensors. Host addresses cannot be
    checked. Nothing keeps the memory alive, so keep it allocated, and leave its bytes alone, until
    the future is done. If you have the tensors, `File` is safe.

    Args:
        direction: "read" fills the memory, and a range that passes its file's end is an
            `EOFError`. "write" makes each file anew, with any missing folders and with zeros
            between the ranges. The file appears whole or not at all, and is not synced.
        files: Pairs of a local path and its ranges. A range is `(address, size, file_offset)`, in
            bytes, and the ranges are a list of those or an integer array with three columns. Files
            are opened in the background. One that fails does not stop the rest, and the future
            raises the first failure.
        device: Where all the memory is: "cpu", or a GPU as PyTorch names it.
        after: A recorded PyTorch event to start after, which must not be recorded again until the
            future is done. Without one, a GPU's transfer starts after the work on PyTorch's
            current stream, and the host's starts at once.
        checksums: Whether a write gives each file a checksum, and a read holds it to that. It is an
            extended attribute; on a mount without those, a write syncs the file instead. So a file
            that a power cut has left incomplete is a `ChecksumError`. A read then takes whatever
            its ranges leave out of a file too.
        options: `cache` and `priority`, as in `Options`. By default the files stay out of the
            page cache.
    """
    if direction not in ("read", "write"):
        raise ValueError(f'the direction {direction!r} is neither "read" nor "write"')
    is_write = direction == "write"
    # The CPU needs no framework.
    memory_gpu = None if str(device) == "cpu" else Torch(device).gpu
    gpu = memory_gpu if after is None else _gpu_of_event(after)
    if memory_gpu is not None and memory_gpu != gpu:
        raise ValueError(f"the event is on {gpu}, and the memory is on {memory_gpu}")
    description = Description(
        files=[(local_only(path, "transfer_raw"), _pack(ranges)) for path, ranges in files],
        is_write=is_write,
        gpu=gpu,
        is_host_memory=memory_gpu is None,
        event=None if after is None else after.event_id,
        stream=current_stream(gpu) if after is None else DEFAULT_STREAM,
        keeper=_native.Memory(0, 0, None, after),
        hints=_native.Hints(**options),
        checksums=checksums,
    )
    return Future(_native.transfer_raw(description), int)


def _gpu_of_event(event: Any) -> _native.Gpu | None:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(event, (torch.Event, torch.cuda.Event)):
        raise TypeError(f"a {type(event).__name__} is not a PyTorch event")
    # PyTorch makes the driver's event at the first record.
    if not event.event_id:
        raise ValueError("the event has never been recorded")
    return gpu_of_torch(event.device)


def _pack(ranges: Any) -> bytes:
    """Three 64-bit integers for each range."""
    if hasattr(ranges, "is_cuda"):
        ranges = ranges.cpu().numpy()
    if hasattr(ranges, "astype"):
        if ranges.ndim != 2 or ranges.shape[1] != 3 or ranges.dtype.kind not in "iu":
            raise TypeError(_NOT_TRIPLES)
        return bytes(ranges.astype("q", copy=False).tobytes())
    try:
        triples = list(ranges)
        if set(map(len, triples)) <= {3}:
            return array("q", list(chain.from_iterable(triples))).tobytes()
    except OverflowError:
        raise ValueError("a range is out of bounds: one of its numbers passes 2^63") from None
    except TypeError as cause:
        raise TypeError(_NOT_TRIPLES) from cause
    raise TypeError(_NOT_TRIPLES)
