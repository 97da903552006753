"""Waiting for a request on the caller's thread, while Python handles its signals."""

import time
from contextlib import suppress

from ._native import Request

# How often a wait lets Python handle its signals.
_SIGNAL_INTERVAL_MS = 20


def wait(request: Request, timeout: float | None = None) -> bool:
    """Whether the request has ended in time.

    An exception from a signal's handler stops a read, and is raised once no byte can move. Only
    Ctrl-C stops a write: a job that is pre-empted calls `sys.exit`, and still wants its checkpoint.
    """
    deadline = None if timeout is None else time.monotonic() + timeout
    try:
        while not request.wait(_next_wait_ms(deadline)):
            if deadline is not None and time.monotonic() >= deadline:
                return False
    except BaseException as interruption:
        if isinstance(interruption, KeyboardInterrupt) or not request.is_write:
            stop(request)
        raise
    return True


def finish(request: Request) -> int:
    """Waits, and returns the count of bytes or raises the failure."""
    wait(request)
    return request.outcome()


def stop(request: Request) -> None:
    """Cancels the request and waits for its end, however often Ctrl-C comes meanwhile."""
    while not request.is_finished():
        with suppress(KeyboardInterrupt):
            request.cancel()
            request.wait(_SIGNAL_INTERVAL_MS)


def _next_wait_ms(deadline: float | None) -> int:
    if deadline is None:
        return _SIGNAL_INTERVAL_MS
    return int(min(_SIGNAL_INTERVAL_MS, max(0.0, 1000 * (deadline - time.monotonic()))))
