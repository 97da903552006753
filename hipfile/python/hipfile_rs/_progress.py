"""Waiting for a load's requests, with or without a progress bar."""

from typing import Any, Self

from . import _waiting
from ._native import Request

REDRAW_SECONDS = 0.1


class Requests:
    """One load's requests. Leaving the block cancels those that remain, and waits for their end."""

    def __init__(self, total_bytes: int, *, progress: bool) -> None:
        self._unfinished: dict[Request, None] = {}
        self._finished_bytes = 0
        self._bar = _bar(total_bytes) if progress else None

    def add(self, request: Request) -> Request:
        self._unfinished[request] = None
        return request

    def wait(self, request: Request) -> None:
        while self._bar is not None and not _waiting.wait(request, REDRAW_SECONDS):
            self._draw()
        self._finished_bytes += _waiting.finish(request)
        del self._unfinished[request]
        self._draw()

    def wait_for_all(self) -> None:
        for request in list(self._unfinished):
            self.wait(request)

    def _draw(self) -> None:
        if self._bar is not None:
            under_way = sum(request.bytes_done() for request in self._unfinished)
            self._bar.update(self._finished_bytes + under_way - self._bar.n)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for request in self._unfinished:
            request.cancel()
        for request in self._unfinished:
            _waiting.stop(request)
        self._unfinished.clear()
        if self._bar is not None:
            self._bar.close()


def _bar(total_bytes: int) -> Any:
    try:
        from tqdm.auto import tqdm
    except ImportError as missing:
        raise ImportError("a progress bar needs the package tqdm") from missing
    return tqdm(desc="Loading", total=total_bytes, unit="B", unit_scale=True)
