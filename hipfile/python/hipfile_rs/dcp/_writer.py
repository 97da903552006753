"""Each rank writes its own files into a draft, and the coordinator publishes them together."""

import io
import itertools
import math
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, Unpack, cast
from uuid import uuid4

import torch
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta, TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult

from .. import _native
from .._exit import report
from .._frameworks import DTYPE_NAMES, PAIRED
from .._options import Options
from .._pack import is_plain
from .._save import SnapshotPool, save_async
from .._url import as_url, is_path_or_known_url
from . import _layout
from ._chunks import Chunk, assemble
from ._layout import Place, Summary
from ._stager import Stager
from ._subclasses import unwrap

Method = TypeVar("Method", bound=Callable[..., Any])


class _Entry(NamedTuple):
    item: WriteItem
    tensor: torch.Tensor
    place: Place


class _Save(NamedTuple):
    native: _native.DistributedSave
    storage_meta: StorageMeta
    rank: int
    is_coordinator: bool


def _reported(method: Method) -> Method:
    """Reports a failure in the background, since PyTorch's future says nothing unless it is asked."""

    @wraps(method)
    def run(writer: "Writer", *args: Any, **kwargs: Any) -> Any:
        try:
            return method(writer, *args, **kwargs)
        except Exception as failure:
            is_in_background = threading.current_thread() is not threading.main_thread()
            if is_in_background and writer._reports_failures:
                report(f"the save of a distributed checkpoint has failed: {failure}")
            raise

    return cast(Method, run)


class Writer(Stager, StorageWriter):
    """The `storage_writer` for `dcp.save` and `dcp.async_save`, and the latter's default stager.

    The folder is `path`, or the call's `checkpoint_id`, on a file system that all ranks share. It
    may also be a URL on an object store. It must be missing or empty, unless `overwrite` lets the
    save replace a checkpoint there. The new one appears whole and durable, or not at all. Of saves
    to one place at once that do not overwrite, the first to finish is kept, and the others fail.

    A save that is killed leaves `.NAME.draft` beside the folder, which the next save to that folder
    removes before it writes. On an object store, the next good save removes its files.

    A snapshot takes up to `device_bytes` on each GPU from PyTorch's allocator, until its save ends.
    Those copies stall nothing but the stream. The default is half of the GPU's free memory. The
    rest goes where a `Stager` puts it. The keywords `cache` and `priority` are those of
    `hipfile_rs.Options`. By default the checkpoint stays out of the page cache, and its tensors get
    `checksums` and are `packed` as in `hipfile_rs.save_async`.
    """

    _may_stay_on_gpu = True
    _reports_failures = True

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        overwrite: bool = False,
        device_bytes: int | None = None,
        pinned_bytes: int | None = None,
        checksums: bool = True,
        packed: bool = False,
        **options: Unpack[Options],
    ) -> None:
        _native.Hints(**options)
        self._options = options
        super().__init__(device_bytes=device_bytes, pinned_bytes=pinned_bytes)
        self._overwrite = overwrite
        self._checksums = checksums
        self._packed = packed
        self._meta = _new_meta(path)
        # Each asynchronous save runs on a thread of its own, and may have its own folder.
        self._metas_to_start: dict[int, StorageMeta] = {}
        self._saves: dict[int, _Save] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_saves": {}}

    @property
    def save_id(self) -> str | None:
        """What the checkpoint's `storage_meta` will have. Each `checkpoint_id` gets a new one."""
        return self._meta.save_id

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return is_path_or_known_url(checkpoint_id)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            self._metas_to_start[threading.get_ident()] = self._meta = _new_meta(checkpoint_id)

    def storage_meta(self) -> StorageMeta:
        return self._metas_to_start.get(threading.get_ident(), self._meta)

    @_reported
    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        meta = self._metas_to_start.pop(threading.get_ident(), self._meta)
        path = meta.checkpoint_id
        if path is None:
            raise ValueError("the writer has no folder: give it a path, or give a checkpoint_id")
        if not kwargs.get("use_collectives", True):
            raise ValueError("the ranks publish one folder together, so they need use_collectives")
        # PyTorch tells a writer nothing of a failed save, which keeps its files until it is dropped.
        others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
        for ident in [ident for ident in list(self._saves) if ident not in others]:
            self._saves.pop(ident, None)
        overwrite = self._overwrite
        native = _native.DistributedSave(path, is_coordinator=is_coordinator, overwrite=overwrite)
        rank = kwargs.get("rank", 0)
        self._saves[threading.get_ident()] = _Save(native, meta, rank, is_coordinator)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    @_reported
    def write_data(
        self, plan: SavePlan, planner: SavePlanner
    ) -> torch.futures.Future[list[WriteResult]]:
        save = self._saves[threading.get_ident()]
        summary = Summary(save_id=save.storage_meta.save_id) if save.is_coordinator else Summary()
        groups = _group_in_files([_resolve(item, plan, planner) for item in plan.items])
        results = []
        files = save.native.new_files(save.rank, len(groups))
        for entries, (name, location) in zip(groups, files, strict=True):
            self._write_file(location, entries, summary)
            for item, tensor, place in entries:
                chunk = Chunk(name, tensor.dtype, tuple(tensor.shape), place)
                results.append(WriteResult(item.index, tensor.nbytes, chunk))
        written: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        written.set_result(results)
        return written

    @_reported
    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        save = self._saves.pop(threading.get_ident())
        metadata.storage_meta = save.storage_meta
        by_rank = [list(dict.fromkeys(it.storage_data.file for it in rank)) for rank in results]
        summary = _check_and_summarize(metadata, results)
        # A file with no tensors holds what no other does. So even an empty state has a file.
        if summary or not by_rank[0]:
            summary["save_id"] = save.storage_meta.save_id
            ((name, location),) = save.native.new_files(save.rank, 1)
            self._write_file(location, [], summary)
            by_rank[0].append(name)
        save.native.commit(by_rank)

    def _write_file(self, location: str, entries: list[_Entry], summary: Summary) -> None:
        tensors = {entry.item.index.fqn: entry.tensor for entry in entries}
        places = {entry.item.index.fqn: entry.place for entry in entries}
        metadata = _layout.to_metadata(places, summary)
        # Nothing changes the tensors meanwhile, so the pool is empty and no copy is made.
        pool = SnapshotPool()
        save_async(
            tensors,
            location,
            metadata=metadata,
            pool=pool,
            checksums=self._checksums,
            packed=self._packed,
            **self._options,
        ).result()


