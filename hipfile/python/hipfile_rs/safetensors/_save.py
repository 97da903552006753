"""What the forms of `save_file` share."""

import os
from collections.abc import Sequence

from .. import _native
from .._frameworks import FORMAT_NAMES, SavedTensor, saved_tensor
from .._future import Future
from .._memory import current_stream
from .._options import Options
from .._save import Destination
from .._url import as_location, shown
from ._errors import SafetensorError


def describe(name: str, dtype: str, shape: Sequence[int], memory: _native.Memory) -> SavedTensor:
    """Takes the framework's name for the type, and its shape."""
    if dtype not in FORMAT_NAMES:
        raise SafetensorError(f"{name!r} has the type {dtype}, which safetensors does not have")
    return saved_tensor(name, dtype, shape, memory)


def save(
    tensors: Sequence[SavedTensor],
    filename: str | os.PathLike[str],
    metadata: dict[str, str] | None,
    options: Options,
    *,
    is_like_stock: bool = False,
) -> None:
    """Saves tensors of the CPU and of one GPU. The caller waits, so no snapshot is needed."""
    # Such a file is usually loaded next, where an asynchronous checkpoint is not.
    hints = _native.Hints(**(options | {"cache": options.get("cache") or "auto"}))
    destination = Destination(
        filename, None, hints, checksums=False, packed=False, is_like_stock=is_like_stock
    )
    location = as_location(filename)
    gpu = next((tensor.memory.gpu for tensor in tensors if tensor.memory.gpu is not None), None)
    pool = _native.SnapshotPool(gpu, 0, 0)
    try:
        request = _native.save(tensors, metadata or {}, destination, pool, current_stream(gpu))
        Future(request, int, f"the save to {shown(location)}").result()
    except (OSError, ValueError) as cause:
        # `safetensors` has no URLs, so no caller of it expects their failures to lose their class.
        if isinstance(location, str) and isinstance(cause, OSError):
            raise
        raise SafetensorError(str(cause)) from cause
