"""Work that is under way, and the ways to wait for it."""

import sys
import warnings
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import CancelledError, InvalidStateError
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar

from . import _notifier, _waiting
from ._exit import Reported, is_exiting
from ._native import Request, check_process, is_forked

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")


class Future(Reported[T], Coroutine[Any, Any, T]):
    """The result of work that runs in the background. Call `result`, or `await` it.

    It is a `concurrent.futures.Future`, and asyncio can also run it as a task. The work keeps its
    tensors alive, and runs on if this is dropped. At exit, writes are waited for and reads are
    cancelled. A failure that nobody has looked at becomes a warning, which no filter hides.

    Ctrl-C during a wait, and cancelling a task that awaits it, cancel the work. Each is raised once
    no byte can move. Any other exception from a signal's handler leaves a write running.
    """

    def __init__(
        self, request: Request, finish: Callable[[int], T], description: str = "a transfer"
    ) -> None:
        # It is let go, and its tensors with it, once somebody has the outcome.
        self._request: Request | None = request
        # This turns the count of bytes into the result.
        self._finish = finish
        self._is_cancelled = False
        self._steps_by_task: dict[Any, Generator[Any, None, T]] = {}
        super().__init__(description, is_write=request.is_write)
        try:
            _notifier.watch(request, self.done)
        except RuntimeError:
            _waiting.wait(request)
            self.done()
        if request.is_write and is_exiting():
            self._finish_unseen()

    def done(self) -> bool:
        """Whether the work has ended, so that no byte can move any more."""
        if is_forked():
            return True
        request = self._request
        if request is not None and request.is_finished() and not super().done():
            self._settle(request)
        return super().done()

    def running(self) -> bool:
        """Whether the work has yet to end."""
        return not self.done()

    def cancel(self) -> bool:
        """Withdraws what has not started. The work ends, as `CancelledError`, once the rest has.

        It does not wait for that, and returns whether it has happened already.
        """
        if (request := self._request) is not None:
            request.cancel()
        return self.cancelled()

    def cancelled(self) -> bool:
        """Whether the work has ended as `CancelledError`."""
        return self.done() and self._is_cancelled

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Waits as `result` does, and returns the failure or `None`. A cancellation is raised."""
        if is_forked():
            check_process()
        if (request := self._request) is not None and not _waiting.wait(request, timeout):
            raise TimeoutError(f"{self._description} has not ended after {timeout} s")
        self.done()
        self._request = None
        failure = super().exception()
        if isinstance(failure, CancelledError):
            raise failure
        return failure

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        """Has `fn` called with this future when it ends, or now if it has.

        It usually runs on a thread that all futures share, and must not block for long.
        """
        self.done()
        super().add_done_callback(fn)  # type: ignore[arg-type]

    def _settle(self, request: Request) -> None:
        """Several threads may come here at once, and the first one runs the callbacks."""
        with suppress(InvalidStateError):
            try:
                count = request.outcome()
            except Exception as failure:  # noqa: BLE001 - the future carries it.
                self._is_cancelled = isinstance(failure, CancelledError)
                # Its frames would keep this future from being dropped.
                self.set_exception(failure.with_traceback(None))
            else:
                self.set_result(self._finish(count))

    def __await__(self) -> Generator[Any, None, T]:
        return self._steps(None)

    def _steps(self, cancellation: BaseException | None) -> Generator[Any, None, T]:
        """Yields to the loop until the work has ended, whether or not its task is cancelled."""
        # Importing it takes longer than all of this package.
        import asyncio

        is_stopping = False
        while not self.done():
            # `asyncio.run` cancels every task when `sys.exit` is called, which must lose no write.
            is_spared = self._is_write and isinstance(sys.exception(), SystemExit)
            if cancellation is not None and not is_spared and not is_stopping:
                is_stopping = True
                self.cancel()
            try:
                yield from self._end_in(asyncio.get_running_loop()).__await__()
            except asyncio.CancelledError as thrown:
                cancellation = thrown
        if cancellation is None:
            return self.result()
        if self._is_write and self.cancelled():
            message = f"{self._description} has been cancelled with the task that awaited it"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        raise cancellation

    def _end_in(self, loop: "asyncio.AbstractEventLoop") -> "asyncio.Future[None]":
        end = loop.create_future()

        def set_ended() -> None:
            if not end.cancelled():
                end.set_result(None)

        def wake(_: object) -> None:
            # The loop may have been closed.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(set_ended)

        self.add_done_callback(wake)
        return end

    # A task that is cancelled before its first step only throws into its coroutine. Being that
    # coroutine is the one way to learn of it.

    def send(self, value: Any, /) -> Any:
        """For asyncio's tasks."""
        return self._step(None)

    def throw(self, thrown: Any, *_: Any) -> Any:
        """For asyncio's tasks."""
        return self._step(thrown)

    def close(self) -> None:
        """For asyncio's tasks. The work runs on."""

    def _step(self, thrown: BaseException | None) -> Any:
        task = sys.modules["asyncio"].current_task()
        steps = self._steps_by_task.pop(task, None)
        if steps is None:
            steps, thrown = self._steps(thrown), None
        awaited = next(steps) if thrown is None else steps.throw(thrown)
        self._steps_by_task[task] = steps
        return awaited
