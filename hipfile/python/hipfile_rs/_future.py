"""Work that is under way, and the ways to wait for it."""

import atexit
import os
import time
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from ._native import Request, is_forked

T = TypeVar("T")

# How often a wait lets Python handle its signals.
SIGNAL_INTERVAL_MS = 20


class Future(Generic[T]):
    """The result of work that runs in the background. Call `result`, or `await` it.

    The work keeps its tensors alive, and runs on if this is dropped. At exit, writes are waited
    for and reads are cancelled. A failure that nobody has looked at becomes a warning.
    """

    def __init__(
        self, requests: Sequence[Request], finish: Callable[[int], T], *, is_write: bool
    ) -> None:
        # `finish` turns the count of bytes into the result, once every request has succeeded.
        self._requests = tuple(requests)
        self._finish = finish
        self._is_write = is_write
        self._is_seen = False
        _keep(self)

    def done(self) -> bool:
        """Whether the work has ended, so that no byte can move any more."""
        return all(request.is_finished() for request in self._requests)

    def cancel(self) -> None:
        """Withdraws what has not started. The work ends, as `CancelledError`, once the rest has."""
        for request in self._requests:
            request.cancel()

    def result(self, timeout: float | None = None) -> T:
        """Waits, with the GIL released, and returns the result or raises the failure.

        After `timeout` seconds it raises `TimeoutError`, and the work runs on. Ctrl-C cancels the
        work, and is raised once no byte can move.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            count = self._wait(deadline)
        except BaseException:
            self._stop()
            raise
        if count is None:
            raise TimeoutError(f"the transfer has not ended after {timeout} s")
        self._forget()
        return self._finish(count)

    def __await__(self) -> Generator[Any, None, T]:
        """Waits in an asyncio loop. Cancelling the task cancels the work, and waits for that."""
        return self._await().__await__()

    async def _await(self) -> T:
        # Importing it takes longer than all of this package.
        import asyncio

        loop = asyncio.get_running_loop()
        has_news = asyncio.Event()
        eventfd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

        def on_signal() -> None:
            os.eventfd_read(eventfd)
            has_news.set()

        try:
            loop.add_reader(eventfd, on_signal)
            for request in self._requests:
                request.signal(eventfd)
            while not self.done():
                await has_news.wait()
                has_news.clear()
        except BaseException:
            self._stop()
            raise
        finally:
            loop.remove_reader(eventfd)
            os.close(eventfd)
        return self.result()

    def _bytes_done(self) -> int:
        """The bytes that a model's load has read so far."""
        return sum(request.bytes_done() for request in self._requests)

    def _wait(self, deadline: float | None) -> int | None:
        """The count of bytes, or `None` at the deadline."""
        total = 0
        for request in self._requests:
            while (count := request.wait(_next_wait_ms(deadline))) is None:
                if deadline is not None and time.monotonic() >= deadline:
                    return None
            total += count
        return total

    def _stop(self) -> None:
        """Cancels the work and waits for its end, whatever signals come meanwhile."""
        while not self.done():
            with suppress(KeyboardInterrupt):
                self.cancel()
                for request in self._requests:
                    with suppress(Exception):
                        request.wait(SIGNAL_INTERVAL_MS)
        self._forget()

    def _forget(self) -> None:
        self._is_seen = True
        _unfinished.pop(self, None)

    def __del__(self) -> None:
        if not self._is_seen and self.done() and not is_forked():
            _warn_of_failure(self)


def _next_wait_ms(deadline: float | None) -> int:
    if deadline is None:
        return SIGNAL_INTERVAL_MS
    return int(min(SIGNAL_INTERVAL_MS, max(0.0, 1000 * (deadline - time.monotonic()))))


def _warn_of_failure(future: Future[Any]) -> None:
    from concurrent.futures import CancelledError

    try:
        future._wait(None)
    except CancelledError:
        pass
    except Exception as failure:  # noqa: BLE001 - there is no caller to raise it to.
        message = f"a transfer that nobody waited for has failed: {failure}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    future._forget()


# The futures that may be unfinished, oldest first. Being here keeps their work from being dropped.
_unfinished: dict[Future[Any], None] = {}


def _keep(future: Future[Any]) -> None:
    """Adds a future, and looks at the two oldest, which is enough to let go of all in time."""
    for _ in range(2):
        # Another thread may change the dictionary meanwhile, and the next call then makes up for it.
        with suppress(StopIteration, RuntimeError, KeyError):
            oldest = next(iter(_unfinished))
            del _unfinished[oldest]
            if not oldest.done():
                _unfinished[oldest] = None
    _unfinished[future] = None


@atexit.register
def _finish_all() -> None:
    for future in [] if is_forked() else list(_unfinished):
        if future._is_write:
            _warn_of_failure(future)
        else:
            future._stop()
