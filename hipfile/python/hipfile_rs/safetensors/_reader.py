"""One open file's tensors: by the engine, or in a forked process by plain `pread`."""

import errno
import math
import os
from pathlib import Path
from typing import Any

from .. import _native
from .._frameworks import DTYPE_NAMES, Framework, Torch
from .._model import Bounds, Model, Read, TensorInfo, wrap_model
from .._options import LoadOptions, parse_load
from .._table import read_rows_plain
from .._url import as_location, shown
from .._waiting import finish
from .._weights import read_in_order
from ._errors import SafetensorError

_IMPORTING_PROCESS = os.getpid()


class Reader:
    """It never reads a file that has replaced the one that it opened."""

    def __init__(self, filename: str | os.PathLike[str], options: LoadOptions) -> None:
        # A bad option is the caller's mistake, and not the file's.
        _, self._checking = parse_load(options)
        self.path = as_location(filename)
        if isinstance(self.path, Path) and self.path.is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(self.path))
        try:
            if isinstance(self.path, Path):
                self.model = wrap_model(_native.Model.open_cached(self.path), options)
            else:
                self.model = Model(self.path, **options)
        except ValueError as cause:
            raise SafetensorError(str(cause)) from None

    def info(self, name: str) -> TensorInfo:
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a str, and is a {type(name).__name__}")
        if name not in self.model.tensors:
            raise SafetensorError(f"{shown(self.path)} does not contain tensor {name}")
        return self.model.tensors[name]

    def is_plain(self, framework: Framework) -> bool:
        """Whether to read without the engine. No worker starts one, even if its parent had none."""
        if isinstance(framework, Torch) and framework.gpu is not None:
            _native.check_process()
            return False
        is_in_fork = os.getpid() != _IMPORTING_PROCESS or _native.is_forked()
        return is_in_fork and isinstance(self.path, Path)

    def read_all(self, framework: Framework) -> dict[str, Any]:
        infos = list(self.model.tensors.values())
        if self.is_plain(framework):
            return {info.name: self.read(info, (), framework) for info in infos}
        for info in infos:
            _check_dtype(info)
        return dict(read_in_order([(self.model, infos)], framework))

    def read(self, info: TensorInfo, bounds: Bounds, framework: Framework) -> Any:
        """A new tensor with the elements in `bounds`."""
        _check_dtype(info)
        if self.is_plain(framework):
            return self._read_plain(info, bounds, framework)
        tensor, memory = framework.empty(info.dtype, _shape(info, bounds))
        finish(self.model._start([Read(info.name, bounds, memory)], framework.stream()))
        return tensor

    def read_rows(self, info: TensorInfo, indices: Any, framework: Framework) -> Any:
        """A new tensor with these entries of the first axis, which are in one dimension."""
        _check_dtype(info)
        is_plain = self.is_plain(framework)
        tensor, memory = framework.empty(info.dtype, (len(indices), *info.shape[1:]))
        if is_plain and self.model._native.is_packed(info.name):
            for position, index in enumerate(indices.tolist()):
                tensor[position] = self._read_plain(info, [(index, index + 1)], framework)[0]
        elif is_plain:
            offsets = range(info.offset, info.offset + info.nbytes, info.nbytes // info.shape[0])
            read_rows_plain(self.model._native.file_of(info.name), offsets, memory, indices)
        else:
            self.model.table(info.name).read_rows(tensor, indices)
        return tensor

    def _read_plain(self, info: TensorInfo, bounds: Bounds, framework: Framework) -> Any:
        """Reads whole rows of the first long axis with one call, and copies out what is wanted."""
        long_axes = (axis for axis, (start, end) in enumerate(bounds) if end - start != 1)
        cut = next(long_axes, len(bounds)) + 1
        outer, inner = bounds[:cut], bounds[cut:]
        rows, memory = framework.empty(info.dtype, _shape(info, outer))
        first = sum(
            start * math.prod(info.shape[axis + 1 :]) for axis, (start, _) in enumerate(outer)
        )
        self.model._native.read_plain(info.name, first * rows.itemsize, memory, self._checking)
        if _shape(info, bounds) == _shape(info, outer):
            return rows
        tensor, _ = framework.empty(info.dtype, _shape(info, bounds))
        framework.copy(tensor, rows[(slice(None),) * cut + tuple(slice(*ends) for ends in inner)])
        return tensor


def _shape(info: TensorInfo, bounds: Bounds) -> tuple[int, ...]:
    return (*(end - start for start, end in bounds), *info.shape[len(bounds) :])


def _check_dtype(info: TensorInfo) -> None:
    if info.dtype not in DTYPE_NAMES:
        raise SafetensorError(f"{info.name!r} has the type {info.dtype}, which no framework has")
