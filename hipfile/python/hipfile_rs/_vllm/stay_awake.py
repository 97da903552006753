"""Keeps a worker whole if its sleep fails.

vLLM gives up the KV cache's memory before it calls a backend, and would later serve without it.
"""

import functools
from types import ModuleType
from typing import Any


class StillAwakeError(RuntimeError):
    """The backend has given up no memory."""


def undo_failed_sleeps(gpu_worker: ModuleType) -> None:
    stock = gpu_worker.Worker.sleep

    @functools.wraps(stock)
    def sleep(worker: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return stock(worker, *args, **kwargs)
        except StillAwakeError:
            worker.wake_up()
            raise

    gpu_worker.Worker.sleep = sleep
