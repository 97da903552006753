"""An open file, and transfers between it and tensors."""

import ctypes
import io
import operator
import os
from functools import partial
from types import TracebackType
from typing import Any, Literal, NamedTuple, Self, Unpack

from . import _native
from ._future import Future
from ._integers import integers
from ._memory import locate
from ._options import Explanation, Options
from ._table import Order, Table, forked
from ._url import as_url

_FLAGS = {
    "r": os.O_RDONLY,
    "r+": os.O_RDWR,
    "w": os.O_RDWR | os.O_CREAT | os.O_TRUNC,
    "x": os.O_RDWR | os.O_CREAT | os.O_EXCL,
}


class Ranges(NamedTuple):
    """Arrays of 64-bit integers. One size alone is that of every range."""

    buffer_offsets: Any
    file_offsets: Any
    sizes: Any


def _ranges(buffer_offsets: Any, file_offsets: Any, sizes: Any) -> Ranges:
    return Ranges(integers(buffer_offsets), integers(file_offsets), integers(sizes))


class File:
    """A file whose bytes go to and from tensors. Offsets and sizes are in bytes.

    The modes are those of `open`, except that "w" and "x" can read too. Each transfer has a form
    that blocks, and one that ends in `_async` and gives a `Future`. Until that has ended, leave
    the tensor's bytes alone. The keywords `cache` and `priority` are those of `Options`.

    A URL takes two modes. With "r", reads see the version that was opened, or fail. With "w", the
    writes are one upload, and must go from offset 0 to the end in order. `close` publishes it
    whole. A failed write, an exception that leaves the `with` block, or dropping the file aborts it.

    In a process that was forked after a transfer, `read`, `read_batch` and a table's `read_rows`
    of a local file work on CPU memory. Everything else raises `RuntimeError`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        mode: Literal["r", "r+", "w", "x"] = "r",
        **options: Unpack[Options],
    ) -> None:
        self._descriptor: int | None = None
        self._native: _native.File | None = None
        self._upload: _native.Upload | None = None
        self._options = options
        self._hints = _native.Hints(**options)
        if mode not in _FLAGS:
            raise ValueError(f"the mode {mode!r} is not one of {', '.join(_FLAGS)}")
        if mode != "r" and _native.is_forked():
            raise forked()
        url = as_url(path)
        self._is_object = url is not None
        if url is not None:
            self._open_url(url, mode)
            return
        # Opening a pipe would wait for its other end.
        self._descriptor = os.open(path, _FLAGS[mode] | os.O_NONBLOCK, 0o666)
        os.set_blocking(self._descriptor, True)
        self._native = None if _native.is_forked() else _native.File(self._descriptor)

    def read(self, tensor: Any, offset: int = 0, **options: Unpack[Options]) -> int:
        """Fills `tensor` from `offset` on. Only the file's end makes the count of bytes short."""
        if _native.is_forked():
            return self._pread(locate(tensor).memory, 0, offset, None)
        return int(self._read(tensor, offset, options, is_blocking=True))

    def read_async(self, tensor: Any, offset: int = 0, **options: Unpack[Options]) -> Future[int]:
        """Starts a `read`."""
        return Future([self._read(tensor, offset, options, is_blocking=False)], int, is_write=False)

    def write(self, tensor: Any, offset: int = 0, **options: Unpack[Options]) -> int:
        """Writes all of `tensor` at `offset`, and returns the count of bytes."""
        return int(self._write(tensor, offset, options, is_blocking=True))

    def write_async(self, tensor: Any, offset: int = 0, **options: Unpack[Options]) -> Future[int]:
        """Starts a `write`."""
        return Future([self._write(tensor, offset, options, is_blocking=False)], int, is_write=True)

    def read_batch(
        self,
        tensor: Any,
        buffer_offsets: Any,
        file_offsets: Any,
        sizes: Any,
        **options: Unpack[Options],
    ) -> int:
        """Reads many ranges into `tensor`, and returns the count of bytes.

        The last three are arrays or lists of integers, and `sizes` may be one for all. A range
        that passes the file's end is an `EOFError`.
        """
        memory, stream = locate(tensor)
        ranges = _ranges(buffer_offsets, file_offsets, sizes)
        if _native.is_forked():
            return self._pread_each(memory, ranges)
        return int(
            self._engine().read(
                memory,
                ranges,
                Order(stream, is_blocking=True, hints=self._hints_for(options)),
                exact=True,
            )
        )

    def read_batch_async(
        self,
        tensor: Any,
        buffer_offsets: Any,
        file_offsets: Any,
        sizes: Any,
        **options: Unpack[Options],
    ) -> Future[int]:
        """Starts a `read_batch`. The arrays may be changed once this has returned."""
        memory, stream = locate(tensor)
        ranges = _ranges(buffer_offsets, file_offsets, sizes)
        request = self._engine().read(
            memory,
            ranges,
            Order(stream, is_blocking=False, hints=self._hints_for(options)),
            exact=True,
        )
        return Future([request], int, is_write=False)

    def write_batch(
        self,
        tensor: Any,
        buffer_offsets: Any,
        file_offsets: Any,
        sizes: Any,
        **options: Unpack[Options],
    ) -> int:
        """Writes many ranges of `tensor`, which are given as for `read_batch`."""
        memory, stream = locate(tensor)
        ranges = _ranges(buffer_offsets, file_offsets, sizes)
        return int(
            self._engine().write(
                memory, ranges, Order(stream, is_blocking=True, hints=self._hints_for(options))
            )
        )

    def write_batch_async(
        self,
        tensor: Any,
        buffer_offsets: Any,
        file_offsets: Any,
        sizes: Any,
        **options: Unpack[Options],
    ) -> Future[int]:
        """Starts a `write_batch`. The arrays may be changed once this has returned."""
        memory, stream = locate(tensor)
        ranges = _ranges(buffer_offsets, file_offsets, sizes)
        request = self._engine().write(
            memory, ranges, Order(stream, is_blocking=False, hints=self._hints_for(options))
        )
        return Future([request], int, is_write=True)

    def table(self, row_bytes: int, *, offset: int = 0, rows: int | None = None) -> Table:
        """The rows of `row_bytes` bytes that start at `offset`, to be read by their indices.

        Without `rows`, they are the rest of the file, which must then be whole rows.
        """
        row_bytes, offset = operator.index(row_bytes), operator.index(offset)
        if row_bytes <= 0 or offset < 0 or (rows is not None and rows < 0):
            raise ValueError(f"there is no table of {rows} rows of {row_bytes} bytes at {offset}")
        if rows is None:
            size = os.fstat(self.fileno()).st_size if _native.is_forked() else self._engine().size()
            rows, rest = divmod(size - offset, row_bytes)
            if rows < 0 or rest:
                whole = f"whole rows of {row_bytes} bytes from offset {offset} on"
                raise ValueError(f"the file has {size} bytes, which are not {whole}")
        native = None if _native.is_forked() else self._engine().table(offset, rows, row_bytes)
        read_in_fork = partial(
            self._pread_rows, range(offset, offset + rows * row_bytes, row_bytes)
        )
        return Table(native, rows, row_bytes, self._options, read_in_fork)

    def explain(
        self,
        tensor: Any,
        offset: int = 0,
        *,
        direction: Literal["read", "write"] = "read",
        **options: Unpack[Options],
    ) -> Explanation:
        """Says how a `read` or a `write` would be carried out now. Nothing is moved."""
        if direction not in ("read", "write"):
            raise ValueError(f'the direction {direction!r} is neither "read" nor "write"')
        memory, hints = locate(tensor).memory, self._hints_for(options)
        return Explanation(**self._engine().explain(memory, offset, direction == "write", hints))

    def sync(self) -> None:
        """Waits for the writes so far, and makes them durable."""
        if self._is_object:
            raise io.UnsupportedOperation("an object cannot be synced; closing it makes it durable")
        Future([self._engine().sync()], int, is_write=True).result()

    def fileno(self) -> int:
        """Its descriptor."""
        if self._is_object:
            raise io.UnsupportedOperation("an object has no file descriptor")
        if self._descriptor is None:
            raise ValueError("the file is closed")
        return self._descriptor

    def close(self) -> None:
        """Closes it. Transfers that are under way still end.

        An upload waits for them and is then published, or raises why it is not.
        """
        try:
            if self._upload is not None and self._native is not None:
                self._native = None
                self._upload.commit()
        finally:
            self._discard()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            self._discard()

    def __del__(self) -> None:
        self._discard()

    def _open_url(self, url: str, mode: str) -> None:
        if _native.is_forked():
            raise forked()
        if mode == "r":
            self._native = _native.File.of_url(url)
        elif mode == "w":
            self._upload = _native.Upload(url)
            self._native = self._upload.file()
        else:
            raise ValueError(f"a URL takes the mode 'r' or 'w', and not {mode!r}")

    def _discard(self) -> None:
        """Closes it, and aborts an upload that has not been published."""
        descriptor, self._descriptor = self._descriptor, None
        upload, self._upload = self._upload, None
        self._native = None
        if descriptor is not None:
            os.close(descriptor)
        if upload is not None:
            upload.abort()

    def _read(self, tensor: Any, offset: int, options: Options, *, is_blocking: bool) -> Any:
        memory, stream = locate(tensor)
        whole = _ranges(0, offset, memory.nbytes)
        return self._engine().read(
            memory, whole, Order(stream, is_blocking, self._hints_for(options)), exact=False
        )

    def _write(self, tensor: Any, offset: int, options: Options, *, is_blocking: bool) -> Any:
        memory, stream = locate(tensor)
        whole = _ranges(0, offset, memory.nbytes)
        return self._engine().write(
            memory, whole, Order(stream, is_blocking, self._hints_for(options))
        )

    def _hints_for(self, options: Options) -> _native.Hints:
        return _native.Hints(**(self._options | options)) if options else self._hints

    def _engine(self) -> _native.File:
        if _native.is_forked():
            raise forked()
        if self._native is None:
            raise ValueError("the file is closed")
        return self._native

    def _pread(self, memory: _native.Memory, start: int, offset: int, size: int | None) -> int:
        """Reads as a forked process must: with no engine, lock or driver of its parent's."""
        if memory.gpu is not None or self._is_object:
            raise forked()
        if not memory.is_writable:
            raise ValueError("the tensor is read-only")
        size = memory.nbytes if size is None else size
        if min(start, offset, size) < 0 or start + size > memory.nbytes:
            place = f"at offset {offset} of the file, and at {start} of a buffer of {memory.nbytes}"
            raise ValueError(f"a range is out of bounds: {size} bytes {place}")
        view = memoryview((ctypes.c_char * size).from_address(memory.address + start))
        done = 0
        while done < size and (count := os.preadv(self.fileno(), [view[done:]], offset + done)):
            done += count
        return done

    def _pread_rows(self, offsets: range, memory: _native.Memory, indices: list[int]) -> int:
        """Reads rows in a forked process. `offsets` has that of each row of the table."""
        if len(indices) * offsets.step != memory.nbytes:
            rows = f"{len(indices)} rows of {offsets.step}"
            raise ValueError(f"the tensor has {memory.nbytes} bytes, which is not {rows}")
        starts = range(0, memory.nbytes, offsets.step)
        chosen = [offsets[index] for index in indices]
        return self._pread_each(memory, _ranges(starts, chosen, offsets.step))

    def _pread_each(self, memory: _native.Memory, ranges: Ranges) -> int:
        starts, offsets, sizes = (values.tolist() for values in ranges)
        if len(sizes) == 1:
            sizes *= len(starts)
        if not len(starts) == len(offsets) == len(sizes):
            raise ValueError(f"the arrays' lengths differ: {[len(values) for values in ranges]}")
        for start, offset, size in zip(starts, offsets, sizes, strict=True):
            if self._pread(memory, start, offset, size) < size:
                raise EOFError(f"the file ends before the {size} bytes at offset {offset} do")
        return int(sum(sizes))
