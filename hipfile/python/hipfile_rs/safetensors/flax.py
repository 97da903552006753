"""A stand-in for `safetensors.flax`, whose tensors are JAX's arrays."""

import os
from typing import Any, Unpack

from .._frameworks import SavedTensor
from .._options import LoadOptions, Options
from . import _save, _stock
from . import numpy as _numpy
from ._jax import memory_of
from ._open import safe_open

__all__ = ["load", "load_file", "save", "save_file"]


def load_file(
    filename: str | os.PathLike[str], *, backend: str = "mmap", **options: Unpack[LoadOptions]
) -> dict[str, Any]:
    """Reads every tensor of a file into a new array on JAX's default device."""
    with safe_open(filename, "flax", backend=backend, **options) as file:
        return file.get_tensors()


def save_file(
    tensors: dict[str, Any],
    filename: str | os.PathLike[str],
    metadata: dict[str, str] | None = None,
    **options: Unpack[Options],
) -> None:
    """Saves arrays of any devices, as `hipfile_rs.safetensors.numpy.save_file` does."""
    _save.save(_describe(tensors), filename, metadata, options)


def load(data: bytes) -> Any:
    """That of `safetensors`, since no file is read."""
    return _stock.module(__name__).load(data)


def save(tensors: dict[str, Any], metadata: dict[str, str] | None = None) -> Any:
    """That of `safetensors`, since no file is written."""
    return _stock.module(__name__).save(tensors, metadata)


def _describe(tensors: dict[str, Any]) -> list[SavedTensor]:
    memories = {name: memory_of(array) for name, array in tensors.items()}
    gpu = next((it.gpu for it in memories.values() if it is not None and it.gpu is not None), None)
    described = []
    for name, array in tensors.items():
        # One save reads from one GPU.
        if (memory := memories[name]) is not None and memory.gpu in (None, gpu):
            described.append(_save.describe(name, array.dtype.name, array.shape, memory))
        else:
            described += _numpy._describe({name: array})
    return described


def __getattr__(name: str) -> Any:
    return _stock.attribute(__name__, name)
