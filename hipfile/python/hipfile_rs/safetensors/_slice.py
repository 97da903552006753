"""A tensor on disk that is indexed as `safetensors` would, and of which only that part is read."""

import operator
import sys
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from .._frameworks import PAIRED, Framework, NumPy, Torch
from .._model import Bounds, TensorInfo
from ._errors import SafetensorError
from ._reader import Reader


@dataclass(frozen=True, eq=False)
class Slice:
    """What `get_slice` returns. It stays usable after its file is closed."""

    reader: Reader
    info: TensorInfo
    framework: Framework
    # Whether it has PyTorch's rules for an index, and not the stricter ones of `safetensors`.
    has_torch_rules: bool

    def get_shape(self) -> list[int]:
        """Its size along each axis."""
        return list(self.info.shape)

    def get_dtype(self) -> str:
        """The format's name for its type, such as "BF16"."""
        return self.info.dtype

    def __getitem__(self, index: Any) -> Any:
        shape = self.info.shape
        if self.info.dtype == PAIRED:
            raise RuntimeError("an F4 tensor cannot be sliced; use get_tensor")
        if not self.has_torch_rules:
            parts = _strict_parts(index, shape)
        else:
            assert isinstance(self.framework, Torch)
            parts = list(index) if isinstance(index, tuple) else [index]
            if not all(_is_basic(part) for part in parts):
                return self._advanced(index, self.framework)
            # PyTorch refuses a bad index in its own words, on a tensor that takes no memory.
            sys.modules["torch"].empty((), device="cpu").expand(shape)[index]
        bounds, within = _split(_without_ellipsis(parts, len(shape)), shape)
        if all(part == slice(None, None, 1) for part in within):
            return self.framework.finish(self.reader.read(self.info, bounds, self.framework))
        if isinstance(self.framework, Torch):
            return self.reader.read(self.info, bounds, self.framework)[tuple(within)].contiguous()
        # The ellipsis keeps NumPy from making a scalar.
        picked = self.reader.read(self.info, bounds, NumPy())[(*within, ...)]
        return self.framework.finish(picked if picked.flags.c_contiguous else picked.copy())

    def _advanced(self, index: Any, framework: Torch) -> Any:
        """PyTorch's advanced indexing. If it chooses rows, only those are read."""
        torch = sys.modules["torch"]
        first, *rest = index if isinstance(index, tuple) else (index,)
        rows = (
            _row_indices(first, self.info.shape[0])
            if self.info.shape and self.info.nbytes
            else None
        )
        if rows is not None and not rest:
            picked = self.reader.read_rows(self.info, rows.reshape(-1), framework)
            return picked.reshape(*rows.shape, *self.info.shape[1:]) if rows.ndim else picked[0]
        # The rest is done on the CPU, since a GPU would not survive an index that is out of bounds.
        if rows is None:
            return self.reader.read(self.info, (), Torch("cpu"))[index].to(framework.device)
        picked = self.reader.read_rows(self.info, rows.reshape(-1), Torch("cpu"))
        positions = torch.arange(rows.numel(), device="cpu").reshape(rows.shape)
        return picked[(positions, *rest)].to(framework.device)


def _row_indices(part: Any, rows: int) -> Any:
    """The rows that the first part of an index chooses, if it is a list or an array that does so."""
    torch = sys.modules["torch"]
    is_flat_list = isinstance(part, list | range) and all(isinstance(it, Integral) for it in part)
    if not is_flat_list and not hasattr(part, "__dlpack__"):
        return None
    if is_flat_list and not part:
        return torch.empty(0, dtype=torch.int64, device="cpu")
    # PyTorch cannot wrap a NumPy array whose strides are negative.
    part = part if isinstance(part, torch.Tensor) or is_flat_list else part.copy()
    indices = torch.as_tensor(part, device="cpu")
    if indices.dtype == torch.bool and indices.shape == (rows,):
        return indices.nonzero().reshape(-1)
    return indices if indices.dtype in (torch.int32, torch.int64) else None


def _is_basic(part: Any) -> bool:
    is_integer = isinstance(part, Integral) and not isinstance(part, bool)
    return is_integer or isinstance(part, slice) or part is None or part is ...


def _without_ellipsis(parts: list[Any], axes: int) -> list[Any]:
    """Puts whole slices in the place of the first ellipsis."""
    spare_axes = axes - sum(part is not None and part is not ... for part in parts)
    expanded = []
    for part in parts:
        if part is ...:
            expanded += [slice(None)] * spare_axes
            spare_axes = 0
        else:
            expanded.append(part)
    return expanded


def _split(parts: list[Any], shape: tuple[int, ...]) -> tuple[Bounds, list[Any]]:
    """The bounds around what a valid index picks, and the index that picks it from within them."""
    bounds: list[tuple[int, int]] = []
    within: list[Any] = []
    for part in parts:
        if part is None:
            within.append(None)
            continue
        picked = range(shape[len(bounds)])[part]
        if isinstance(picked, range):
            bounds.append((picked[0], picked[-1] + 1) if picked else (0, 0))
            within.append(slice(None, None, picked.step))
        else:
            bounds.append((picked, picked + 1))
            within.append(0)
    return bounds, within


def _strict_parts(index: Any, shape: tuple[int, ...]) -> list[Any]:
    """Checks an index of integers and slices, which must lie on their axes, and one ellipsis."""
    if isinstance(index, list) and not index:
        index = slice(0, 0)
    parts = list(index) if isinstance(index, tuple) else [index]
    if sum(part is ... for part in parts) > 1:
        raise SafetensorError("an index can have only one ellipsis")
    parts = [_strict_part(part) for part in _without_ellipsis(parts, len(shape))]
    if len(parts) > len(shape):
        raise SafetensorError(f"the index {index} has more axes than the shape {list(shape)}")
    for part, side in zip(parts, shape, strict=False):
        if isinstance(part, slice):
            start = part.start or 0
            is_inside = start < side and start <= (side if part.stop is None else part.stop) <= side
        else:
            is_inside = -side <= part < side
        if not is_inside:
            raise SafetensorError(f"the index {index} is out of bounds for the shape {list(shape)}")
    return parts


def _strict_part(part: Any) -> int | slice:
    if not isinstance(part, slice):
        try:
            return operator.index(part)
        except TypeError:
            raise SafetensorError(f"{part!r} is not an integer, a slice or an ellipsis") from None
    if any(end is not None and operator.index(end) < 0 for end in (part.start, part.stop)):
        raise OverflowError(f"the ends of {part} must not be negative")
    if part.step is not None and operator.index(part.step) <= 0:
        raise SafetensorError(f"the step of {part} must be positive")
    return part
