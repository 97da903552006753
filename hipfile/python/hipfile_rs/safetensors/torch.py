"""A stand-in for `safetensors.torch`."""

import os
from itertools import pairwise
from typing import Any, Unpack

import torch

from .. import _module
from .._frameworks import SavedTensor
from .._memory import locate_torch
from .._native import ChecksumError, is_forked
from .._options import LoadOptions, Options
from .._tied import holders
from . import _save, _stock
from ._open import safe_open
from ._reader import Reader

__all__ = ["load", "load_file", "load_model", "save", "save_file", "save_model"]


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
    _save.save(_describe(tensors), filename, metadata, options)


def load_model(
    model: torch.nn.Module,
    filename: str | os.PathLike[str],
    strict: bool = True,
    device: str | int = "cpu",
    *,
    backend: str = "mmap",
    **options: Unpack[LoadOptions],
) -> tuple[set[str], list[str]]:
    """`hipfile_rs.load_model`, with the result and the exceptions of `safetensors`.

    Each tensor is read straight to where the module has it, so `device` counts only for those on
    the meta device.
    """
    reader = Reader(filename, options)
    is_served = all(it.device.type in ("cpu", "cuda", "meta") for it in model.parameters())
    if not is_served or is_forked():
        stock = _stock.module(__name__).load_model(model, filename, strict, device)
        return set(stock[0]), stock[1]
    try:
        missing, unexpected = _module.load_model(model, reader.model, strict=strict, device=device)
    except ChecksumError:
        raise
    except (KeyError, ValueError) as cause:
        raise RuntimeError(cause.args[0]) from None
    return set(missing), unexpected


def save_model(
    model: torch.nn.Module,
    filename: str | os.PathLike[str],
    metadata: dict[str, str] | None = None,
    force_contiguous: bool = True,
    **options: Unpack[Options],
) -> None:
    """Saves a module, with one name for tied weights. The metadata gives that for each other."""
    state = model.state_dict()
    kept_names = {name: min(its_holders) for name, its_holders in holders(state).items()}
    dropped = {name: kept for name, kept in kept_names.items() if kept != name}
    tensors = {
        name: tensor.contiguous() if force_contiguous else tensor
        for name, tensor in state.items()
        if name not in dropped
    }
    save_file(tensors, filename, dropped | (metadata or {}), **options)


def load(data: bytes) -> Any:
    """That of `safetensors`, since no file is read."""
    return _stock.module(__name__).load(data)


def save(tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None = None) -> Any:
    """That of `safetensors`, since no file is written."""
    return _stock.module(__name__).save(tensors, metadata)


def __getattr__(name: str) -> Any:
    return _stock.attribute(__name__, name)


def _describe(tensors: dict[str, torch.Tensor]) -> list[SavedTensor]:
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
        described.append(_save.describe(name, dtype, tensor.shape, memory))
    return described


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
