"""Each rank reads the parts of the chunks that its own tensors need."""

import io
import os
import pickle
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader

from .. import _native
from .._frameworks import PAIRED
from .._load import NamedSlice, load_together
from .._model import Model
from .._options import Options
from .._url import Location, as_url, is_path_or_known_url
from ._catalog import Catalog, Chunk


class Reader(StorageReader):
    """The `storage_reader` for `dcp.load`.

    It opens what `Writer` or PyTorch's `HuggingFaceStorageWriter` saved, and any safetensors
    model. That is at `path`, or at the call's `checkpoint_id`, and is checked as soon as it is named.
    Either may be a URL.

    Values that are not tensors are pickles. Only those that `torch.load` finds safe are loaded,
    unless `weights_only` is false, which lets the checkpoint run any code.

    The keywords `cache` and `priority` are those of `hipfile_rs.Options`. By default the checkpoint
    is not brought into the page cache.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        weights_only: bool = True,
        **options: Unpack[Options],
    ) -> None:
        # A checkpoint is read once, and its files together may be far larger than memory.
        self._options = options | {"cache": options.get("cache") or "noreuse"}
        _native.Hints(**self._options)
        self._weights_only = weights_only
        self._path: Location | None = None
        self._catalog: Catalog | None = None
        self.reset(path)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return is_path_or_known_url(checkpoint_id)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            self._path = as_url(checkpoint_id) or Path(checkpoint_id).absolute()
            self._catalog = None
            # `dcp.load` would hide the cause of a failure in `read_metadata`.
            self._open()

    def read_metadata(self) -> Metadata:
        # If this took keywords, a failure would make this rank leave the others waiting.
        return self._open().metadata

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return replace(plan, storage_data=self._open().save_id)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise ValueError("the ranks have opened different saves; was the checkpoint replaced?")
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> torch.futures.Future[None]:
        chunks = self._open().chunks
        # The files are closed after this load, and the next one finds what the path has then.
        self._catalog = None
        objects = [item for item in plan.items if item.type == LoadItemType.BYTE_IO]
        tensors = [item for item in plan.items if item.type != LoadItemType.BYTE_IO]
        pickles = _read_pickles(
            {item.storage_index.fqn: chunks[item.storage_index] for item in objects}
        )
        names = [item.storage_index.fqn for item in objects]
        values = [self._checked(name, pickles[name]) for name in names]

        if type(planner).commit_tensor is DefaultLoadPlanner.commit_tensor:
            groups = [tensors]
        else:
            # Such a planner may hand out one temporary tensor again and again.
            groups = [[item] for item in tensors]
        for group in groups:
            _read_tensors([(item, chunks[item.storage_index]) for item in group], planner)
        for item, value in zip(objects, values, strict=True):
            planner.load_bytes(item, value)
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done

    def _open(self) -> Catalog:
        if self._path is None:
            raise ValueError("the reader has no folder: give it a path, or give a checkpoint_id")
        if self._catalog is None:
            self._catalog = Catalog(self._path, self._options)
        return self._catalog

    def _checked(self, name: str, raw: bytearray) -> io.BytesIO:
        if not self._weights_only:
            return io.BytesIO(raw)
        try:
            value = torch.load(io.BytesIO(raw), weights_only=True)
        except pickle.UnpicklingError as cause:
            raise ValueError(
                f"{name!r} is a pickle that could run code; if you trust the "
                "checkpoint, give the reader weights_only=False"
            ) from cause
        # The planner unpickles without care, so it gets only bytes that we have made.
        checked = io.BytesIO()
        torch.save(value, checked)
        checked.seek(0)
        return checked


def _read_pickles(chunks: dict[str, Chunk]) -> dict[str, bytearray]:
    """Reads them together, since each alone would cost a server's round trip."""
    pickles = {name: bytearray(chunk.info.nbytes) for name, chunk in chunks.items()}
    by_model: defaultdict[Model, list[NamedSlice]] = defaultdict(list)
    for name, raw in pickles.items():
        if raw:
            target = torch.frombuffer(raw, dtype=torch.uint8)
            by_model[chunks[name].model].append((name, (), target))
    load_together(by_model)
    return pickles


def _read_tensors(items: list[tuple[ReadItem, Chunk]], planner: LoadPlanner) -> None:
    resolved = [(item, chunk, planner.resolve_tensor(item).detach()) for item, chunk in items]
    # Tied tensors are one target. As in PyTorch, the last of their names fills it.
    distinct = {
        (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()): (item, chunk, tensor)
        for item, chunk, tensor in resolved
    }
    by_model = defaultdict(list)
    for item, chunk, tensor in distinct.values():
        by_model[chunk.model].append((chunk.info.name, _index(item, chunk), tensor))
    load_together(by_model)
    for item, _, tensor in resolved:
        planner.commit_tensor(item, tensor)


def _index(item: ReadItem, chunk: Chunk) -> tuple[slice, ...]:
    sides = zip(item.storage_offsets, item.lengths, strict=True)
    index = [slice(start, start + length) for start, length in sides]
    if chunk.info.dtype == PAIRED:
        index[-1] = slice(2 * index[-1].start, 2 * index[-1].stop)
    return tuple(index)
