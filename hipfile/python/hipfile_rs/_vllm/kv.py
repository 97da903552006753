"""The file backend for vLLM's KV offload. A job is one request, whatever its number of files."""

import os
from collections.abc import Callable
from concurrent.futures import Future as ThreadFuture
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from operator import attrgetter
from time import monotonic
from typing import Any, Literal

import torch
from vllm.v1.kv_offload.fs.worker import FSOffloadingWorker

from .._future import Future
from .._raw import transfer_raw
from .._url import local_only

# Each path, with vLLM's `FileOp` for each of its ranges.
Files = list[tuple[str, list[Any]]]

_range_of = attrgetter("device_ptr", "size_bytes", "file_offset")


class _Store:
    """A store that another thread starts."""

    def __init__(self, started: ThreadFuture[Future[int]]) -> None:
        self._started = started

    def done(self) -> bool:
        if not self._started.done():
            return False
        return self._started.exception() is not None or self._started.result().done()

    def result(self, timeout: float | None = None) -> int:
        began = monotonic()
        transfer = self._started.result(timeout)
        return transfer.result(None if timeout is None else timeout - (monotonic() - began))


class _Load:
    """A load. A file that is short or fails its checksum is removed, so that it is a miss from then on."""

    def __init__(self, files: Files, read: Callable[[Files], Future[int]]) -> None:
        self._files = files
        self._read = read
        self._transfer = read(files)

    def done(self) -> bool:
        return self._transfer.done()

    def result(self, timeout: float | None = None) -> int:
        if self._transfer.exception(timeout) is not None:
            self._remove_damaged()
        return self._transfer.result()

    def _remove_damaged(self) -> None:
        """A failure names only its first file, and stores would never replace the others."""
        files, self._files = self._files, []
        for path, alone in [(path, self._read([(path, ops)])) for path, ops in files]:
            if hasattr(alone.exception(), "_is_damage"):
                with suppress(OSError):
                    os.unlink(path)


class HipfileWorker(FSOffloadingWorker):  # type: ignore[misc]
    """Moves KV blocks between any device and any mount. Its files are those of vLLM's backend."""

    def __init__(
        self,
        file_mapper: Any,
        blocks_per_file: int,
        device: torch.device,
        root_dir: str = "",
        **_unused: Any,
    ) -> None:
        local_only(root_dir, "the KV backend")
        super().__init__(file_mapper=file_mapper, blocks_per_file=blocks_per_file)
        self._device = device
        self._is_on_gpu = device.type != "cpu"
        # This opens the device, so that one that we cannot use fails at start-up.
        transfer_raw("read", [], device=device).result()
        self._store_starter = ThreadPoolExecutor(1, "hipfile-kv", self._enter_device)

    def submit_io(self, file_ops: Files, is_store: bool, ready_event: Any) -> list[_Load | _Store]:
        if is_store:
            return [_Store(self._store_starter.submit(self._start_store, file_ops, ready_event))]
        return [_Load(file_ops, lambda files: self._start("read", files, ready_event))]

    def shutdown_dispatch(self) -> None:
        self._store_starter.shutdown()

    def _enter_device(self) -> None:
        # Otherwise freeing an event on this thread could open a context on GPU 0.
        if self._is_on_gpu:
            torch.cuda.set_device(self._device)

    def _start_store(self, files: Files, ready_event: Any) -> Future[int]:
        # vLLM may store only the last block under the name of a whole file, which must not replace
        # that. Looking can take a network mount milliseconds, so vLLM's thread does not do it.
        missing = [(path, ops) for path, ops in files if not os.path.exists(path)]
        return self._start("write", missing, ready_event)

    def _start(
        self, direction: Literal["read", "write"], files: Files, ready_event: Any
    ) -> Future[int]:
        ranges = [(path, map(_range_of, ops)) for path, ops in files]
        # On the CPU, the work before it has already ended and the event is a stand-in.
        after = ready_event if self._is_on_gpu else None
        return transfer_raw(direction, ranges, device=self._device, after=after, checksums=True)
