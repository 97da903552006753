"""Waiting for a load's requests, with or without a progress bar."""

from typing import Any, Self

from ._future import Future

REDRAW_SECONDS = 0.1


class Requests:
    """One load's requests. Leaving the block cancels those that remain, and waits for their end."""

    def __init__(self, total_bytes: int, *, progress: bool) -> None:
        self._unfinished: dict[Future[int], None] = {}
        self._finished_bytes = 0
        self._bar = _bar(total_bytes) if progress else None

    def add(self, future: Future[int]) -> Future[int]:
        self._unfinished[future] = None
        return future

    def wait(self, future: Future[int]) -> None:
        while self._bar is not None and not future.done():
            try:
                future.result(REDRAW_SECONDS)
            except TimeoutError:
                self._draw()
        self._finished_bytes += future.result()
        del self._unfinished[future]
        self._draw()

    def wait_for_all(self) -> None:
        for future in list(self._unfinished):
            self.wait(future)

    def _draw(self) -> None:
        if self._bar is not None:
            under_way = sum(future._bytes_done() for future in self._unfinished)
            self._bar.update(self._finished_bytes + under_way - self._bar.n)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for future in self._unfinished:
            future.cancel()
        for future in self._unfinished:
            future._stop()
        self._unfinished.clear()
        if self._bar is not None:
            self._bar.close()


def _bar(total_bytes: int) -> Any:
    try:
        from tqdm.auto import tqdm
    except ImportError as missing:
        raise ImportError("a progress bar needs the package tqdm") from missing
    return tqdm(desc="Loading", total=total_bytes, unit="B", unit_scale=True)
