"""A folder in PyTorch's own format, which its reader loads while we guard the pickles."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem

from ._pickles import checked, refusal

# What PyTorch's writer puts in `.metadata`, by module, apart from dtypes. All of it is plain data.
_METADATA_GLOBALS = {
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed._shard.sharded_tensor.metadata": {"MEM_FORMAT_ENCODING", "TensorProperties"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "_MEM_FORMAT_ENCODING",
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
    },
}


def is_distcp(folder: Path) -> bool:
    return (folder / ".metadata").is_file() and not any(folder.glob("*.safetensors"))


class Distcp:
    def __init__(self, folder: Path, *, weights_only: bool) -> None:
        self._folder = folder
        self._weights_only = weights_only
        unpickler = _MetadataUnpickler if weights_only else pickle.Unpickler
        with (folder / ".metadata").open("rb") as file:
            self.metadata: Metadata = unpickler(file).load()
        self.save_id = getattr(self.metadata.storage_meta, "save_id", None)

    def read_data(self, plan: LoadPlan, planner: Any) -> torch.futures.Future[None]:
        """PyTorch's reader loads tensors safely, and leaves other values to the planner."""
        reader = FileSystemReader(self._folder)
        reader.set_up_storage_reader(self.metadata, is_coordinator=False)
        if self._weights_only:
            planner = _CheckingPlanner(planner)
        return reader.read_data(plan, planner)


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _METADATA_GLOBALS.get(module, ()):
            raise refusal(f"the checkpoint's .metadata, which names {module}.{name},")
        # Only one release of Python has the inner module of `pathlib`.
        return super().find_class(module.removesuffix("._local"), name)


class _CheckingPlanner:
    def __init__(self, planner: LoadPlanner) -> None:
        self._planner = planner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._planner, name)

    def load_bytes(self, item: ReadItem, raw: io.BytesIO) -> None:
        self._planner.load_bytes(item, checked(item.storage_index.fqn, raw))
