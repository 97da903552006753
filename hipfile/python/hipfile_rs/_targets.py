"""Checking a tensor that is to be filled, and finding whether the engine can fill it itself."""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ._frameworks import PAIRED, CuPy, Framework, NumPy, Torch, cast_to, framework_shape
from ._memory import locate, locate_torch
from ._model import Bounds, Read, TensorInfo
from ._pack import span_bytes

# Each row with a pitch costs the engine about this much memory, so shorter ones are copied.
SHORTEST_PITCHED_ROW = 256

# A tensor's name in its model, the index of a slice of it, and the tensor that the slice fills.
NamedSlice = tuple[str, tuple[slice, ...], Any]


class Target(NamedTuple):
    """A slice on disk, and the tensor of its shape that it fills."""

    info: TensorInfo
    bounds: Bounds
    tensor: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(end - start for start, end in self.bounds)

    @property
    def nbytes(self) -> int:
        """The slice's size on disk."""
        return self.info.nbytes * math.prod(self.shape) // max(1, math.prod(self.info.shape))


def bounds_of(shape: Sequence[int], index: Sequence[slice]) -> Bounds:
    """The start and the end on every axis. A slice that passes its axis's end is refused."""
    if not isinstance(index, tuple | list) or not all(isinstance(part, slice) for part in index):
        raise TypeError(f"the index must be a tuple of slices, and is {index!r}")
    if len(index) > len(shape):
        raise ValueError(f"the index has {len(index)} slices, and the shape is {list(shape)}")
    bounds = [(0, side) for side in shape]
    for axis, (part, side) in enumerate(zip(index, shape, strict=False)):
        start, end, step = part.indices(side)
        if step != 1:
            raise ValueError(f"a slice's step must be 1, and is {step}")
        given = [operator.index(place) for place in (part.start, part.stop) if place is not None]
        if start > end or any(abs(place) > side for place in given):
            raise ValueError(f"{part} is out of bounds on axis {axis} of {list(shape)}")
        bounds[axis] = (start, end)
    return bounds


def framework_of(tensor: Any, known: dict[Any, Framework]) -> Framework:
    """The tensor's framework and device. `known` keeps one for each."""
    make: Callable[[], Framework]
    if _is_instance(tensor, "torch", "Tensor"):
        key, make = tensor.device, partial(Torch, tensor.device)
    elif _is_instance(tensor, "numpy", "ndarray"):
        key, make = "numpy", NumPy
    elif _is_instance(tensor, "cupy", "ndarray"):
        key, make = f"cupy:{tensor.device.id}", partial(CuPy, tensor.device)
    else:
        raise TypeError(f"a {type(tensor).__name__} is not a tensor of PyTorch, NumPy or CuPy")
    if key not in known:
        known[key] = make()
    return known[key]


def _is_instance(tensor: Any, module: str, kind: str) -> bool:
    return isinstance(tensor, getattr(sys.modules.get(module), kind, ()))


def direct_read(target: Target, framework: Framework) -> Read | None:
    """Checks a target. Gives the read that fills it, or `None` if that takes a copy."""
    info, bounds, tensor = target
    shape = framework_shape(info.dtype, target.shape)
    if tuple(tensor.shape) != shape:
        raise ValueError(f"its shape is {list(shape)}, and the target's is {list(tensor.shape)}")
    cast = cast_to(info.dtype, tensor.dtype)
    is_same_type = cast is None and tensor.dtype == framework.dtype(info.dtype)
    is_readable_type = is_same_type or cast is not None
    if info.dtype == PAIRED and (not is_same_type or bounds[-1][0] % 2):
        raise ValueError("an F4 tensor cannot be converted, nor cut inside a byte")

    if not isinstance(framework, Torch):
        if not getattr(tensor.flags, "writeable", True):
            raise ValueError("the tensor is read-only")
        _check_distinct(shape, tensor.strides)
        if not is_readable_type or not tensor.flags.c_contiguous:
            return None
        return Read(info.name, bounds, locate(tensor.reshape(-1).view("uint8")).memory, dtype=cast)

    if tensor.layout != sys.modules["torch"].strided or tensor.is_quantized:
        raise ValueError("the tensor is sparse or quantized")
    strides = [stride * tensor.element_size() for stride in tensor.stride()]
    _check_distinct(shape, strides)
    memory = locate_torch(tensor, nbytes=span_bytes(tensor)).memory
    if is_readable_type and tensor.is_contiguous():
        return Read(info.name, bounds, memory, dtype=cast)
    if is_same_type and (pitch := _pitch(shape, strides, tensor.element_size())):
        return Read(info.name, bounds, memory, pitch)
    return None


def _check_distinct(shape: Sequence[int], strides: Sequence[int]) -> None:
    repeats = any(side > 1 and stride == 0 for side, stride in zip(shape, strides, strict=True))
    if repeats and 0 not in shape:
        raise ValueError("the tensor is expanded, so its elements share memory")


def _pitch(shape: Sequence[int], strides: Sequence[int], element_bytes: int) -> int | None:
    """The bytes from one row to the next, if the rows are long, packed and evenly spaced."""
    row_bytes = shape[-1] * element_bytes
    if strides[-1] != element_bytes or row_bytes < SHORTEST_PITCHED_ROW:
        return None
    outer_axes = [axis for axis in reversed(range(len(shape) - 1)) if shape[axis] > 1]
    pitch = strides[outer_axes[0]]
    even_stride = pitch
    for axis in outer_axes:
        if strides[axis] != even_stride:
            return None
        even_stride *= shape[axis]
    return pitch if pitch >= row_bytes else None
