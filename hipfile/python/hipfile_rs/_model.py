"""A safetensors model on disk or at a URL, and requests for its tensors."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Unpack

from . import _native
from ._frameworks import Torch
from ._memory import locate
from ._options import Explanation, LoadOptions, for_transfer, parse_load
from ._table import Table
from ._url import absolute, as_location, as_url

# A read of this size is carried out as a whole load's would be.
_EXPLAINED_BYTES = 64 << 20

# The start and the end on each of a tensor's first axes. The other axes are whole.
Bounds = Sequence[tuple[int, int]]


class TensorInfo(NamedTuple):
    """A tensor on disk. Its bytes lie at `offset` of `path`, in row-major order.

    A packed one has no such place, and its offset is past the end of any file.
    """

    name: str
    dtype: str
    """The format's own name for it, such as "BF16"."""
    shape: tuple[int, ...]
    path: Path | str
    """A local file is a `Path`. An object is its URL, without any key or signature."""
    offset: int
    nbytes: int


class Read(NamedTuple):
    """One slice of a tensor, and the memory that it fills."""

    name: str
    bounds: Bounds
    memory: _native.Memory
    # The bytes from one row along the last axis to the next, unless they are packed.
    pitch: int | None = None
    # Whether it is one of several reads of a range of rows, whose cuts must not go unchecked.
    is_cut: bool = False
    # The format's name of the type to convert it to, if any.
    dtype: str | None = None


class Model:
    """A model whose headers have been read and checked. It keeps its files open.

    `path` is a `.safetensors` file, a sharded model's `.index.json`, or a folder with either.
    It may be the URL of one, and a load then fails if an object has been replaced since.
    With `skip_missing_shards`, the tensors of shards that are not there are left out. Its files
    may be packed. With `deltas`, it is what those files make of it, in their order. The keywords
    `cache`, `priority` and `check` are those of `LoadOptions`, for every read of it.

    Unpickling opens the same path again, and finds what is there by then.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        skip_missing_shards: bool = False,
        deltas: Sequence[str | os.PathLike[str]] = (),
        **options: Unpack[LoadOptions],
    ) -> None:
        parse_load(options)
        self._options = options
        if isinstance(deltas, str | os.PathLike):
            deltas = [deltas]
        deltas = [absolute(delta) for delta in deltas]
        self._native = _native.Model(as_url(path) or path, skip_missing_shards, deltas)
        self._reopen = partial(
            type(self), absolute(path), skip_missing_shards=skip_missing_shards, deltas=deltas
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(self._reopen, **self._options), ()

    def __copy__(self) -> "Model":
        model = object.__new__(type(self))
        vars(model).update(vars(self))
        return model

    @cached_property
    def _tensors(self) -> dict[str, TensorInfo]:
        return {
            name: TensorInfo(name, dtype, tuple(shape), file, offset, nbytes)
            for name, dtype, shape, file, offset, nbytes in self._native.tensors()
        }

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """Its tensors by name, in the order in which they lie on disk."""
        return MappingProxyType(self._tensors)

    @property
    def metadata(self) -> dict[str, str]:
        """The `__metadata__` of its files."""
        return self._native.metadata() or {}

    @property
    def version(self) -> str | None:
        """The name of its weights, as `version_of` gives it, if all of them have checksums."""
        return self._native.version()

    @property
    def checked_bytes(self) -> int:
        """How many bytes its loads have compared with their checksums so far."""
        return self._native.checked_bytes()

    def table(self, name: str) -> Table:
        """A tensor whose rows, its entries along the first axis, are read by index and unchecked."""
        return Table(*self._native.table(self._info(name).name), for_transfer(self._options))

    def explain(self, device: Any = "cpu", **options: Unpack[LoadOptions]) -> Explanation:
        """Says how a load to a PyTorch device would be carried out now. Nothing is moved."""
        size = min(_EXPLAINED_BYTES, sum(info.nbytes for info in self._tensors.values()))
        # The CPU needs no framework.
        on_cpu = device == "cpu"
        memory = locate(bytearray(size)).memory if on_cpu else Torch(device).empty("U8", (size,))[1]
        hints, _ = parse_load(self._options | options)
        return Explanation(**self._native.explain(memory, hints))

    def _with(self, options: LoadOptions) -> "Model":
        """The same open model, with `options` in place of its own."""
        if not options:
            return self
        parse_load(options)
        model = self.__copy__()
        model._options = self._options | options
        return model

    def _info(self, name: str) -> TensorInfo:
        if name not in self._tensors:
            raise KeyError(f"the model has no tensor {name!r}")
        return self._tensors[name]

    def _start(self, reads: Sequence[Read], stream: int) -> _native.Request:
        """Starts filling memory of the host and of one GPU, after the work on `stream`."""
        return self._native.load(reads, stream, *parse_load(self._options))


def open_models(paths: Sequence[str | os.PathLike[str]]) -> list[Model]:
    """Opens each path. If one is a URL, they are all opened at once."""
    if not any(map(as_url, paths)):
        return [Model(path) for path in paths]
    natives = _native.Model.open_each([as_location(path) for path in paths])
    return [wrap_model(native, {}) for native in natives]


def wrap_model(native: _native.Model, options: LoadOptions) -> Model:
    model = Model.__new__(Model)
    model._native = native
    model._options = options
    return model


def as_model(model_or_path: Model | str | os.PathLike[str]) -> Model:
    return model_or_path if isinstance(model_or_path, Model) else Model(model_or_path)
