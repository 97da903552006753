"""JAX's arrays. They never change, so only a new one that nobody else has seen is filled."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from .._frameworks import NumPy
from .._native import Gpu, Memory

# JAX compiles a program for each new shape, which takes as long as copying about this much.
SMALLEST_FILLED_BYTES = 16 << 20

# By DLPack's number for the kind of device.
_CPU = 1
_GPU_RUNTIMES: dict[int, Any] = {2: "cuda", 10: "hip"}


class Jax(NumPy):
    """JAX, on its default device. A tensor that it cannot take as it is goes through NumPy."""

    def empty(self, dtype: str, shape: Sequence[int]) -> tuple[Any, Memory]:
        kind = self.dtype(dtype)
        is_large = math.prod(shape) * kind.itemsize >= SMALLEST_FILLED_BYTES
        # JAX narrows types of 64 bits, unless it has been told not to.
        if is_large and jax.dtypes.canonicalize_dtype(kind) == kind:
            with jax.ensure_compile_time_eval():
                array = jax.numpy.zeros(shape, kind)
            if (memory := memory_of(array)) is not None:
                return array, memory
        return super().empty(dtype, shape)

    def finish(self, tensor: Any) -> Any:
        return jax.numpy.asarray(tensor)


def memory_of(array: Any) -> Memory | None:
    """The bytes of an array once it is ready, if they are all on the CPU or on one GPU."""
    if not isinstance(array, jax.Array) or len(array.devices()) > 1:
        return None
    if next(iter(array.devices())).platform not in ("cpu", "gpu"):
        return None
    layout = array.format.layout if hasattr(array, "format") else None
    if layout is not None and list(layout.major_to_minor) != sorted(layout.major_to_minor):
        return None
    ready: Any = array.block_until_ready()
    kind, index = ready.__dlpack_device__()
    gpu = None if kind == _CPU else Gpu(_GPU_RUNTIMES[kind], index)
    return Memory(array.unsafe_buffer_pointer(), array.nbytes, gpu, array)
