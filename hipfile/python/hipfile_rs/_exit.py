"""Makes sure that each write ends before the interpreter does, and that no failure goes unseen."""

import atexit
import concurrent.futures
import os
import sys
import threading
import warnings
import weakref
from contextlib import suppress
from typing import Any, TypeVar

from ._native import is_forked

T = TypeVar("T")

# The futures that nobody has asked for their outcome, by their identities.
_unseen: dict[int, weakref.ref["Reported[Any]"]] = {}

# It is held while callbacks run, since one of them may start another write.
running_callbacks = threading.RLock()

_is_exiting = False


def report(message: str) -> None:
    """Shows a `RuntimeWarning` past any filter, since many programs turn all warnings off."""
    warnings.showwarning(RuntimeWarning(message), RuntimeWarning, "hipfile_rs", 0)


def is_exiting() -> bool:
    """Whether the hook has run, so that nothing later would wait for a write that starts now."""
    return _is_exiting or sys.is_finalizing()


class Reported(concurrent.futures.Future[T]):
    """A future whose failure is reported if nobody has asked for it by its drop, or by exit."""

    # A signal's handler may raise before it has been set up.
    _is_seen = True

    def __init__(self, description: str, *, is_write: bool) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._description = description
        self._is_write = is_write
        self._is_seen = False
        _unseen[id(self)] = weakref.ref(self)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Waits as `result` does, and returns the failure or `None`."""
        failure = super().exception(timeout)
        self._is_seen = True
        return failure

    def result(self, timeout: float | None = None) -> T:
        """Waits, with the GIL released, and returns the result or raises the failure.

        After `timeout` seconds it raises `TimeoutError`, and the work runs on.
        """
        self.exception(timeout)
        return super().result()

    def _finish_unseen(self) -> None:
        """Waits for the end, even past a further `sys.exit`, and reports a failure."""
        while not self._is_seen:
            try:
                if (failure := self.exception()) is not None:
                    report(f"{self._description} has failed, and nobody has looked: {failure}")
                return
            except concurrent.futures.CancelledError:
                return
            except SystemExit:
                continue
            except BaseException as interruption:  # noqa: BLE001 - a signal's handler has raised it.
                self._is_seen = True
                report(
                    f"{self._description} may be lost: {interruption!r} has ended the wait for it"
                )

    def __del__(self) -> None:
        _unseen.pop(id(self), None)
        if not self._is_seen and not is_forked() and (self._is_write or self.done()):
            self._finish_unseen()


def _still_unseen() -> list[Reported[Any]]:
    futures = [] if is_forked() else [reference() for reference in list(_unseen.values())]
    return [future for future in futures if future is not None and not future._is_seen]


def _finish_writes() -> None:
    """Reads run on, since other threads and `atexit` handlers may yet wait for them."""
    global _is_exiting
    _is_exiting = True
    for future in _still_unseen():
        if future._is_write or future.done():
            future._finish_unseen()
    if not is_forked():
        with suppress(KeyboardInterrupt), running_callbacks:
            pass


class _AfterAllHandlers:
    """`atexit` drops its handlers once it has called them all, even one that came too late to run."""

    def __init__(self) -> None:
        self._process = os.getpid()

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        # A child of `multiprocessing` drops its parent's handlers when it starts.
        if os.getpid() == self._process:
            _finish_writes()
            for future in _still_unseen():
                future.cancel()
            for future in _still_unseen():
                future._finish_unseen()


atexit.register(_AfterAllHandlers())

try:
    # Unlike `atexit`'s, these hooks also run in the children of `multiprocessing`.
    threading._register_atexit(_finish_writes)  # type: ignore[attr-defined]
except RuntimeError:
    _is_exiting = True
