"""Loading what PyTorch pickles, from a checkpoint that is not trusted to run code."""

import io
import pickle
import sys
import threading
from pathlib import Path, PosixPath
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem

# The classes that these define are the plain records of which a `.metadata` is made.
_RECORD_MODULES = (Metadata.__module__, "torch.distributed._shard.sharded_tensor.metadata")
_OTHER_GLOBALS = (torch.Size, torch.serialization._get_layout, filesystem._StorageInfo)

# The types that `torch.load` allows are one set for the whole process.
_SAFE_GLOBALS_LOCK = threading.Lock()


def checked(name: str, raw: io.BytesIO) -> io.BytesIO:
    """The value pickled anew, if `torch.load` finds it safe. It may also hold a `BytesIO`."""
    with _SAFE_GLOBALS_LOCK:
        allowed = torch.serialization.get_safe_globals()
        added: list[Any] = [kind for kind in (io.BytesIO, bytes) if kind not in allowed]
        try:
            with torch.serialization.safe_globals(added):
                value = torch.load(raw, weights_only=True)
        except pickle.UnpicklingError as cause:
            raise _refusal(repr(name)) from cause
    # The planner unpickles without care, so it gets only bytes that we have made.
    remade = io.BytesIO()
    torch.save(value, remade)
    remade.seek(0)
    return remade


def _refusal(subject: str) -> ValueError:
    return ValueError(
        f"{subject} is a pickle that could run code; if you trust the "
        "checkpoint, give the reader weights_only=False"
    )


def is_distcp(folder: Path) -> bool:
    return (folder / ".metadata").is_file() and not any(folder.glob("*.safetensors"))


class Distcp:
    """A folder in PyTorch's own format, which its reader loads while we guard the pickles."""

    def __init__(self, folder: Path, *, weights_only: bool) -> None:
        self._folder = folder
        self._weights_only = weights_only
        unpickler = _MetadataUnpickler if weights_only else pickle.Unpickler
        with (folder / ".metadata").open("rb") as file:
            self.metadata: Metadata = unpickler(file).load()
        self.save_id = getattr(self.metadata.storage_meta, "save_id", None)

    def read_data(self, plan: LoadPlan, planner: Any) -> torch.futures.Future[None]:
        """PyTorch's reader loads tensors safely, and leaves other values to the planner."""
        reader = filesystem.FileSystemReader(self._folder)
        reader.set_up_storage_reader(self.metadata, is_coordinator=False)
        if self._weights_only:
            planner = _CheckingPlanner(planner)
        return reader.read_data(plan, planner)


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # The module of a path differs among the releases of Python.
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":
            return PosixPath
        # An import could run code too, so only loaded modules are searched.
        found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        is_record = isinstance(found, type) and found.__module__ in _RECORD_MODULES
        if is_record or isinstance(found, torch.dtype) or any(found is it for it in _OTHER_GLOBALS):
            return found
        raise _refusal(f"the checkpoint's .metadata, which names {module}.{name},")


class _CheckingPlanner:
    def __init__(self, planner: LoadPlanner) -> None:
        self._planner = planner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._planner, name)

    def load_bytes(self, item: ReadItem, raw: io.BytesIO) -> None:
        self._planner.load_bytes(item, checked(item.storage_index.fqn, raw))
