"""A stand-in for `safetensors.torch`."""

import os
from itertools import pairwise
from typing import Unpack

import torch

from .._memory import locate_torch
from .._options import LoadOptions, Options
from ._open import safe_open
from ._save import describe, save

__all__ = ["load_file", "save_file"]


def load_file(
    filename: str | os.PathLike[str],
    device: str | int = "cpu",
    *,
    backend: str = "mmap",
    **options: Unpack[LoadOptions],
) -> dict[str, torch.Tensor]:
    """Reads every tensor of a file into a new tensor on `device`."""
    with safe_open(filename, "pt", device, backend=backend, **options) as file:
        return file.get_tensors()


def save_file(
    tensors: dict[str, torch.Tensor],
    filename: str | os.PathLike[str],
    metadata: dict[str, str] | None = None,
    **options: Unpack[Options],
) -> None:
    """Saves tensors of any devices. The file appears whole and durable, or not at all.

    It is left in the page cache if it fits, unless `cache` says otherwise.

    Tensors that share memory are a `RuntimeError`, and a sparse or non-contiguous one is a
    `ValueError`.
    """
    _check_dense(tensors)
    _check_not_shared(tensors)
    gpu = next((tensor.device for tensor in tensors.values() if tensor.is_cuda), None)
    described = []
    for name, tensor in tensors.items():
        if not tensor.is_contiguous():
            raise ValueError(f"{name!r} is a non contiguous tensor; call .contiguous() on it first")
        # One save reads from one GPU.
        source = tensor if tensor.device == gpu else tensor.cpu()
        memory = locate_torch(source.resolve_conj().resolve_neg()).memory
        dtype = str(tensor.dtype).removeprefix("torch.")
        described.append(describe(name, dtype, tensor.shape, memory))
    save(described, filename, metadata, options)


def _check_dense(tensors: object) -> None:
    # These are a `ValueError` in `safetensors`.
    if not isinstance(tensors, dict):
        raise ValueError(f"the tensors must be a dict, and are a {type(tensors).__name__}")  # noqa: TRY004
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"{name!r} is a {type(tensor).__name__}, and not a tensor")  # noqa: TRY004
        if tensor.layout != torch.strided:
            raise ValueError(f"{name!r} is sparse; call .to_dense() on it first")


def _check_not_shared(tensors: dict[str, torch.Tensor]) -> None:
    """Parts of one storage may be saved, as long as they do not overlap."""
    places = sorted(
        (str(tensor.device), tensor.untyped_storage().data_ptr(), tensor.data_ptr(), name)
        for name, tensor in tensors.items()
        if tensor.numel() > 0 and tensor.data_ptr() != 0
    )
    for (*storage, start, name), (*next_storage, next_start, next_name) in pairwise(places):
        if storage == next_storage and next_start < start + tensors[name].nbytes:
            raise RuntimeError(
                f"the tensors {name!r} and {next_name!r} share memory, and would not once they are"
                " loaded; leave one out, or clone it"
            )
