"""Whether chunks make up one value. The writer asks too, so what it publishes can be loaded."""

from typing import NamedTuple

import torch
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    BytesStorageMetadata,
    ChunkStorageMetadata,
    TensorProperties,
    TensorStorageMetadata,
)

from .._native import assemble_chunks
from ._layout import Place


class Chunk(NamedTuple):
    """One tensor of a file, in PyTorch's terms."""

    file: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    place: Place


def assemble(chunks: list[Chunk], gap: int) -> STORAGE_TYPES:
    """Describes the value. The chunks must fill all of a tensor but `gap` elements."""
    first = chunks[0]
    if len({(it.dtype, len(it.shape), it.place.is_object) for it in chunks}) > 1:
        raise ValueError("its chunks differ in type or in their number of axes")
    if first.place.is_object:
        return BytesStorageMetadata()
    described = [(it.file, it.place.offsets, it.shape) for it in chunks]
    shape = assemble_chunks(described, first.place.whole_shape, gap)
    chunks = [chunk for chunk in chunks if 0 not in chunk.shape]
    boxes = [
        ChunkStorageMetadata(torch.Size(it.place.offsets), torch.Size(it.shape)) for it in chunks
    ]
    return TensorStorageMetadata(TensorProperties(first.dtype), torch.Size(shape), boxes)
