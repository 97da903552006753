"""GPU-direct storage I/O: move bytes between files and tensors, at the hardware's speed.

A tensor is any contiguous DLPack or buffer object: PyTorch on ROCm or CUDA, CuPy, NumPy or
`bytearray`. Each transfer starts after the work on its framework's current stream.

Where a call takes a URL in place of a path, such as "s3://bucket/key", give it as a `str`.
"""

from importlib import import_module
from typing import Any

from . import remote, transformers
from ._delta import Delta, Tracker, version_of
from ._feed import Follower, Publisher, Update
from ._file import File
from ._future import Future
from ._load import load_into
from ._model import Model, TensorInfo
from ._module import IncompatibleKeys, load_model
from ._native import ChecksumError, __version__, bytes_moved, stats
from ._options import Explanation, LoadOptions, Options
from ._raw import transfer_raw
from ._run import Run
from ._save import SnapshotPool, save_async
from ._table import Table
from ._weights import iter_weights

__all__ = [
    "ChecksumError",
    "Delta",
    "Explanation",
    "File",
    "Follower",
    "Future",
    "IncompatibleKeys",
    "LoadOptions",
    "Model",
    "Options",
    "Publisher",
    "Run",
    "SnapshotPool",
    "Table",
    "TensorInfo",
    "Tracker",
    "Update",
    "__version__",
    "bytes_moved",
    "iter_weights",
    "load_into",
    "load_model",
    "remote",
    "save_async",
    "stats",
    "transfer_raw",
    "transformers",
    "version_of",
]


def __getattr__(name: str) -> Any:
    """These import other packages, so each is imported only once it is used."""
    if name in ("dcp", "safetensors", "vllm"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
