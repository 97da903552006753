"""Filling a planner's tensors from chunks, with as few waits as their memory allows."""

import bisect
from collections import defaultdict
from typing import NamedTuple

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import ReadItem

from .._frameworks import PAIRED
from .._load import load_together
from .._model import Model
from .._pack import is_plain, span_bytes
from .._tied import identity


class Piece(NamedTuple):
    """A part of a chunk, the file that holds it, and the tensor that it fills."""

    item: ReadItem
    model: Model
    tensor: torch.Tensor


def fill(pieces: list[Piece]) -> None:
    """As in PyTorch, memory that several names share is filled by the last of them."""
    tied: dict[object, Piece] = {}
    for piece in pieces:
        tensor = piece.tensor
        if is_plain(tensor):
            key = identity(tensor)
            tied.pop(key, None)
            tied[key] = piece
        else:
            # Only the subclass knows how it holds its elements.
            plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            _read([piece._replace(tensor=plain)])
            tensor.copy_(plain)
    for batch in _disjoint_batches(list(tied.values())):
        _read(batch)


def _disjoint_batches(pieces: list[Piece]) -> list[list[Piece]]:
    """Usually one batch. A tensor that overlaps an earlier one is in a later batch than that."""
    # The pieces of one shard may interleave, and never overlap.
    shards: defaultdict[MetadataIndex, list[Piece]] = defaultdict(list)
    for piece in pieces:
        shards[piece.item.dest_index].append(piece)
    batches: defaultdict[int, list[Piece]] = defaultdict(list)
    # For each batch, the start and the end of each of its shards, in ascending order.
    bounds: defaultdict[int, list[int]] = defaultdict(list)
    for shard in shards.values():
        start = min(piece.tensor.data_ptr() for piece in shard)
        end = max(piece.tensor.data_ptr() + span_bytes(piece.tensor) for piece in shard)
        overlapped = [number for number, taken in bounds.items() if _overlaps(taken, start, end)]
        number = max(overlapped, default=-1) + 1
        batches[number] += shard
        bisect.insort(bounds[number], start)
        bisect.insort(bounds[number], end)
    return list(batches.values())


def _overlaps(bounds: list[int], start: int, end: int) -> bool:
    passed = bisect.bisect_right(bounds, start)
    starts_inside = passed % 2 == 1
    return starts_inside or bisect.bisect_left(bounds, end) > passed


def _read(pieces: list[Piece]) -> None:
    by_model = defaultdict(list)
    for item, model, tensor in pieces:
        name = item.storage_index.fqn
        sides = zip(item.storage_offsets, item.lengths, strict=True)
        index = [slice(start, start + length) for start, length in sides]
        if model.tensors[name].dtype == PAIRED:
            index[-1] = slice(2 * index[-1].start, 2 * index[-1].stop)
        by_model[model].append((name, tuple(index), tensor))
    load_together(by_model)