def _new_meta(path: str | os.PathLike[str] | None) -> StorageMeta:
    location = None if path is None else as_url(path) or Path(path).resolve()
    return StorageMeta(checkpoint_id=location, save_id=str(uuid4()))


def _resolve(item: WriteItem, plan: SavePlan, planner: SavePlanner) -> _Entry:
    name = item.index.fqn
    nesting = _nesting(name, plan.planner_data)
    data = planner.resolve_data(item)
    if isinstance(data, io.BytesIO):
        raw = bytearray(data.getbuffer())
        # PyTorch refuses to wrap an empty buffer.
        tensor = torch.frombuffer(raw or bytearray(1), dtype=torch.uint8)[: len(raw)]
        return _Entry(item, tensor, Place((0,), nesting, is_object=True))
    if item.tensor_data is None:
        raise ValueError(f"the plan does not say where the tensor {name!r} lies")
    tensor = unwrap(data)
    if not is_plain(tensor):
        raise TypeError(
            f"{name!r} is a {type(tensor).__name__}; a tensor subclass can be saved only if its "
            "__tensor_flatten__ names one tensor, of its own shape and type"
        )
    is_paired = str(tensor.dtype) == f"torch.{DTYPE_NAMES[PAIRED]}"
    if is_paired and tensor.shape != item.tensor_data.size:
        raise ValueError(f"{name!r} is F4 and sharded, which the layout cannot hold")
    offsets = tuple(item.tensor_data.chunk.offsets)
    return _Entry(item, tensor, Place(offsets, nesting, tuple(item.tensor_data.size)))


def _nesting(name: str, planner_data: Any) -> tuple[str | int, ...]:
    """The default planner's data has it. Another planner's may be anything."""
    keys = planner_data.get(name) if isinstance(planner_data, dict) else None
    is_nesting = isinstance(keys, tuple) and all(isinstance(key, str | int) for key in keys)
    return keys if keys and is_nesting else (name,)


def _group_in_files(entries: list[_Entry]) -> list[list[_Entry]]:
    """Usually one group. A file has at most one chunk of a tensor, and tensors of one GPU."""
    gpus = (entry.tensor.device for entry in entries if entry.tensor.is_cuda)
    first_gpu = next(gpus, None)
    seen: Counter[str] = Counter()
    files = defaultdict(list)
    for entry in entries:
        gpu = entry.tensor.device if entry.tensor.is_cuda else first_gpu
        files[gpu, seen[entry.item.index.fqn]].append(entry)
        seen[entry.item.index.fqn] += 1
    return list(files.values())


def _check_and_summarize(metadata: Metadata, results: list[list[WriteResult]]) -> Summary:
    """Refuses what the reader would, and gives what the ranks' files do not say."""
    chunks = defaultdict(list)
    for result in itertools.chain(*results):
        chunks[result.index.fqn].append(result.storage_data)
    summary = Summary()
    for name, its_chunks in chunks.items():
        gap = 0
        if isinstance(planned := metadata.state_dict_metadata.get(name), TensorStorageMetadata):
            gap = math.prod(planned.size) - sum(math.prod(it.sizes) for it in planned.chunks)
        if gap > 0:
            summary.setdefault("gaps", {})[name] = gap
        try:
            assemble(its_chunks, max(gap, 0))
        except ValueError as cause:
            raise ValueError(f"{name!r} could not be loaded again: {cause}") from None
    nesting = {name: its_chunks[0].place.nesting for name, its_chunks in chunks.items()}
    if metadata.planner_data not in (None, nesting):
        summary["planner_data"] = metadata.planner_data
    return summary
