"""One open file's tensors: by the engine, or in a forked process by plain `pread`."""

import errno
import math
import os
from pathlib import Path
from typing import Any

from .. import _native
from .._file import File
from .._frameworks import DTYPE_NAMES, Framework, Torch
from .._model import Bounds, Model, Read, TensorInfo
from .._options import Options
from .._url import as_location, shown
from .._weights import group, read_ahead
from ._errors import SafetensorError
from ._header import Header, read_header

MOST_ATTEMPTS = 100

_IMPORTING_PROCESS = os.getpid()


def _is_in_fork() -> bool:
    """It holds also where the parent made no transfer, so that no worker starts an engine."""
    return os.getpid() != _IMPORTING_PROCESS or _native.is_forked()


class Reader:
    """It keeps the file open, so a file that replaces it changes nothing."""

    def __init__(self, filename: str | os.PathLike[str], options: Options) -> None:
        # A bad option is the caller's mistake, and not the file's.
        _native.Hints(**options)
        self.path = as_location(filename)
        # An object has no descriptor, so only the engine can read it.
        self._file: File | None = None
        self._model: Model | None
        if isinstance(self.path, Path) and self.path.is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(self.path))
        try:
            if isinstance(self.path, Path):
                self._file, self._model = _open(self.path, options)
                self.header = read_header(self._file.fileno(), self.path)
            else:
                self._model = Model(self.path, **options)
                self.header = Header(dict(self._model.tensors), self._model.metadata or None)
        except ValueError as cause:
            raise SafetensorError(str(cause)) from None

    def info(self, name: str) -> TensorInfo:
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a str, and is a {type(name).__name__}")
        if name not in self.header.tensors:
            raise SafetensorError(f"{shown(self.path)} does not contain tensor {name}")
        return self.header.tensors[name]

    def engine(self, framework: Framework) -> Model | None:
        """The model to read from, or `None` where reads must be plain."""
        if self._file is None:
            return self._model
        if isinstance(framework, Torch) and framework.gpu is not None:
            if self._model is None or _native.is_forked():
                raise RuntimeError(
                    "this process was forked after a transfer, so it can only read into CPU memory"
                )
            return self._model
        return None if _is_in_fork() else self._model

    def read_all(self, framework: Framework) -> dict[str, Any]:
        infos = self.header.tensors.values()
        model = self.engine(framework)
        if model is None:
            return {info.name: self.read(info, (), framework) for info in infos}
        for info in infos:
            _check_dtype(info)
        return dict(read_ahead(list(group(model, infos, math.inf)), framework, math.inf))

    def read(self, info: TensorInfo, bounds: Bounds, framework: Framework) -> Any:
        """A new tensor with the elements in `bounds`."""
        _check_dtype(info)
        model = self.engine(framework)
        if model is None:
            return self._pread(info, bounds, framework)
        tensor, memory = framework.empty(info.dtype, _shape(info, bounds))
        model._start([Read(info.name, bounds, memory)], framework.stream()).result()
        return tensor

    def read_rows(self, info: TensorInfo, indices: Any, framework: Framework) -> Any:
        """A new tensor with these entries of the first axis, which are in one dimension."""
        _check_dtype(info)
        model = self.engine(framework)
        tensor, memory = framework.empty(info.dtype, (len(indices), *info.shape[1:]))
        if model is not None:
            model.table(info.name).read_rows(tensor, indices)
            return tensor
        assert self._file is not None
        row_bytes = info.nbytes // info.shape[0]
        offsets = range(info.offset, info.offset + info.nbytes, row_bytes)
        self._file._pread_rows(offsets, memory, indices.tolist())
        return tensor

    def _pread(self, info: TensorInfo, bounds: Bounds, framework: Framework) -> Any:
        """Reads whole rows of the first long axis with one call, and copies out what is wanted."""
        assert self._file is not None
        long_axes = (axis for axis, (start, end) in enumerate(bounds) if end - start != 1)
        cut = next(long_axes, len(bounds)) + 1
        outer, inner = bounds[:cut], bounds[cut:]
        rows, memory = framework.empty(info.dtype, _shape(info, outer))
        first = sum(
            start * math.prod(info.shape[axis + 1 :]) for axis, (start, _) in enumerate(outer)
        )
        offset = info.offset + first * rows.itemsize
        if self._file._pread(memory, 0, offset, None) < memory.nbytes:
            raise EOFError(f"{shown(self.path)} has shrunk, and ends before {info.name!r} does")
        if _shape(info, bounds) == _shape(info, outer):
            return rows
        tensor, _ = framework.empty(info.dtype, _shape(info, bounds))
        framework.copy(tensor, rows[(slice(None),) * cut + tuple(slice(*ends) for ends in inner)])
        return tensor


def _open(path: Path, options: Options) -> tuple[File, Model | None]:
    """Opens one file twice. It tries again if a save has replaced the file between the two."""
    for _ in range(MOST_ATTEMPTS):
        file = File(path)
        if _native.is_forked():
            return file, None
        model = Model(path, **options)
        if os.path.samestat(os.fstat(file.fileno()), path.stat()):
            return file, model
    raise ValueError(f"{str(path)!r} was replaced {MOST_ATTEMPTS} times while it was opened")


def _shape(info: TensorInfo, bounds: Bounds) -> tuple[int, ...]:
    return (*(end - start for start, end in bounds), *info.shape[len(bounds) :])


def _check_dtype(info: TensorInfo) -> None:
    if info.dtype not in DTYPE_NAMES:
        raise SafetensorError(f"{info.name!r} has the type {info.dtype}, which no framework has")
