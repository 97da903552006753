"""Whether chunks make up one value. The writer asks too, so what it publishes can be loaded."""

import math
from typing import NamedTuple

import torch
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    BytesStorageMetadata,
    ChunkStorageMetadata,
    TensorProperties,
    TensorStorageMetadata,
)

from ._layout import Place


class Chunk(NamedTuple):
    """One tensor of a file, in PyTorch's terms."""

    file: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    place: Place

    @property
    def ends(self) -> tuple[int, ...]:
        return tuple(map(sum, zip(self.place.offsets, self.shape, strict=True)))


def assemble(chunks: list[Chunk], gap: int) -> STORAGE_TYPES:
    """Describes the value. The chunks must fill all of a tensor but `gap` elements."""
    first = chunks[0]
    if len({(it.dtype, len(it.shape), it.place.is_object) for it in chunks}) > 1:
        raise ValueError("its chunks differ in type or in their number of axes")
    if first.place.is_object:
        return BytesStorageMetadata()
    shape = first.place.whole_shape
    if shape is None:
        shape = tuple(map(max, zip(*(chunk.ends for chunk in chunks), strict=True)))
    chunks = [chunk for chunk in chunks if 0 not in chunk.shape]
    _check_filled(shape, chunks, gap)
    _check_disjoint(shape, chunks)
    boxes = [
        ChunkStorageMetadata(torch.Size(it.place.offsets), torch.Size(it.shape)) for it in chunks
    ]
    return TensorStorageMetadata(TensorProperties(first.dtype), torch.Size(shape), boxes)


def _check_filled(shape: tuple[int, ...], chunks: list[Chunk], gap: int) -> None:
    """PyTorch would leave what no chunk covers as it is, and say nothing."""
    for chunk in chunks:
        sides = zip(chunk.place.offsets, chunk.ends, shape, strict=True)
        if any(start < 0 or end > side for start, end, side in sides):
            raise ValueError(f"its chunk in {chunk.file} is outside {list(shape)}")
    count = sum(math.prod(chunk.shape) for chunk in chunks)
    if count != math.prod(shape) - gap:
        raise ValueError(
            f"its chunks have {count} elements, and should have {math.prod(shape) - gap}; "
            "a file is missing, or is from another checkpoint"
        )


def _check_disjoint(shape: tuple[int, ...], chunks: list[Chunk]) -> None:
    """Sweeps along the axis with the most cuts, so that few pairs are compared."""
    if not shape:
        return
    axis = max(range(len(shape)), key=lambda axis: len({it.place.offsets[axis] for it in chunks}))
    active: list[Chunk] = []
    for chunk in sorted(chunks, key=lambda it: it.place.offsets[axis]):
        active = [other for other in active if other.ends[axis] > chunk.place.offsets[axis]]
        for other in active:
            starts = map(max, chunk.place.offsets, other.place.offsets)
            ends = map(min, chunk.ends, other.ends)
            if all(start < end for start, end in zip(starts, ends, strict=True)):
                raise ValueError(f"its chunks in {other.file} and {chunk.file} overlap")
        active.append(chunk)
