"""The difference between two versions of some PyTorch tensors."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from . import _native
from ._frameworks import SavedTensor, Torch, saved_tensor
from ._memory import current_stream, gpu_of_torch, locate_torch, tell_autograd
from ._pack import pack
from ._save import check_state, dtype_name
from ._targets import NamedSlice, bounds_of
from ._url import as_location

Targets = Mapping[str, Any] | Iterable[NamedSlice]


class State(NamedTuple):
    """Tensors that are to be read, after the work on `stream`."""

    tensors: list[SavedTensor]
    metadata: dict[str, str]
    gpu: _native.Gpu | None
    stream: int


class Target(NamedTuple):
    """A tensor that is to be changed in place."""

    name: str
    dtype: str
    shape: Sequence[int]
    memory: _native.Memory
    # Its first index on each axis, if it is a slice.
    starts: list[int] | None


def state_of(state_dict: Mapping[str, Any], metadata: Mapping[str, str] | None = None) -> State:
    device = check_state(state_dict)
    gpu = None if device is None else gpu_of_torch(device)
    tensors = [_describe(name, tensor) for name, tensor in pack(state_dict, None).items()]
    return State(tensors, dict(metadata or {}), gpu, current_stream(gpu))


def _describe(name: str, tensor: Any) -> SavedTensor:
    try:
        return saved_tensor(name, dtype_name(tensor), tensor.shape, locate_torch(tensor).memory)
    except ValueError as cause:
        raise ValueError(f"cannot use {name!r}: {cause}") from None


def targets_of(
    targets: Targets, shape_of: Callable[[str], list[int] | None]
) -> tuple[list[Target], int]:
    """The targets, and the stream whose work comes first. `shape_of` knows the whole tensors."""
    if isinstance(targets, Mapping):
        targets = [(name, (), tensor) for name, tensor in targets.items()]
    found, tensors, gpu = [], [], None
    for name, index, tensor in targets:
        check_state({name: tensor})
        described, starts = _describe(name, tensor), None
        if index and (whole := shape_of(name)) is not None:
            bounds = bounds_of(whole, index)
            if (shape := [end - start for start, end in bounds]) != list(described.shape):
                reason = f"has the shape {shape}, and its target {list(described.shape)}"
                raise ValueError(f"the slice of {name!r} {reason}")
            starts = [start for start, _ in bounds]
        found.append(Target(*described, starts))
        tensors.append(tensor)
        gpu = gpu or described.memory.gpu
    if tensors:
        tell_autograd(tensors)
    return found, current_stream(gpu)


def gpu_of(device: Any) -> _native.Gpu | None:
    return None if device == "cpu" else Torch(device).gpu


def version_of(state_dict: Mapping[str, Any]) -> str:
    """The name of these weights: a hash of their names, types, shapes and checksums."""
    return _native.version_of(state_of(state_dict))


class Delta:
    """What turns one version of some PyTorch tensors into another, bit for bit.

    After a step of training it is a hundredth of their size, or less. Whatever has changed too much
    is in it whole. Each call blocks, and starts after the work on the current stream. The tensors
    may be on the CPU and on one GPU, and must not change during a call.
    """

    base: str
    """The version that it changes."""
    result: str
    """The version that it makes."""
    nbytes: int
    """Its size, in memory and as a file."""

    def __init__(self, path: str | os.PathLike[str], device: Any) -> None:
        """Reads a delta's file or URL into the memory of its tensors' device, and checks it."""
        self._take(_native.Delta.open(as_location(path), gpu_of(device)))

    def _take(self, native: _native.Delta) -> "Delta":
        self._native = native
        self.base, self.result, self.nbytes = native.describe()
        return self

    @classmethod
    def between(
        cls,
        old: Mapping[str, Any],
        new: Mapping[str, Any],
        *,
        metadata: Mapping[str, str] | None = None,
    ) -> "Delta":
        """The delta from one state dict to another."""
        return cls.__new__(cls)._take(_native.Delta.between(state_of(old), state_of(new, metadata)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it to a file or a URL: durably, and whole or not at all."""
        self._native.save(as_location(path))

    def apply(self, targets: Targets, *, version: str | None = None) -> None:
        """Changes contiguous tensors in place. `targets` is a state dict, or slices as for `load_into`.

        It checks that they are its base before it changes anything, or raises `ValueError`.
        Checksums cannot vouch for a slice or for a tensor that is left out, and then `version` must
        say which one they are.
        """
        self._native.apply(targets_of(targets, self._native.shape_of), _native.Held(version))

    def __repr__(self) -> str:
        return f"<Delta from {self.base} to {self.result}, of {self.nbytes} bytes>"


class Tracker:
    """Keeps a copy of a state dict, so as to make the `Delta` from each of its versions to the next.

    The copy is on the tensors' GPU, outside PyTorch's allocator, or with `pinned` in host memory.
    """

    def __init__(self, *, pinned: bool = False) -> None:
        self._pinned = pinned
        self._allocated: dict[_native.Gpu | None, _native.Tracker] = {}

    def _on(self, gpu: _native.Gpu | None) -> _native.Tracker:
        if gpu not in self._allocated:
            self._allocated = {gpu: _native.Tracker(gpu, self._pinned)}
        return self._allocated[gpu]

    def update(
        self, state_dict: Mapping[str, Any], *, metadata: Mapping[str, str] | None = None
    ) -> Delta | None:
        """The delta from the last update's tensors to these. The first gives `None`."""
        state = state_of(state_dict, metadata)
        native = self._on(state.gpu).update(state)
        return None if native is None else Delta.__new__(Delta)._take(native)
