"""What a checkpoint's files hold, in the terms of PyTorch's planners."""

import math
from collections import defaultdict
from pathlib import PurePath
from typing import NamedTuple

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from .._frameworks import Torch, framework_shape
from .._model import Model, TensorInfo
from .._options import Options
from .._url import Location, shown
from . import _layout
from ._folder import Folder
from ._layout import Place


class Chunk(NamedTuple):
    model: Model
    info: TensorInfo
    place: Place

    @property
    def shape(self) -> tuple[int, ...]:
        return framework_shape(self.info.dtype, self.info.shape)

    @property
    def ends(self) -> tuple[int, ...]:
        return tuple(map(sum, zip(self.place.offsets, self.shape, strict=True)))


class Catalog:
    """The open files of a checkpoint, whose chunks have been checked to fill their tensors."""

    def __init__(self, path: Location, options: Options) -> None:
        models, self.save_id = Folder(path).open_checkpoint()
        chunks = defaultdict(list)
        for model in (opened._with(options) for opened in models):
            places = _layout.from_metadata(model.metadata)
            for name, info in model.tensors.items():
                place = places.get(name, Place(offsets=(0,) * len(info.shape)))
                chunks[name].append(Chunk(model, info, place))

        self.metadata = Metadata(state_dict_metadata={})
        self.chunks: dict[MetadataIndex, Chunk] = {}
        for name, its_chunks in chunks.items():
            try:
                self._add(name, its_chunks)
            except ValueError as cause:
                raise ValueError(f"cannot load {name!r} from {shown(path)}: {cause}") from None

    def _add(self, name: str, chunks: list[Chunk]) -> None:
        first = chunks[0]
        if len({(it.info.dtype, len(it.shape), it.place.is_object) for it in chunks}) > 1:
            raise ValueError("its chunks differ in type or in their number of axes")
        if first.place.is_object:
            self.metadata.state_dict_metadata[name] = BytesStorageMetadata()
            self.chunks[MetadataIndex(name)] = first
            return
        shape = first.place.whole_shape
        if shape is None:
            shape = tuple(map(max, zip(*(chunk.ends for chunk in chunks), strict=True)))
        chunks = [chunk for chunk in chunks if chunk.info.nbytes > 0]
        _check_filled(shape, chunks)
        self.metadata.state_dict_metadata[name] = TensorStorageMetadata(
            properties=TensorProperties(dtype=Torch("cpu").dtype(first.info.dtype)),
            size=torch.Size(shape),
            chunks=[
                ChunkStorageMetadata(torch.Size(chunk.place.offsets), torch.Size(chunk.shape))
                for chunk in chunks
            ],
        )
        self.chunks |= {MetadataIndex(name, chunk.place.offsets): chunk for chunk in chunks}


def _check_filled(shape: tuple[int, ...], chunks: list[Chunk]) -> None:
    """PyTorch would leave a gap between chunks as it is, and say nothing."""
    for chunk in chunks:
        sides = zip(chunk.place.offsets, chunk.ends, shape, strict=True)
        if any(start < 0 or end > side for start, end, side in sides):
            file = PurePath(chunk.info.path).name
            raise ValueError(f"its chunk in {file} is outside {list(shape)}")
    count = sum(math.prod(chunk.shape) for chunk in chunks)
    if count != math.prod(shape):
        raise ValueError(
            f"its chunks have {count} elements, and its shape is {list(shape)}; "
            "a file is missing, or is from another checkpoint"
        )
    if len({chunk.place.offsets for chunk in chunks}) < len(chunks):
        raise ValueError("two of its chunks start at one place")
