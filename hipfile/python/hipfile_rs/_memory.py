"""Where a tensor's bytes are, and which stream's work comes before ours."""

import sys
from typing import Any, NamedTuple

from ._native import Gpu, Memory

# The handle of a GPU's default stream.
DEFAULT_STREAM = 0

# How DLPack names the default stream, by its number for the kind of device.
_DLPACK_DEFAULT_STREAMS = {2: 1, 13: 1, 10: 0}


class Located(NamedTuple):
    memory: Memory
    stream: int


def locate(tensor: Any) -> Located:
    """Checks a contiguous tensor of any framework. The result keeps its bytes alive."""
    # A program that has not imported PyTorch has none of its tensors.
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(tensor, torch.Tensor):
        return locate_torch(tensor)
    if hasattr(tensor, "__dlpack__") and not _is_buffer(tensor):
        return _locate_dlpack(tensor)
    if not _is_buffer(tensor):
        raise TypeError(f"a {type(tensor).__name__} is neither a DLPack tensor nor a buffer")
    return Located(Memory.of_buffer(tensor), DEFAULT_STREAM)


def locate_target(tensor: Any) -> Located:
    """The same for a tensor that is about to be filled."""
    located = locate(tensor)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(tensor, torch.Tensor):
        tell_autograd(tensor)
    return located


def tell_autograd(tensors: Any) -> None:
    """Autograd then refuses a backward pass that needs the old values of one tensor, or a list."""
    sys.modules["torch"].autograd.graph.increment_version(tensors)


def _is_buffer(tensor: Any) -> bool:
    try:
        memoryview(tensor).release()
    except (TypeError, ValueError, BufferError):
        return False
    return True


def _locate_dlpack(tensor: Any) -> Located:
    kind, _ = tensor.__dlpack_device__()
    # The framework makes this stream wait for its current one.
    stream = _DLPACK_DEFAULT_STREAMS.get(kind)
    try:
        capsule = tensor.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
    except TypeError:
        capsule = tensor.__dlpack__(stream=stream)
    return Located(Memory.of_dlpack(capsule), DEFAULT_STREAM)


def locate_torch(tensor: Any, *, nbytes: int | None = None) -> Located:
    """The same for PyTorch, whose DLPack refuses parameters and does not see freed storage.

    With `nbytes`, it is that many bytes from the first element on, whatever the strides.
    """
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or (nbytes is None and not tensor.is_contiguous()):
        raise ValueError("the tensor is not contiguous in row-major order")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("the tensor is a conjugate or negative view, so its bytes are not its own")
    gpu = gpu_of_torch(tensor.device)
    size = tensor.nbytes if nbytes is None else nbytes
    address = tensor.data_ptr()
    # The storage outlives an assignment to `tensor.data`.
    storage = tensor.untyped_storage()
    end = tensor.storage_offset() * tensor.element_size() + size
    if size > 0 and (address == 0 or end > storage.nbytes()):
        raise ValueError(
            "the tensor has no storage for its elements: it was freed, or wraps another"
        )
    return Located(Memory(address, size, gpu, storage), current_stream(gpu))


def gpu_of_torch(device: Any) -> Gpu | None:
    """The GPU that a PyTorch device with an index names, or `None` for the CPU."""
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        raise ValueError(f"the tensor is on the device {device}, which is neither a CPU nor a GPU")
    return Gpu("hip" if sys.modules["torch"].version.hip else "cuda", device.index)


def current_stream(gpu: Gpu | None) -> int:
    """The handle of PyTorch's current stream there, unless another framework alone uses GPUs."""
    torch = sys.modules.get("torch")
    if gpu is None or torch is None or not torch.cuda.is_initialized():
        return DEFAULT_STREAM
    return int(torch.cuda.current_stream(gpu.index).cuda_stream)
