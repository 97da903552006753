"""Tied weights: one tensor under several names, which is read once."""

import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from ._model import Model
from ._pack import is_plain
from ._targets import NamedSlice


def identity(tensor: Any) -> Hashable:
    """It is equal for two tensors if they are the same elements in the same memory."""
    if not _has_own_memory(tensor):
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def once_each(model: Model, targets: Iterable[NamedSlice]) -> list[NamedSlice]:
    """The targets, with one name for each tensor: one that the model has, if there is any."""
    groups: defaultdict[Hashable, list[NamedSlice]] = defaultdict(list)
    for name, index, tensor in targets:
        groups[identity(tensor), repr(index)].append((name, index, tensor))
    chosen = []
    for group in groups.values():
        first, *others = [it for it in group if it[0] in model.tensors] or group[:1]
        for name, _, _ in others:
            if not model._native.are_equal(first[0], name):
                raise ValueError(
                    f"the targets of {first[0]!r} and {name!r} are tied, so they overlap, and the"
                    " model has different values for them; untie them, or leave one out"
                )
        chosen.append(first)
    return chosen


def holders(state: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each name in a PyTorch state dict, those whose tensors hold all of its elements too."""
    by_identity: defaultdict[Hashable, list[str]] = defaultdict(list)
    whole_by_storage: defaultdict[Hashable, list[str]] = defaultdict(list)
    for name, tensor in state.items():
        by_identity[identity(tensor)].append(name)
        if _has_own_memory(tensor) and tensor.is_contiguous():
            whole_by_storage[_storage(tensor), tensor.nbytes].append(name)
    found = {}
    for name, tensor in state.items():
        found[name] = by_identity[identity(tensor)]
        if _has_own_memory(tensor):
            whole = whole_by_storage[_storage(tensor), tensor.untyped_storage().nbytes()]
            found[name] = whole or found[name]
    return found


def _storage(tensor: Any) -> Hashable:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _has_own_memory(tensor: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return False
    return tensor.layout == torch.strided and is_plain(tensor) and tensor.data_ptr() != 0
