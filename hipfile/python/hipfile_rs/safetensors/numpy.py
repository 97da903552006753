"""A stand-in for `safetensors.numpy`."""

import os
from typing import Any, Unpack

import numpy

from .._frameworks import SavedTensor
from .._native import Memory
from .._options import LoadOptions, Options
from . import _save, _stock
from ._open import safe_open

__all__ = ["load", "load_file", "save", "save_file"]


def load_file(
    filename: str | os.PathLike[str], *, backend: str = "mmap", **options: Unpack[LoadOptions]
) -> dict[str, numpy.ndarray[Any, Any]]:
    """Reads every tensor of a file into a new array."""
    with safe_open(filename, "np", backend=backend, **options) as file:
        return file.get_tensors()


def save_file(
    tensor_dict: dict[str, numpy.ndarray[Any, Any]],
    filename: str | os.PathLike[str],
    metadata: dict[str, str] | None = None,
    **options: Unpack[Options],
) -> None:
    """Saves arrays. One that is not contiguous and little-endian is copied first.

    The file appears whole and durable, or not at all. It is left in the page cache if it fits,
    unless `cache` says otherwise.
    """
    _save.save(_describe(tensor_dict), filename, metadata, options)


def load(data: bytes) -> Any:
    """That of `safetensors`, since no file is read."""
    return _stock.module(__name__).load(data)


def save(tensor_dict: dict[str, Any], metadata: dict[str, str] | None = None) -> Any:
    """That of `safetensors`, since no file is written."""
    return _stock.module(__name__).save(tensor_dict, metadata)


def _describe(arrays: dict[str, Any]) -> list[SavedTensor]:
    described = []
    for name, array in arrays.items():
        packed = numpy.asarray(array, array.dtype.newbyteorder("<"), order="C")
        memory = Memory(packed.ctypes.data, packed.nbytes, None, packed)
        described.append(_save.describe(name, packed.dtype.name, packed.shape, memory))
    return described


def __getattr__(name: str) -> Any:
    return _stock.attribute(__name__, name)
