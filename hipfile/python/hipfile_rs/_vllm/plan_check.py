"""Tries a release's planning on a sample, since it promises nothing about the parts that we use."""

import functools
from collections.abc import Iterable

import torch

from .._model import TensorInfo
from .plan import NoPlanError, make

_SHAPE = (4, 4)
_NAMES = ("rows", "columns", "computed", "unused")


class _Sample(torch.nn.Module):
    """It loads its tensors in each of the ways that a plan must tell apart."""

    def __init__(self) -> None:
        super().__init__()
        self.fused, self.doubled = (
            torch.nn.Parameter(torch.zeros(_SHAPE, dtype=torch.float32, device="cpu")) for _ in "ab"
        )

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, tensor in weights:
            if name == "rows":
                self.fused.data[:2].copy_(tensor[1:3])
            elif name == "columns":
                self.fused.data[2:].copy_(tensor[:, 2:].t())
            elif name == "computed":
                self.doubled.data.copy_(2 * tensor)


@functools.cache
def check_release() -> None:
    """Raises unless a load by plan gives what the sample's own loader does."""
    values = torch.arange(16 * len(_NAMES), dtype=torch.float32, device="cpu")
    stored = dict(zip(_NAMES, values.view(-1, *_SHAPE), strict=True))
    wanted, planned = _Sample(), _Sample()
    wanted.load_weights(stored.items())

    plan = make(planned, {name: TensorInfo(name, "F32", _SHAPE, "", 0, 64) for name in stored})

    def fill_pieces() -> None:
        for name, pieces in plan.pieces.items():
            for index, destination in pieces:
                destination.copy_(stored[name][index])

    plan.load(planned, fill_pieces, ((name, stored[name]) for name in plan.whole))
    if not all(map(torch.equal, planned.parameters(), wanted.parameters())):
        raise NoPlanError("this release of vLLM has planned a sample wrongly")
