"""A save that has steps in Python, on a thread of its own."""

import threading
from collections.abc import Callable

from ._exit import Reported, is_exiting


class BackgroundSave(Reported[None]):
    """Exit waits for it. Once exit has begun, it is made on the caller's thread."""

    def __init__(self, description: str, write: Callable[[], None]) -> None:
        super().__init__(description, is_write=True)
        if is_exiting():
            self._run(write)
            self._finish_unseen()
            return
        try:
            threading.Thread(target=self._run, args=(write,), name="hipfile-save").start()
        except RuntimeError:
            self._run(write)

    def wait(self) -> None:
        """Raises its failure, unless somebody has been given that."""
        if not self._is_seen:
            self.result()

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except BaseException as failure:  # noqa: BLE001 - the future carries it.
            self.set_exception(failure)
        else:
            self.set_result(None)
