"""`safe_open`."""

import os
import re
from types import TracebackType
from typing import Any, Self, Unpack

from .._frameworks import Framework, NumPy, Torch
from .._options import LoadOptions
from ._errors import SafetensorError
from ._reader import Reader
from ._slice import Slice


class safe_open:
    """Opens a file, to read its tensors one by one, in part, or all at once.

    `framework` is "pt" or "np". `device` is "cpu", "cuda:N" or a GPU's number, and "cuda" is the
    first GPU. `backend` only chooses the rules for an index, as it does in `safetensors`: "pt" with
    "mmap" has PyTorch's, and the rest have stricter ones. The other keywords are those of
    `hipfile_rs.LoadOptions`.

    In a forked process, such as a `DataLoader`'s worker, it reads CPU tensors by plain `pread`,
    whether it was opened before the fork or after.

    All open files share at most 64 descriptors, which those that were used last have. Any other is
    opened again for a read, which fails if the file has been changed, replaced or removed.

    `filename` may be a URL, which a process that was forked after a transfer cannot read. Each
    read then costs a round trip, so prefer `get_tensors`.
    """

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
        return reader.read(reader.info(name), (), self._framework)

    def get_tensors(self) -> dict[str, Any]:
        """Reads every tensor, which is faster than one by one."""
        return self._open().read_all(self._framework)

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


def _framework(name: str, device: str | int | None) -> Framework:
    is_cpu = device is None or device == "cpu"
    if name in ("np", "numpy"):
        if not is_cpu:
            raise SafetensorError(f"NumPy has no device {device!r}")
        return NumPy()
    if name not in ("pt", "torch", "pytorch"):
        raise SafetensorError(f"the framework {name!r} is not 'pt' or 'np'")
    if is_cpu:
        return Torch("cpu")
    if isinstance(device, int) and device >= 0:
        return Torch(device)
    if isinstance(device, str) and (match := re.fullmatch(r"cuda(?::(\d+))?", device)):
        return Torch(int(match[1] or 0))
    raise SafetensorError(f"the device {device!r} is not 'cpu', 'cuda', 'cuda:N' or a GPU's number")
