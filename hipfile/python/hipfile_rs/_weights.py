"""Reading tensors into new memory, ahead of their use."""

import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Unpack

from ._frameworks import Framework, Torch
from ._future import Future
from ._model import Model, Read, TensorInfo, open_models
from ._options import Options
from ._progress import Requests

# The engine lends the page cache only to a request of this size. Each later group is twice as
# large as the last, so that its tensors are allocated while the last one's bytes move.
FIRST_GROUP_BYTES = 64 << 20

Source = Model | str | os.PathLike[str]


class Group(NamedTuple):
    """Tensors that one request reads."""

    model: Model
    infos: list[TensorInfo]
    nbytes: int


class _Started(NamedTuple):
    future: Future[int]
    tensors: deque[tuple[str, Any]]
    nbytes: int


def iter_weights(
    paths_or_model: Source | Iterable[Source],
    device: Any = "cpu",
    *,
    budget: int = 1 << 30,
    names: Iterable[str] | None = None,
    progress: bool = False,
    **options: Unpack[Options],
) -> Generator[tuple[str, Any], None, None]:
    """Yields each name with a new PyTorch tensor on `device`, in the order on disk.

    Each tensor owns its memory. Those that are being read or wait to be yielded take at most
    `budget` bytes, except that a larger tensor is read alone. `names` picks some of the tensors,
    and one that no file has is a `KeyError`. Closing the iterator cancels the rest. The keywords
    `cache` and `priority` are those of `Options`.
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
    groups: list[Group] = []
    for model in models:
        infos = [info for info in model.tensors.values() if info.name in wanted]
        # With three groups in the budget, two are read while one is used.
        groups += group(model._with(options), infos, budget // 3)
    return read_ahead(groups, Torch(device), budget, progress=progress)


def group(model: Model, infos: Iterable[TensorInfo], most_bytes: float) -> Iterator[Group]:
    """Cuts tensors into groups. Only a group of one tensor is larger than `most_bytes`."""
    enough_bytes = FIRST_GROUP_BYTES
    members: list[TensorInfo] = []
    nbytes = 0
    for info in infos:
        if members and (nbytes >= enough_bytes or nbytes + info.nbytes > most_bytes):
            yield Group(model, members, nbytes)
            enough_bytes = max(enough_bytes, 2 * nbytes)
            members = []
            nbytes = 0
        members.append(info)
        nbytes += info.nbytes
    if members:
        yield Group(model, members, nbytes)


def read_ahead(
    groups: Sequence[Group], framework: Framework, budget: float, *, progress: bool = False
) -> Generator[tuple[str, Any], None, None]:
    """Yields the groups' tensors, and keeps no reference to one that it has yielded."""
    waiting = deque(groups)
    started: deque[_Started] = deque()
    held_bytes = 0
    with Requests(sum(group.nbytes for group in groups), progress=progress) as requests:
        while waiting or started:
            while waiting and (not started or held_bytes + waiting[0].nbytes <= budget):
                started.append(_start(waiting.popleft(), framework, requests))
                held_bytes += started[-1].nbytes
            requests.wait(started[0].future)
            # A request keeps all of its tensors alive, so the future is let go first.
            tensors = started[0].tensors
            held_bytes -= started.popleft().nbytes
            while tensors:
                yield tensors.popleft()


def _start(group: Group, framework: Framework, requests: Requests) -> _Started:
    tensors: deque[tuple[str, Any]] = deque()
    reads = []
    for info in group.infos:
        tensor, memory = framework.empty(info.dtype, info.shape)
        tensors.append((info.name, tensor))
        reads.append(Read(info.name, (), memory))
    future = requests.add(group.model._start(reads, framework.stream()))
    return _Started(future, tensors, group.nbytes)
