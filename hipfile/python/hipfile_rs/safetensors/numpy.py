"""A stand-in for `safetensors.numpy`."""

import os
from typing import Any, Unpack

import numpy

from .._native import Memory
from .._options import LoadOptions, Options
from ._open import safe_open
from ._save import describe, save

__all__ = ["load_file", "save_file"]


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
    tensors = []
    for name, array in tensor_dict.items():
        packed = numpy.asarray(array, array.dtype.newbyteorder("<"), order="C")
        memory = Memory(packed.ctypes.data, packed.nbytes, None, packed)
        tensors.append(describe(name, packed.dtype.name, packed.shape, memory))
    save(tensors, filename, metadata, options)
