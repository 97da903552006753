"""Reading tensors into new memory, ahead of their use."""

import os
import sys
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from . import _native
from ._frameworks import Framework, Torch
from ._model import Model, Read, TensorInfo, open_models
from ._options import LoadOptions
from ._progress import Requests

Source = Model | str | os.PathLike[str]


def iter_weights(
    paths_or_model: Source | Iterable[Source],
    device: Any = "cpu",
    *,
    budget: int = 1 << 30,
    names: Iterable[str] | None = None,
    progress: bool = False,
    **options: Unpack[LoadOptions],
) -> Generator[tuple[str, Any], None, None]:
    """Yields each name with a new PyTorch tensor on `device`, in the order on disk.

    Each tensor owns its memory. Those that are being read or wait to be yielded take at most
    `budget` bytes, except that a larger tensor is read alone. `names` picks some of the tensors,
    and one that no file has is a `KeyError`. Closing the iterator cancels the rest. The other
    keywords are those of `LoadOptions`.
    """
    if budget <= 0:
        raise ValueError(f"the budget must be positive, and is {budget}")
    if isinstance(names, str):
        raise TypeError("names must be a collection of names, and not one name")
    if isinstance(paths_or_model, Model | str | os.PathLike):
        paths_or_model = [paths_or_model]
    sources = list(paths_or_model)
    opened = iter(open_models([source for source in sources if not isinstance(source, Model)]))
    models = [source if isinstance(source, Model) else next(opened) for source in sources]
    known = {name for model in models for name in model.tensors}
    wanted = known if names is None else set(names)
    if unknown := wanted - known:
        raise KeyError(f"the model has no tensor {min(unknown)!r}")
    chosen = [
        (model._with(options), [info for info in model.tensors.values() if info.name in wanted])
        for model in models
    ]
    return read_in_order(chosen, Torch(device), int(min(budget, sys.maxsize)), progress=progress)


def read_in_order(
    chosen: Sequence[tuple[Model, Sequence[TensorInfo]]],
    framework: Framework,
    budget: int = sys.maxsize,
    *,
    progress: bool = False,
) -> Generator[tuple[str, Any], None, None]:
    """Yields the tensors chosen of each model, and keeps no reference to one that it has yielded."""
    total_bytes = sum(info.nbytes for _, infos in chosen for info in infos)
    with Requests(total_bytes, progress=progress) as requests:
        loader = Loader(framework, requests, budget)
        waiting: deque[Pending] = deque()
        for model, infos in chosen:
            waiting += (loader.add(model, info) for info in infos)
            loader.schedule.flush()
        while waiting:
            yield waiting[0].info.name, loader.wait(waiting.popleft())


@dataclass(slots=True)
class Pending:
    """A tensor to load. It has a group and memory once its read has started."""

    model: Model
    info: TensorInfo
    # The format's name of the type to convert it to, if any.
    cast: str | None
    group: _native.Group | None = None
    tensor: Any = None


class Loader:
    """Allocates tensors and starts their reads, when and in the groups that its schedule says."""

    def __init__(self, framework: Framework, requests: Requests, budget: int = sys.maxsize) -> None:
        self.schedule = _native.Schedule(budget)
        self._framework = framework
        self._requests = requests
        self._started: dict[_native.Group, _native.Request] = {}

    def add(self, model: Model, info: TensorInfo, cast: str | None = None) -> Pending:
        pending = Pending(model, info, cast)
        self.schedule.push(model._native, info.name, pending)
        return pending

    def start(self) -> None:
        """Starts every group that may start now."""
        for group, members in iter(self.schedule.start_next, None):
            reads = []
            for pending in members:
                info = pending.info
                dtype = pending.cast or info.dtype
                pending.tensor, memory = self._framework.empty(dtype, info.shape)
                reads.append(Read(info.name, (), memory, dtype=pending.cast))
            request = members[0].model._start(reads, self._framework.stream())
            self._started[group] = self._requests.add(request)
            for pending in members:
                pending.group = group

    def wait(self, pending: Pending) -> Any:
        """The tensor, once it has arrived. The schedule must have been flushed."""
        while pending.group is None or pending.group in self._started:
            self.start()
            group = pending.group or next(iter(self._started), None)
            if group is None:
                raise RuntimeError(f"the load failed before {pending.info.name!r}")
            self._requests.wait(self._started[group])
            # A request keeps all of its tensors alive.
            del self._started[group]
            self.schedule.finish(group)
        return pending.tensor
