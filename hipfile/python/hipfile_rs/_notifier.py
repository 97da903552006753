"""One thread that calls a function when each request ends. It stops when it has none to watch."""

import select
import threading
from collections.abc import Callable
from itertools import count

from ._exit import running_callbacks
from ._native import Inbox, Request

# It stays this long for more, since starting a thread costs as much as a small read.
_IDLE_MS = 500

_keys = count()
_watched: dict[int, Callable[[], object]] = {}

# It guards the next one. A signal's handler may start a request while its thread holds it.
_lock = threading.RLock()
# That of the thread, while there is one.
_inbox: Inbox | None = None


def watch(request: Request, on_end: Callable[[], object]) -> None:
    """Raises `RuntimeError` if no thread can be started, as late in the interpreter's exit."""
    global _inbox
    with _lock:
        if _inbox is None:
            inbox = Inbox()
            threading.Thread(target=_run, args=(inbox,), name="hipfile-notify", daemon=True).start()
            _inbox = inbox
        key = next(_keys)
        _watched[key] = on_end
        request.announce(_inbox, key)


def _run(inbox: Inbox) -> None:
    global _inbox
    # It sleeps in Python's own call, where the interpreter's exit can end a daemon thread safely.
    poll = select.poll()
    poll.register(inbox, select.POLLIN)
    while True:
        if poll.poll(_IDLE_MS):
            with running_callbacks:
                for key in inbox.take():
                    _watched.pop(key)()
            continue
        with _lock:
            if not _watched:
                _inbox = None
                return
