"""What loading needs from a framework: its types, its allocator and its copy."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ._memory import DEFAULT_STREAM, current_stream, gpu_of_torch, locate
from ._native import Memory

# The format's types, by the names that PyTorch, NumPy and `ml_dtypes` share.
DTYPE_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
}

FORMAT_NAMES = {name: format_name for format_name, name in DTYPE_NAMES.items()}

# The format counts each of this type's elements, and PyTorch counts pairs along the last axis.
PAIRED = "F4"


def is_float(dtype: Any) -> bool:
    """Whether a type of any framework holds fractions."""
    return "float" in str(dtype) or "complex" in str(dtype)


def cast_to(stored: str, dtype: Any) -> str | None:
    """The format's name for a type of any framework, if the engine converts `stored` to it."""
    name = FORMAT_NAMES.get(str(dtype).removeprefix("torch."))
    return name if name != stored and {name, stored} <= {"F16", "BF16", "F32"} else None


def framework_shape(dtype: str, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape that a framework gives to a tensor of the format's."""
    if dtype != PAIRED:
        return tuple(shape)
    if not shape or shape[-1] % 2:
        raise ValueError(f"an F4 tensor's last axis must be even, and its shape is {list(shape)}")
    return (*shape[:-1], shape[-1] // 2)


class SavedTensor(NamedTuple):
    """A tensor to save, in the format's terms."""

    name: str
    dtype: str
    shape: Sequence[int]
    memory: Memory


def saved_tensor(name: str, dtype: str, shape: Sequence[int], memory: Memory) -> SavedTensor:
    """Takes the framework's name for a type that the format has, and the framework's shape."""
    if FORMAT_NAMES[dtype] == PAIRED and shape:
        shape = (*shape[:-1], 2 * shape[-1])
    return SavedTensor(name, FORMAT_NAMES[dtype], shape, memory)


class Torch:
    """PyTorch, on one device."""

    def __init__(self, device: Any) -> None:
        import torch

        self._torch = torch
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self.device = device
        self.gpu = gpu_of_torch(device)

    def dtype(self, name: str) -> Any:
        dtype = getattr(self._torch, DTYPE_NAMES.get(name, name), None)
        if dtype is None:
            raise TypeError(f"PyTorch has no type for {name}")
        return dtype

    def empty(self, dtype: str, shape: Sequence[int]) -> tuple[Any, Memory]:
        """A new tensor, and its bytes."""
        shape = framework_shape(dtype, shape)
        tensor = self._torch.empty(shape, dtype=self.dtype(dtype), device=self.device)
        return tensor, Memory.of_new(tensor.data_ptr(), tensor.nbytes, self.gpu, tensor)

    def stream(self) -> int:
        """The stream whose work must end before a new tensor's memory is ours."""
        return current_stream(self.gpu)

    def finish(self, tensor: Any) -> Any:
        """What the user gets of a tensor from `empty`, once it has been filled."""
        return tensor

    def copy(self, target: Any, source: Any) -> None:
        # This mode lets parameters and inference tensors alike be changed in place.
        with self._torch.inference_mode():
            target.copy_(source)

    def wait_for_copies(self) -> None:
        if self.gpu is not None:
            self._torch.cuda.current_stream(self.device).synchronize()


class NumPy:
    """NumPy."""

    def __init__(self) -> None:
        import numpy

        self._numpy = numpy

    def dtype(self, name: str) -> Any:
        # It knows the names of some types only once `ml_dtypes` has been imported.
        return self._numpy.dtype(DTYPE_NAMES.get(name, name))

    def empty(self, dtype: str, shape: Sequence[int]) -> tuple[Any, Memory]:
        array = self._numpy.empty(shape, self.dtype(dtype))
        return array, Memory(array.ctypes.data, array.nbytes, None, array)

    def stream(self) -> int:
        return DEFAULT_STREAM

    def finish(self, tensor: Any) -> Any:
        return tensor

    def copy(self, target: Any, source: Any) -> None:
        target[...] = source

    def wait_for_copies(self) -> None:
        """Its copies block."""


class CuPy(NumPy):
    """CuPy, on one device."""

    def __init__(self, device: Any) -> None:
        super().__init__()
        self._cupy = sys.modules["cupy"]
        self._device = device

    def empty(self, dtype: str, shape: Sequence[int]) -> tuple[Any, Memory]:
        with self._device:
            array = self._cupy.empty(shape, self.dtype(dtype))
            return array, locate(array).memory

    def stream(self) -> int:
        with self._device:
            return int(self._cupy.cuda.get_current_stream().ptr)

    def copy(self, target: Any, source: Any) -> None:
        with self._device:
            target[...] = source

    def wait_for_copies(self) -> None:
        with self._device:
            self._cupy.cuda.get_current_stream().synchronize()


Framework = Torch | NumPy
