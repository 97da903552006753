"""Filling a live PyTorch module."""

import os
import warnings
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, Unpack

from ._frameworks import framework_shape
from ._load import load_into
from ._model import Model, TensorInfo, as_model
from ._options import LoadOptions
from ._pack import is_plain
from ._targets import NamedSlice
from ._tied import holders, identity


class IncompatibleKeys(NamedTuple):
    """The names that a module and a saved model do not share."""

    missing_keys: list[str]
    """The module has these, and the saved model has neither them nor one that they are tied to."""
    unexpected_keys: list[str]
    """The saved model has these, and the module does not."""


def load_model(
    module: Any,
    model_or_path: Model | str | os.PathLike[str],
    *,
    strict: bool = True,
    device: Any = None,
    progress: bool = False,
    **options: Unpack[LoadOptions],
) -> IncompatibleKeys:
    """Fills a `torch.nn.Module` from a file, a folder or a URL.

    Its parameters and buffers are filled in place, and keep their types and their ties. Each rank
    reads only its own shard of a `DTensor`. One on the meta device is replaced by a new one on
    `device`, which by default is that of its mesh, or else PyTorch's default.

    With `strict`, a name that only one side has is a `KeyError`. A shape that differs is a
    `ValueError`. Both are raised before any byte moves. The other keywords are those of
    `LoadOptions`.
    """
    import torch

    model = as_model(model_or_path)
    state = module.state_dict(keep_vars=True)
    names_by_tensor: defaultdict[Hashable, list[str]] = defaultdict(list)
    for name, tensor in state.items():
        names_by_tensor[identity(tensor)].append(name)
    is_saved = model.tensors.__contains__
    missing = [
        name for name, tied in holders(state).items() if not any(map(is_saved, [name, *tied]))
    ]
    keys = IncompatibleKeys(
        missing_keys=sorted(missing),
        unexpected_keys=sorted(model.tensors.keys() - state.keys()),
    )
    if strict and any(keys):
        raise KeyError(
            f"the saved model does not fit this {type(module).__name__}: the missing keys are"
            f" {keys.missing_keys}, and the unexpected keys are {keys.unexpected_keys}"
        )

    own = {identity(tensor) for tensor in (*module.parameters(), *module.buffers())}
    targets: list[NamedSlice] = []
    # Each of these is read into a new tensor, which the module then takes or copies.
    to_assign: dict[str, Any] = {}
    to_copy: dict[str, Any] = {}
    for names in names_by_tensor.values():
        infos = [model.tensors[name] for name in names if is_saved(name)]
        if not infos:
            continue
        tensor = state[names[0]]
        _check_shape(infos[0], tensor)
        if tensor.is_meta:
            tensor = _materialize(tensor, device)
            to_assign |= dict.fromkeys(names, tensor)
        elif identity(tensor) not in own or not is_plain(_local_part(tensor)[1]):
            # A hook has made it for the state dict, or only its subclass knows how it is laid out.
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            to_copy |= dict.fromkeys(names, tensor)
        index, local = _local_part(tensor)
        targets += [(info.name, index, local) for info in infos if local.numel() > 0]

    load_into(model, targets, progress=progress, **options)
    if to_assign:
        module.load_state_dict(to_assign, strict=False, assign=True)
    if to_copy:
        module.load_state_dict(to_copy, strict=False)
    _warn_of_meta_buffers(module, state)
    return keys


def _check_shape(info: TensorInfo, tensor: Any) -> None:
    shape = framework_shape(info.dtype, info.shape)
    if tuple(tensor.shape) != shape:
        shapes = f"its shape is {list(shape)}, and the module's is {list(tensor.shape)}"
        raise ValueError(f"cannot load {info.name!r}: {shapes}")


def _materialize(tensor: Any, device: Any) -> Any:
    import torch

    if device is None:
        mesh = getattr(tensor, "device_mesh", None)
        device = torch.get_default_device() if mesh is None else torch.device(mesh.device_type)
        device = "cpu" if device.type == "meta" else device
    new = torch.empty_like(tensor, device=device, requires_grad=False)
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return torch.nn.Parameter(new, tensor.requires_grad) if is_parameter else new


def _local_part(tensor: Any) -> tuple[tuple[slice, ...], Any]:
    """The index of what this rank has of a tensor, and the tensor that holds that."""
    if is_plain(tensor):
        return (), tensor
    # This takes a second to import, which a module with only plain tensors is spared.
    from .dcp._subclasses import unwrap

    if not hasattr(tensor, "device_mesh"):
        return (), unwrap(tensor)
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError("a DTensor of partial sums cannot be filled")
    (chunk,) = tensor.__create_chunk_list__()
    sides = zip(chunk.offsets, chunk.sizes, strict=True)
    return tuple(slice(start, start + size) for start, size in sides), unwrap(tensor.to_local())


def _warn_of_meta_buffers(module: Any, state: Mapping[str, Any]) -> None:
    names = [name for name, it in module.named_buffers() if it.is_meta and name not in state]
    if names:
        message = f"these buffers are never saved, and are still on the meta device: {names}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
