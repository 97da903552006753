"""`safe_open`."""

import os
import re
from importlib import import_module
from types import TracebackType
from typing import Any, Self, Unpack, cast

from .._frameworks import Framework, NumPy, Torch
from .._options import LoadOptions
from . import _stock
from ._errors import SafetensorError
from ._reader import Reader
from ._slice import Slice

_TORCH = ("pt", "torch", "pytorch")
_NUMPY = ("np", "numpy")
_JAX = ("flax", "jax")


class safe_open:
    """Opens a file, to read its tensors one by one, in part, or all at once.

    `framework` is "pt", "np" or "flax". `device` is "cpu", "cuda:N" or a GPU's number, and "cuda" is
    the first GPU. For any other framework or device, the result is that of `safetensors` itself.

    `backend` only chooses the rules for an index, as it does in `safetensors`: "pt" with "mmap" has
    PyTorch's, and the rest have stricter ones. The other keywords are those of
    `hipfile_rs.LoadOptions`.

    In a forked process, such as a `DataLoader`'s worker, it reads CPU tensors by plain `pread`,
    whether it was opened before the fork or after.

    All open files share at most 64 descriptors, which those that were used last have. Any other is
    opened again for a read, which fails if the file has been changed, replaced or removed.

    `filename` may be a URL, which a process that was forked after a transfer cannot read. Each
    read then costs a round trip, so prefer `get_tensors`.
    """

    def __new__(
        cls,
        filename: str | os.PathLike[str],
        framework: str,
        device: str | int | None = "cpu",
        *,
        backend: str = "mmap",
        **options: Unpack[LoadOptions],
    ) -> Self:
        if _stock.IS_INSTALLED and not _is_served(framework, device):
            # Releases before 0.8 take no backend.
            chosen = {} if backend == "mmap" else {"backend": backend}
            return cast(Self, _stock.safe_open(filename, framework, device, **chosen))
        return super().__new__(cls)

    def __init__(
        self,
        filename: str | os.PathLike[str],
        framework: str,
        device: str | int | None = "cpu",
        *,
        backend: str = "mmap",
        **options: Unpack[LoadOptions],
    ) -> None:
        if backend not in ("mmap", "pread"):
            raise SafetensorError(f"the backend {backend!r} is not 'mmap' or 'pread'")
        self._framework = _framework(framework, device)
        self._has_torch_rules = isinstance(self._framework, Torch) and backend == "mmap"
        self._reader: Reader | None = Reader(filename, options)
        self._arguments = (filename, framework, device)

    def __getattr__(self, name: str) -> Any:
        """What only the installed `safetensors` has, such as a later release's `prefetch`."""
        if name.startswith("_") or not hasattr(_stock.safe_open, name):
            raise AttributeError(f"safe_open has no attribute {name!r}")
        self._open()
        return getattr(_stock.safe_open(*self._arguments), name)

    def keys(self) -> list[str]:
        """The tensors' names, sorted."""
        return sorted(self._open().model.tensors)

    def offset_keys(self) -> list[str]:
        """The tensors' names, in the order in which they lie."""
        return list(self._open().model.tensors)

    def metadata(self) -> dict[str, str] | None:
        """The file's `__metadata__`, if it has any."""
        return self._open().model._native.metadata()

    def get_tensor(self, name: str) -> Any:
        """Reads one tensor."""
        reader = self._open()
        return self._framework.finish(reader.read(reader.info(name), (), self._framework))

    def get_tensors(self) -> dict[str, Any]:
        """Reads every tensor, which is faster than one by one."""
        tensors = self._open().read_all(self._framework)
        return {name: self._framework.finish(tensors.pop(name)) for name in list(tensors)}

    def get_slice(self, name: str) -> Slice:
        """A tensor that is read only when it is indexed, and then only in that part."""
        reader = self._open()
        return Slice(reader, reader.info(name), self._framework, self._has_torch_rules)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._reader = None

    def _open(self) -> Reader:
        if self._reader is None:
            raise SafetensorError("the file is closed")
        return self._reader


def _is_served(framework: str, device: str | int | None) -> bool:
    if device is None or device == "cpu":
        return framework in (*_TORCH, *_NUMPY, *_JAX)
    return framework in _TORCH and _gpu_number(device) is not None


def _gpu_number(device: str | int | None) -> int | None:
    if isinstance(device, str) and (match := re.fullmatch(r"cuda(?::(\d+))?", device)):
        return int(match[1] or 0)
    # To PyTorch, a number means whichever accelerator it has.
    is_gpu = isinstance(device, int) and device >= 0 and import_module("torch").cuda.is_available()
    return cast(int, device) if is_gpu else None


def _framework(name: str, device: str | int | None) -> Framework:
    if not _is_served(name, device):
        raise SafetensorError(
            f"the framework {name!r} on the device {device!r} needs the package safetensors"
        )
    if name in _TORCH:
        number = _gpu_number(device)
        return Torch("cpu" if number is None else number)
    if name in _NUMPY:
        return NumPy()
    from ._jax import Jax

    return Jax()
