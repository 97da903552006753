"""Whole tensors, for a model's own `load_weights` to take its parts from."""

import weakref
from collections import deque
from collections.abc import Container, Iterable, Iterator
from contextlib import closing
from itertools import groupby
from typing import Any, NamedTuple

import safetensors
import torch

from .._frameworks import Torch
from .._model import Model, TensorInfo
from .._url import as_url
from .._weights import read_in_order
from . import logger

# The tensors that the model still holds may take this share of the GPU's free memory.
SHARE_OF_GPU = 0.25

READ_AHEAD_BYTES = 1 << 30

Weights = Iterator[tuple[str, torch.Tensor]]


class Shard(NamedTuple):
    """One file, and the tensors in it that this rank may need."""

    file: Model
    # The keys are the model's names for them, which may have a prefix.
    tensors: dict[str, TensorInfo]


class _Stored(NamedTuple):
    name: str
    file: Model
    info: TensorInfo


class _Holdings:
    """Counts the memory that somebody still has a tensor or a view of."""

    def __init__(self) -> None:
        self.nbytes = 0

    def add(self, tensor: torch.Tensor) -> None:
        self.nbytes += tensor.nbytes
        weakref.finalize(tensor.untyped_storage(), self._remove, tensor.nbytes)

    def _remove(self, nbytes: int) -> None:
        self.nbytes -= nbytes


def room_on(device: torch.device) -> float:
    if device.type == "cpu":
        return float("inf")
    return float(SHARE_OF_GPU * torch.cuda.mem_get_info(device)[0])


def read_whole(
    shards: Iterable[Shard], names: Container[str], device: torch.device, *, progress: bool = False
) -> Weights:
    """Yields tensors on `device` while it has room. Some models collect them all before they use any."""
    room = room_on(device)
    wanted = [
        _Stored(name, shard.file, info)
        for shard in shards
        for name, info in shard.tensors.items()
        if name in names
    ]
    waiting = deque(stored for stored in wanted if stored.info.nbytes <= room)
    holdings = _Holdings()
    with closing(_read(waiting, device, min(READ_AHEAD_BYTES, room), progress)) as tensors:
        for _, tensor in tensors:
            holdings.add(tensor)
            yield waiting.popleft().name, tensor
            if holdings.nbytes - tensor.nbytes > room:
                logger.info("hipfile leaves the other tensors on the host, as the model keeps them")
                break
    large = [stored for stored in wanted if stored.info.nbytes > room]
    for file, rest in groupby([*waiting, *large], lambda stored: stored.file):
        yield from _on_host(file, list(rest))


def _read(wanted: Iterable[_Stored], device: Any, budget: float, progress: bool) -> Any:
    by_file = groupby(wanted, lambda stored: stored.file)
    chosen = [(file, [stored.info for stored in its]) for file, its in by_file]
    return read_in_order(chosen, Torch(device), max(1, int(budget)), progress=progress)


def _on_host(file: Model, wanted: list[_Stored]) -> Weights:
    """A mapping takes no memory of the rank's own, but would leave checksums unchecked."""
    path = wanted[0].info.path
    if as_url(path) or file.version is not None or any(it.info.path != path for it in wanted):
        tensors = _read(wanted, "cpu", READ_AHEAD_BYTES, progress=False)
        yield from ((stored.name, it) for stored, (_, it) in zip(wanted, tensors, strict=True))
        return
    with safetensors.safe_open(path, "pt") as mapped:
        yield from ((stored.name, mapped.get_tensor(stored.info.name)) for stored in wanted)
