"""Each rank writes its own files into a draft, and the coordinator publishes them together."""

import io
import os
import threading
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import torch
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult

from .. import _native
from .._options import Options
from .._save import SnapshotPool, save_async
from .._url import Location, as_url, is_path_or_known_url
from . import _layout
from ._draft import Draft
from ._layout import Place
from ._stager import Stager
from ._upload import Upload


class _Chunk(NamedTuple):
    item: WriteItem
    tensor: torch.Tensor
    place: Place


class Writer(Stager, StorageWriter):
    """The `storage_writer` for `dcp.save` and `dcp.async_save`, and the latter's default stager.

    The folder is `path`, or the call's `checkpoint_id`. It must be missing or empty, on a file
    system that all ranks share. It appears whole and durable, or not at all. A save that fails or
    is killed leaves `.NAME.draft` beside it, which the next good save to that folder removes.

    It may also be a URL on an object store. Our reader then finds the checkpoint whole or not at
    all, and the next good save there removes the shards of an unfinished one. Of saves to one
    prefix at once, the first to finish is kept, and the others fail.

    The sizes are those of a `Stager`. The keywords `cache` and `priority` are those of
    `hipfile_rs.Options`. By default the checkpoint stays out of the page cache.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        device_bytes: int | None = None,
        pinned_bytes: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        _native.Hints(**options)
        self._options = options
        super().__init__(device_bytes=device_bytes, pinned_bytes=pinned_bytes)
        self._path = None if path is None else _resolved(path)
        # Each asynchronous save runs on a thread of its own, and may have its own folder.
        self._paths_to_start: dict[int, Location] = {}
        self._drafts: dict[int, Draft | Upload] = {}

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return is_path_or_known_url(checkpoint_id)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            path = _resolved(checkpoint_id)
            self._path = path
            self._paths_to_start[threading.get_ident()] = path

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        path = self._paths_to_start.pop(threading.get_ident(), self._path)
        if path is None:
            raise ValueError("the writer has no folder: give it a path, or give a checkpoint_id")
        if not kwargs.get("use_collectives", True):
            raise ValueError("the ranks publish one folder together, so they need use_collectives")
        draft: Draft | Upload
        if isinstance(path, Path):
            draft = Draft(path)
            draft.check_target()
        else:
            draft = Upload(path, kwargs.get("rank", 0))
            if is_coordinator:
                draft.check_target()
        self._drafts[threading.get_ident()] = draft

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def write_data(
        self, plan: SavePlan, planner: SavePlanner
    ) -> torch.futures.Future[list[WriteResult]]:
        draft = self._drafts[threading.get_ident()]
        groups = _group_in_files([_resolve(item, planner) for item in plan.items])
        results = []
        for chunks, name in zip(groups, draft.new_names(len(groups)), strict=True):
            tensors = {chunk.item.index.fqn: chunk.tensor for chunk in chunks}
            places = {chunk.item.index.fqn: chunk.place for chunk in chunks}
            metadata = _layout.to_metadata(places)
            # Nothing changes the tensors meanwhile, so the pool is empty and no copy is made.
            save_async(
                tensors,
                draft.location_of(name),
                metadata=metadata,
                pool=SnapshotPool(),
                **self._options,
            ).result()
            results += [WriteResult(it.item.index, it.tensor.nbytes, name) for it in chunks]
        written: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        written.set_result(results)
        return written

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        by_rank = [list(dict.fromkeys(result.storage_data for result in rank)) for rank in results]
        self._drafts.pop(threading.get_ident()).publish(by_rank)


def _resolved(path: str | os.PathLike[str]) -> Location:
    return as_url(path) or Path(path).resolve()


def _resolve(item: WriteItem, planner: SavePlanner) -> _Chunk:
    data = planner.resolve_data(item)
    if isinstance(data, io.BytesIO):
        raw = bytearray(data.getbuffer())
        # PyTorch refuses to wrap an empty buffer.
        tensor = torch.frombuffer(raw or bytearray(1), dtype=torch.uint8)[: len(raw)]
        return _Chunk(item, tensor, Place(offsets=(0,), is_object=True))
    if item.tensor_data is None:
        raise ValueError(f"the plan does not say where the tensor {item.index.fqn!r} lies")
    if data.dtype == torch.float4_e2m1fn_x2 and data.shape != item.tensor_data.size:
        raise ValueError(f"{item.index.fqn!r} is F4 and sharded, which the layout cannot hold")
    offsets = tuple(item.tensor_data.chunk.offsets)
    return _Chunk(item, data, Place(offsets, whole_shape=tuple(item.tensor_data.size)))


def _group_in_files(chunks: list[_Chunk]) -> list[list[_Chunk]]:
    """Usually one group. A file has at most one chunk of a tensor, and tensors of one GPU."""
    gpus = (chunk.tensor.device for chunk in chunks if chunk.tensor.is_cuda)
    first_gpu = next(gpus, None)
    seen: Counter[str] = Counter()
    files = defaultdict(list)
    for chunk in chunks:
        gpu = chunk.tensor.device if chunk.tensor.is_cuda else first_gpu
        files[gpu, seen[chunk.item.index.fqn]].append(chunk)
        seen[chunk.item.index.fqn] += 1
    return list(files.values())
