"""Rows of a table in a file, read by their indices."""

from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

from . import _native
from ._future import Future
from ._integers import Ranges, integers
from ._memory import locate_target
from ._options import Options


class Order(NamedTuple):
    """The stream whose work comes first, whether the caller waits, and its choices."""

    stream: int
    is_blocking: bool
    hints: _native.Hints


class Table:
    """Rows of equal size, from `File.table` or `Model.table`.

    Any of them can be read into one tensor, in any order and with repeats. A negative index counts
    from the end. An index outside the table is an `IndexError`, and a row that the file no longer
    has is an `EOFError`.
    """

    def __init__(
        self,
        native: _native.Table,
        rows: int,
        row_bytes: int,
        options: Options,
        read_in_fork: Callable[[_native.Memory, Any], int] | None = None,
    ) -> None:
        self._native = native
        self._rows = rows
        self._options = options
        self._hints = _native.Hints(**options)
        self._read_in_fork = read_in_fork
        self.row_bytes = row_bytes

    def __len__(self) -> int:
        return self._rows

    def read_rows(self, tensor: Any, indices: Any, **options: Unpack[Options]) -> int:
        """Fills `tensor` with the rows, and returns the count of bytes.

        `indices` is an array or a list of integers, and `tensor` has the size of that many rows.
        """
        if self._read_in_fork is not None and _native.is_forked():
            return self._read_in_fork(locate_target(tensor).memory, indices)
        return int(self._read(tensor, indices, options, is_blocking=True))

    def read_rows_async(self, tensor: Any, indices: Any, **options: Unpack[Options]) -> Future[int]:
        """Starts a `read_rows`. The indices may be changed once this has returned."""
        request = self._read(tensor, indices, options, is_blocking=False)
        return Future(request, int)

    def _read(self, tensor: Any, indices: Any, options: Options, *, is_blocking: bool) -> Any:
        memory, stream = locate_target(tensor)
        hints = _native.Hints(**(self._options | options)) if options else self._hints
        return self._native.read_rows(memory, integers(indices), Order(stream, is_blocking, hints))


def read_rows_plain(
    file: _native.File, offsets: range, memory: _native.Memory, indices: Any
) -> int:
    """Reads rows as a forked process must. `offsets` has that of each row of the table."""
    chosen = [offsets[index] for index in integers(indices).tolist()]
    if len(chosen) * offsets.step != memory.nbytes:
        rows = f"{len(chosen)} rows of {offsets.step}"
        raise ValueError(f"the tensor has {memory.nbytes} bytes, which is not {rows}")
    ranges = Ranges(range(0, memory.nbytes, offsets.step), chosen, offsets.step)
    return file.read_plain(memory, ranges.converted(), exact=True)
