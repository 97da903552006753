"""Tensor subclasses that keep their elements in other tensors, as float8 training's weights do."""

from typing import Any

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from .._pack import is_plain


def inner_tensors(value: Any) -> dict[str, Any]:
    """The tensors that a subclass says it wraps, by attribute. Any other value has none."""
    if isinstance(value, AsyncCollectiveTensor):
        value.wait()
    if not hasattr(value, "__tensor_flatten__") or is_plain(value):
        return {}
    attributes, _ = value.__tensor_flatten__()
    return {attribute: getattr(value, attribute) for attribute in attributes}


def unwrap(tensor: torch.Tensor) -> torch.Tensor:
    """The one tensor of its own shape and type that it wraps, or else the tensor itself."""
    # This also drops what a subclass only caches, such as a float8 weight's scale.
    tensor = tensor.detach()
    match list(inner_tensors(tensor).values()):
        case [torch.Tensor() as only] if only.shape == tensor.shape and only.dtype == tensor.dtype:
            return unwrap(only)
    return tensor
