"""Each rank reads the parts of the chunks that its own tensors need."""

import io
import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from traceback import StackSummary
from typing import Any, Unpack
from uuid import uuid4

import torch
from torch import distributed
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader

from .._load import load_together
from .._model import Model
from .._options import LoadOptions, parse_load
from .._targets import NamedSlice
from .._url import Location, absolute, is_path_or_known_url
from ._catalog import Catalog
from ._fill import Piece, fill
from ._pickles import Distcp, checked, is_distcp
from ._subclasses import unwrap


class Reader(StorageReader):
    """The `storage_reader` for `dcp.load`.

    It opens what `Writer` or PyTorch's `HuggingFaceStorageWriter` saved, and any safetensors
    model. That is at `path`, or at the call's `checkpoint_id`, and either may be a URL. A local
    folder of `.distcp` files, with no safetensors file, is handed to PyTorch's own reader.

    A lone process checks the checkpoint as soon as it is named. Ranks check it in `dcp.load`, where
    the failure of one reaches them all.

    Values that are not tensors are pickles, and so is the `.metadata` of a `.distcp` folder. Only
    safe ones are loaded, unless `weights_only` is false, which lets the checkpoint run any code.

    The other keywords are those of `hipfile_rs.LoadOptions`. By default the checkpoint is not
    brought into the page cache.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        weights_only: bool = True,
        **options: Unpack[LoadOptions],
    ) -> None:
        # A checkpoint is read once, and its files together may be far larger than memory.
        self._options = options | {"cache": options.get("cache") or "noreuse"}
        parse_load(self._options)
        self._weights_only = weights_only
        self._path: Location | None = None
        self._opened: Catalog | Distcp | None = None
        self.reset(path)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return is_path_or_known_url(checkpoint_id)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self.load_id = str(uuid4())
        if checkpoint_id is not None:
            self._path = absolute(checkpoint_id)
            self._opened = None
            if _is_alone():
                self._open()

    def read_metadata(self) -> Metadata:
        # If this took keywords, a failure would make this rank leave the others waiting.
        try:
            metadata = self._open().metadata
        except Exception as cause:
            if _is_alone():
                raise
            # PyTorch 2.11 drops any other exception here, and says only "metadata is None".
            failure = (cause, StackSummary())
            raise CheckpointException("read_metadata", {distributed.get_rank(): failure}) from cause
        metadata.storage_meta = metadata.storage_meta or StorageMeta()
        metadata.storage_meta.load_id = self.load_id
        return metadata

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
        opened = self._open()
        # The files are closed after this load, and the next one finds what the path has then.
        self._opened = None
        if isinstance(opened, Distcp):
            return opened.read_data(plan, planner)
        objects = [item for item in plan.items if item.type == LoadItemType.BYTE_IO]
        tensors = [item for item in plan.items if item.type != LoadItemType.BYTE_IO]
        pickles = _read_pickles(objects, opened)
        names = [item.storage_index.fqn for item in objects]
        values = [io.BytesIO(pickles[name]) for name in names]
        if self._weights_only:
            values = list(map(checked, names, values))

        if type(planner).commit_tensor is DefaultLoadPlanner.commit_tensor:
            groups = [tensors]
        else:
            # Such a planner may hand out one temporary tensor again and again.
            groups = [[item] for item in tensors]
        for group in groups:
            _read_tensors(group, opened, planner)
        for item, value in zip(objects, values, strict=True):
            planner.load_bytes(item, value)
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done

    def _open(self) -> Catalog | Distcp:
        if self._path is None:
            raise ValueError("the reader has no folder: give it a path, or give a checkpoint_id")
        if self._opened is None:
            if isinstance(self._path, Path) and is_distcp(self._path):
                self._opened = Distcp(self._path, weights_only=self._weights_only)
            else:
                self._opened = Catalog(self._path, self._options)
        return self._opened


def _is_alone() -> bool:
    return not distributed.is_initialized() or distributed.get_world_size() == 1


def _read_pickles(items: list[ReadItem], catalog: Catalog) -> dict[str, bytearray]:
    """Reads them together, since each alone would cost a server's round trip."""
    models = {item.storage_index.fqn: catalog.models[item.storage_index] for item in items}
    pickles = {name: bytearray(model.tensors[name].nbytes) for name, model in models.items()}
    by_model: defaultdict[Model, list[NamedSlice]] = defaultdict(list)
    for name, raw in pickles.items():
        if raw:
            by_model[models[name]].append((name, (), torch.frombuffer(raw, dtype=torch.uint8)))
    load_together(by_model)
    return pickles


def _read_tensors(items: list[ReadItem], catalog: Catalog, planner: LoadPlanner) -> None:
    targets = [(item, planner.resolve_tensor(item).detach()) for item in items]
    fill([Piece(item, catalog.models[item.storage_index], unwrap(it)) for item, it in targets])
    for item, tensor in targets:
        planner.commit_tensor(item, tensor)
