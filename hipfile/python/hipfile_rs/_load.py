"""Filling existing tensors from a model's slices."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from ._frameworks import Framework, Torch, is_float
from ._memory import tell_autograd
from ._model import Model, Read, as_model
from ._options import LoadOptions
from ._progress import Requests
from ._scratch import fill_by_copy
from ._targets import NamedSlice, Target, bounds_of, direct_read, framework_of
from ._tied import once_each


def load_into(
    model_or_path: Model | str | os.PathLike[str],
    targets: Mapping[str, Any] | Iterable[tuple[str, tuple[slice, ...], Any]],
    *,
    progress: bool = False,
    **options: Unpack[LoadOptions],
) -> None:
    """Fills tensors of PyTorch, NumPy or CuPy, which may be on the CPU and on any GPUs.

    `targets` maps names to tensors, or lists `(name, index, tensor)`, where the index is a tuple
    of slices with a step of 1. Only those slices are read. Each tensor has its slice's shape. One
    of another type or layout is filled through at most 160 MiB of scratch memory on its device.

    Tied weights, which are one tensor under several names, need only one of those in the model. If
    it has several, they must be equal. Other tensors must share no memory.

    An unknown name is a `KeyError`, and a tensor that cannot be filled is a `ValueError`. Both are
    raised before any byte moves. The keywords are those of `LoadOptions`.
    """
    model = as_model(model_or_path)._with(options)
    if isinstance(targets, Mapping):
        targets = [(name, (), tensor) for name, tensor in targets.items()]
    load_together({model: once_each(model, targets)}, progress=progress)


def load_together(
    targets_by_model: Mapping[Model, Iterable[NamedSlice]], *, progress: bool = False
) -> None:
    """A `load_into` from several models, none of whose plain reads waits for another's."""
    frameworks: dict[Any, Framework] = {}
    reads: defaultdict[tuple[Model, Framework], list[Read]] = defaultdict(list)
    copies: defaultdict[tuple[Model, Framework], list[Target]] = defaultdict(list)
    torch_tensors = []
    truncated = []
    total_bytes = 0
    pairs = ((model, target) for model, targets in targets_by_model.items() for target in targets)
    for model, (name, index, tensor) in pairs:
        info = model._info(name)
        try:
            framework = framework_of(tensor, frameworks)
            if isinstance(framework, Torch):
                tensor = tensor.detach()
                torch_tensors.append(tensor)
            target = Target(info, bounds_of(info.shape, index), tensor)
            read = direct_read(target, framework)
        except (TypeError, ValueError) as cause:
            kind = TypeError if isinstance(cause, TypeError) else ValueError
            raise kind(f"cannot load {name!r}: {cause}") from None
        if read is None:
            copies[model, framework].append(target)
            if (
                target.nbytes
                and is_float(framework.dtype(info.dtype))
                and not is_float(tensor.dtype)
            ):
                truncated.append(f"{name!r} is {info.dtype}, and its target is {tensor.dtype}")
        else:
            reads[model, framework].append(read)
        total_bytes += target.nbytes

    if truncated:
        message = f"floats lose their fractions in {len(truncated)} of the targets: {truncated[0]}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    if torch_tensors:
        tell_autograd(torch_tensors)
    with Requests(total_bytes, progress=progress) as requests:
        for (model, framework), its_reads in reads.items():
            requests.add(model._start(its_reads, framework.stream()))
        for (model, framework), its_targets in copies.items():
            fill_by_copy(model, its_targets, framework, requests)
        requests.wait_for_all()
