"""Offsets, sizes and indices, in the form that the native half takes."""

import operator
from array import array
from typing import Any, NamedTuple


class Ranges(NamedTuple):
    """Arrays of integers. One size alone is that of every range."""

    buffer_offsets: Any
    file_offsets: Any
    sizes: Any

    def converted(self) -> "Ranges":
        return Ranges(*map(integers, self))


def integers(values: Any) -> Any:
    """An array of 64-bit integers. One that is so already is not copied."""
    if getattr(values, "ndim", 1) == 1 and hasattr(values, "__len__") and len(values) == 0:
        # An array that is empty from the start may have an address that is not aligned.
        return memoryview(array("q", [0]))[:0]
    if isinstance(values, list | tuple | range):
        try:
            return array("q", values)
        except OverflowError:
            raise ValueError(
                "an offset, a size or an index is out of bounds: it passes 2^63"
            ) from None
    if not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        return integers([operator.index(values)])
    if hasattr(values, "is_cuda"):
        values = values.cpu().numpy()
    view = memoryview(values)
    if view.ndim != 1 or view.format.lstrip("@=<") not in tuple("bBhHiIlLqQ"):
        raise TypeError("offsets, sizes and indices must be integers, in one dimension")
    if view.format in ("l", "q") and view.itemsize == 8 and view.c_contiguous:
        return values
    # NumPy converts without making an object of each entry.
    return values.astype("q") if hasattr(values, "astype") else integers(list(values))
