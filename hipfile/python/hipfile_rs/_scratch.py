"""Filling tensors of another type or layout, through scratch memory and the framework's copy."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ._frameworks import PAIRED, Framework, framework_shape
from ._model import Model, Read
from ._native import Memory, Request
from ._progress import Requests
from ._targets import Target

# There are two buffers, so that one is read while the other is copied. A buffer too full for
# another part holds over 64 MiB, which is enough for the engine to lend the page cache.
BUFFER_BYTES = 80 << 20
PART_BYTES = 15 << 20

# Each part starts at a multiple of this, which suits every type and a GPU's widest loads.
ALIGNMENT = 256


class _Placed(NamedTuple):
    """A part of a target, and where it starts in a buffer."""

    part: Target
    start: int
    # Whether the part was cut from a range of rows.
    is_cut: bool


class _Round(NamedTuple):
    request: Request
    buffer: Any
    parts: list[_Placed]


def fill_by_copy(
    model: Model, targets: Sequence[Target], framework: Framework, requests: Requests
) -> None:
    """Fills checked targets of one framework and device."""
    rounds = list(_pack(targets))
    size = max((parts[-1].start + parts[-1].part.nbytes for parts in rounds), default=0)
    buffers = [framework.empty("U8", (size,)) for _ in rounds[:2]]
    started: deque[_Round] = deque()
    for number, parts in enumerate(rounds):
        if len(started) == len(buffers):
            _copy(started.popleft(), framework, requests)
        buffer, memory = buffers[number % len(buffers)]
        reads = [_read(placed, memory) for placed in parts]
        # The read starts after the stream's work, and so after the copies out of this buffer.
        started.append(_Round(requests.add(model._start(reads, framework.stream())), buffer, parts))
    while started:
        _copy(started.popleft(), framework, requests)
    framework.wait_for_copies()


def _read(placed: _Placed, buffer: Memory) -> Read:
    part, start, is_cut = placed
    memory = Memory(buffer.address + start, part.nbytes, buffer.gpu, buffer)
    return Read(part.info.name, part.bounds, memory, is_cut=is_cut)


def _copy(started: _Round, framework: Framework, requests: Requests) -> None:
    requests.wait(started.request)
    for part, start, _ in started.parts:
        source = started.buffer[start : start + part.nbytes].view(framework.dtype(part.info.dtype))
        framework.copy(part.tensor, source.reshape(part.tensor.shape))


def _pack(targets: Sequence[Target]) -> Iterator[list[_Placed]]:
    """Cuts targets into parts, and yields as many at a time as fit a buffer."""
    parts: list[_Placed] = []
    end = 0
    for target in targets:
        is_cut = target.nbytes > PART_BYTES and target.shape[1:] == target.info.shape[1:]
        for part in _cut(target):
            if end + part.nbytes > BUFFER_BYTES:
                yield parts
                parts = []
                end = 0
            parts.append(_Placed(part, end, is_cut))
            end += part.nbytes + -part.nbytes % ALIGNMENT
    if parts:
        yield parts


def _cut(target: Target) -> Iterator[Target]:
    """Halves a target along its first long axis, until each part is small enough."""
    if target.nbytes <= PART_BYTES:
        yield from [target] if target.nbytes else []
        return
    info, bounds, tensor = target
    shape = framework_shape(info.dtype, target.shape)
    axis = next(axis for axis, side in enumerate(shape) if side > 1)
    half = shape[axis] // 2
    is_paired = info.dtype == PAIRED and axis == len(shape) - 1
    start, end = bounds[axis]
    middle = start + (2 * half if is_paired else half)
    for on_disk, in_tensor in ((start, middle), slice(half)), ((middle, end), slice(half, None)):
        narrowed = [*bounds[:axis], on_disk, *bounds[axis + 1 :]]
        yield from _cut(Target(info, narrowed, tensor[(slice(None),) * axis + (in_tensor,)]))
