"""An open file, and transfers between it and tensors."""

import io
import operator
import os
import warnings
from functools import partial
from types import TracebackType
from typing import Any, Literal, Self, Unpack

from . import _native
from ._exit import report
from ._future import Future
from ._integers import Ranges
from ._memory import locate, locate_target
from ._options import Explanation, Options
from ._table import Order, Table, read_rows_plain
from ._url import Location, absolute, as_url, shown

_FLAGS = {
    "r": os.O_RDONLY,
    "r+": os.O_RDWR,
    "w": os.O_RDWR | os.O_CREAT | os.O_TRUNC,
    "x": os.O_RDWR | os.O_CREAT | os.O_EXCL,
}


class _Omitted(int):
    """An offset that the caller has not given."""


_START = _Omitted(0)


class File:
    """A file whose bytes go to and from tensors. Offsets and sizes are in bytes.

    The modes are those of `open`, except that "w" and "x" can read too. Each transfer has a form
    that blocks, and one that ends in `_async` and gives a `Future`. Until that has ended, leave
    the tensor's bytes alone. The keywords `cache` and `priority` are those of `Options`.

    A file has no position: with no offset, each call starts at 0. So a second such read or write
    is a warning, since it may come from code that takes this for a file of `open`'s.

    Unpickling opens the same path again, and never empties the file.

    A URL takes two modes. With "r", reads see the version that was opened, or fail. With "w", the
    writes are one upload, and must go from offset 0 to the end in order. `close` publishes it
    whole, unless a write has raised or failed. Then it is aborted, as it is by an exception that
    leaves the `with` block, or by dropping the file.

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
        # What `close` raises in place of publishing the upload.
        self._refusal: Exception | None = None
        self._options = options
        self._calls_without_offset: set[str] = set()
        self._hints = _native.Hints(**options)
        if mode not in _FLAGS:
            raise ValueError(f"the mode {mode!r} is not one of {', '.join(_FLAGS)}")
        if mode != "r":
            _native.check_process()
        url = as_url(path)
        self._is_object = url is not None
        self._location: Location = absolute(path)
        self._is_writable = mode != "r"
        if url is not None:
            self._open_url(url, mode)
            return
        # Opening a pipe would wait for its other end.
        self._descriptor = os.open(path, _FLAGS[mode] | os.O_NONBLOCK, 0o666)
        os.set_blocking(self._descriptor, True)
        self._native = _native.File(self._descriptor)

    @property
    def size(self) -> int:
        """Its length in bytes, after the writes so far."""
        return os.fstat(self.fileno()).st_size if _native.is_forked() else self._engine().size()

    def read(self, tensor: Any, offset: int = _START, **options: Unpack[Options]) -> int:
        """Fills `tensor` from `offset` on. Only the file's end makes the count of bytes short."""
        return int(self._read(tensor, offset, options, is_blocking=True))

    def read_async(
        self, tensor: Any, offset: int = _START, **options: Unpack[Options]
    ) -> Future[int]:
        """Starts a `read`."""
        return Future(self._read(tensor, offset, options, is_blocking=False), int)

    def write(self, tensor: Any, offset: int = _START, **options: Unpack[Options]) -> int:
        """Writes all of `tensor` at `offset`, and returns the count of bytes."""
        return int(self._write(tensor, offset, options, is_blocking=True))

    def write_async(
        self, tensor: Any, offset: int = _START, **options: Unpack[Options]
    ) -> Future[int]:
        """Starts a `write`."""
        return Future(self._write(tensor, offset, options, is_blocking=False), int)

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
        ranges = Ranges(buffer_offsets, file_offsets, sizes)
        return int(self._read(tensor, ranges, options, is_blocking=True))

    def read_batch_async(
        self,
        tensor: Any,
        buffer_offsets: Any,
        file_offsets: Any,
        sizes: Any,
        **options: Unpack[Options],
    ) -> Future[int]:
        """Starts a `read_batch`. The arrays may be changed once this has returned."""
        ranges = Ranges(buffer_offsets, file_offsets, sizes)
        return Future(self._read(tensor, ranges, options, is_blocking=False), int)

    def write_batch(
        self,
        tensor: Any,
        buffer_offsets: Any,
        file_offsets: Any,
        sizes: Any,
        **options: Unpack[Options],
    ) -> int:
        """Writes many ranges of `tensor`, which are given as for `read_batch`."""
        ranges = Ranges(buffer_offsets, file_offsets, sizes)
        return int(self._write(tensor, ranges, options, is_blocking=True))

    def write_batch_async(
        self,
        tensor: Any,
        buffer_offsets: Any,
        file_offsets: Any,
        sizes: Any,
        **options: Unpack[Options],
    ) -> Future[int]:
        """Starts a `write_batch`. The arrays may be changed once this has returned."""
        ranges = Ranges(buffer_offsets, file_offsets, sizes)
        return Future(self._write(tensor, ranges, options, is_blocking=False), int)

    def table(self, row_bytes: int, *, offset: int = 0, rows: int | None = None) -> Table:
        """The rows of `row_bytes` bytes that start at `offset`, to be read by their indices.

        Without `rows`, they are the rest of the file, which must then be whole rows.
        """
        row_bytes, offset = operator.index(row_bytes), operator.index(offset)
        if row_bytes <= 0 or offset < 0 or (rows is not None and rows < 0):
            raise ValueError(f"there is no table of {rows} rows of {row_bytes} bytes at {offset}")
        if rows is None:
            size = self.size
            rows, rest = divmod(size - offset, row_bytes)
            if rows < 0 or rest:
                whole = f"whole rows of {row_bytes} bytes from offset {offset} on"
                raise ValueError(f"the file has {size} bytes, which are not {whole}")
        file = self._engine()
        native = file.table(offset, rows, row_bytes)
        offsets = range(offset, offset + rows * row_bytes, row_bytes)
        read_in_fork = partial(read_rows_plain, file, offsets)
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
        Future(self._engine().sync(), int).result()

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
                if self._refusal is not None:
                    raise self._refusal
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

    def __reduce__(self) -> tuple[Any, ...]:
        self._engine()
        if self._upload is not None:
            raise TypeError("an upload cannot be pickled, since only its own process can finish it")
        return partial(type(self), **self._options), (
            self._location,
            "r+" if self._is_writable else "r",
        )

    def __del__(self) -> None:
        if self._upload is not None and not _native.is_forked():
            report(f"the upload to {shown(self._location)} is lost, since nobody has closed it")
        self._discard()

    def _open_url(self, url: str, mode: str) -> None:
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

    def _read(
        self, tensor: Any, place: int | Ranges, options: Options, *, is_blocking: bool
    ) -> Any:
        memory, stream = locate_target(tensor)
        self._warn_of_position("read", place)
        ranges, exact = _ranges(place, memory), isinstance(place, Ranges)
        if is_blocking and _native.is_forked():
            return self._engine().read_plain(memory, ranges, exact)
        order = Order(stream, is_blocking, self._hints_for(options))
        return self._engine().read(memory, ranges, order, exact)

    def _write(
        self, tensor: Any, place: int | Ranges, options: Options, *, is_blocking: bool
    ) -> Any:
        try:
            memory, stream = locate(tensor)
            self._warn_of_position("write", place)
            order = Order(stream, is_blocking, self._hints_for(options))
            return self._engine().write(memory, _ranges(place, memory), order)
        except BaseException as cause:
            # The upload itself knows only of the writes that have reached it.
            self._refusal = self._refusal or _refusal(cause)
            raise

    def _warn_of_position(self, call: str, place: int | Ranges) -> None:
        if place is not _START:
            return
        if call in self._calls_without_offset:
            message = (
                f"a File has no position, so this {call} starts at 0 as the last one did;"
                " give an offset, even if it is 0"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        self._calls_without_offset.add(call)

    def _hints_for(self, options: Options) -> _native.Hints:
        return _native.Hints(**(self._options | options)) if options else self._hints

    def _engine(self) -> _native.File:
        if self._native is None:
            raise ValueError("the file is closed")
        return self._native


def _ranges(place: int | Ranges, memory: _native.Memory) -> Ranges:
    """A batch's ranges, or the one range that has all of `memory` at an offset."""
    return (place if isinstance(place, Ranges) else Ranges(0, place, memory.nbytes)).converted()


def _refusal(cause: BaseException) -> Exception:
    """It has no traceback, which would keep the file from being dropped."""
    reason = f"the upload is not published, because a write has failed: {cause!r}"
    return OSError(cause.errno, reason) if isinstance(cause, OSError) else ValueError(reason)
