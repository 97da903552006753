"""A nested state with live objects in it, as the plain values that a checkpoint has."""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.stateful import Stateful

# The keys, as strings, and the list indices that lead to a value.
Nesting = tuple[str | int, ...]

# Gives the tensor into which one that was saved at a nesting is read.
Allocate = Callable[[Nesting, TensorStorageMetadata], torch.Tensor]


def plain_state(value: Any) -> Any:
    """`value`, with each object's `state_dict` in its place at any depth."""
    if isinstance(value, Stateful):
        return plain_state(value.state_dict())
    if isinstance(value, Mapping):
        return {key: plain_state(member) for key, member in value.items()}
    if type(value) is list:
        return [plain_state(member) for member in value]
    return value


def _name(nesting: Nesting) -> str:
    return ".".join(map(str, nesting))


def _on_cpu(_: Nesting, saved: TensorStorageMetadata) -> torch.Tensor:
    return torch.empty(saved.size, dtype=saved.properties.dtype, device="cpu")


class Filling:
    """One attempt to fill a state. Only its tensors change before `finish`."""

    def __init__(self, state: MutableMapping[str, Any], metadata: Metadata, step: int) -> None:
        # What the load is to fill, by name. It puts any other value in the place of a `None`.
        self.values: dict[str, Any] = {}
        self._step = step
        self._saved = metadata.state_dict_metadata
        # The nestings of the values that were saved inside each container.
        self._inside: defaultdict[Nesting, list[Nesting]] = defaultdict(list)
        for nesting in map(tuple, metadata.planner_data.values()):
            for depth in range(1, len(nesting)):
                self._inside[nesting[:depth]].append(nesting)
        self._updates: list[Callable[[], object]] = []
        self._add_members(state, ())

    def finish(self) -> None:
        """Gives the plain values their places, and each object its state."""
        for update in self._updates:
            update()

    def _add_members(self, container: Any, nesting: Nesting) -> None:
        if isinstance(container, Mapping):
            for key in container:
                self._add(container, key, (*nesting, str(key)))
        else:
            for index in range(len(container)):
                self._add(container, index, (*nesting, index))

    def _add(self, container: Any, key: Any, nesting: Nesting) -> None:
        value, name = container[key], _name(nesting)
        replace = partial(operator.setitem, container, key)
        if isinstance(value, torch.optim.Optimizer):
            self._add_optimizer(value, nesting)
        elif isinstance(value, Stateful):
            holder = [value.state_dict()]
            self._add(holder, 0, nesting)
            self._updates.append(lambda: value.load_state_dict(holder[0]))
        elif isinstance(value, torch.Tensor):
            if not isinstance(self._saved.get(name), TensorStorageMetadata):
                raise KeyError(f"step {self._step} has no tensor {name!r}")
            self.values[name] = value
        elif name in self._saved:
            self._add_saved(nesting, _on_cpu)
            self._updates.append(lambda: replace(self.values[name]))
        elif isinstance(value, Mapping | list) and value:
            self._add_members(value, nesting)
        elif nesting in self._inside:
            rebuild = self._add_all_inside(nesting, _on_cpu)
            self._updates.append(lambda: replace(rebuild()))
        elif not isinstance(value, Mapping):
            raise KeyError(f"step {self._step} has no value {name!r}")

    def _add_saved(self, nesting: Nesting, allocate: Allocate) -> None:
        saved = self._saved[_name(nesting)]
        tensor = allocate(nesting, saved) if isinstance(saved, TensorStorageMetadata) else None
        self.values[_name(nesting)] = tensor

    def _add_all_inside(self, nesting: Nesting, allocate: Allocate) -> Callable[[], Any]:
        """Adds all that was saved in a container, and gives the call that builds that anew."""
        members = self._inside[nesting]
        for member in members:
            self._add_saved(member, allocate)
        return lambda: _nest({it[len(nesting) :]: self.values[_name(it)] for it in members})

    def _add_optimizer(self, optimizer: torch.optim.Optimizer, nesting: Nesting) -> None:
        """A new optimizer has no moments yet, so the checkpoint says which it needs."""
        if nesting not in self._inside:
            raise KeyError(f"step {self._step} has no optimizer {_name(nesting)!r}")
        parameters = [it for group in optimizer.param_groups for it in group["params"]]

        def allocate(member: Nesting, saved: TensorStorageMetadata) -> torch.Tensor:
            match member[len(nesting) :]:
                case ("state", index, key) if key != "step" and int(index) < len(parameters):
                    parameter = parameters[int(index)]
                    present = optimizer.state.get(parameter, {}).get(key)
                case ("param_groups", int(index), str(key)) if index < len(optimizer.param_groups):
                    parameter, present = None, optimizer.param_groups[index].get(key)
                case _:
                    parameter = present = None
            dtype = saved.properties.dtype
            if torch.is_tensor(present) and (present.shape, present.dtype) == (saved.size, dtype):
                return present
            if parameter is not None and parameter.shape == saved.size:
                return torch.empty_like(parameter, dtype=dtype)
            return _on_cpu(member, saved)

        rebuild = self._add_all_inside(nesting, allocate)

        def load() -> None:
            loaded = rebuild()
            by_index = {int(index): its for index, its in loaded.get("state", {}).items()}
            optimizer.load_state_dict(loaded | {"state": by_index})

        self._updates.append(load)


def _nest(values: Mapping[Nesting, Any]) -> Any:
    """The dicts and lists that have these values. An empty dict in a list was not saved."""
    if () in values:
        return values[()]
    members: defaultdict[str | int, dict[Nesting, Any]] = defaultdict(dict)
    for nesting, value in values.items():
        members[nesting[0]][nesting[1:]] = value
    if indices := [key for key in members if isinstance(key, int)]:
        return [_nest(members[index]) for index in range(max(indices) + 1)]
    return {key: _nest(member) for key, member in members.items()}
