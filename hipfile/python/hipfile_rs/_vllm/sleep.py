"""`--sleep-mode-backend hipfile`. What vLLM would keep in pinned memory goes to a file."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.device_allocator import discardable_allocations
from vllm.device_allocator.sleep_mode_backend import CuMemBackend
from vllm.platforms import current_platform

from .. import _native
from .._frameworks import Torch
from .._url import local_only
from . import logger
from .ranks import together
from .stay_awake import StillAwakeError

# vLLM's tags for the allocations whose contents outlive a sleep.
KEPT_TAGS = ("weights", "runtime", "cudagraph")


class HipfileBackend(CuMemBackend):  # type: ignore[misc]
    """vLLM's allocator gives memory up and takes it back. We keep the contents meanwhile."""

    def __init__(self) -> None:
        self._gpu = Torch(current_platform.device_type).gpu
        self._swap: _native.Swap | None = None
        # The allocations that only the file has the contents of, by their index in it.
        self._swapped: dict[int, Any] = {}

    def suspend(self, discardable: Collection[int] = ()) -> None:
        if self._swapped:
            raise RuntimeError("a part of the model is asleep, so it must be woken first")
        allocator = self._get_allocator()
        discarded = discardable_allocations(allocator.allocator_and_pools, discardable)
        kept = [
            allocation
            for address, allocation in allocator.pointer_to_data.items()
            if allocation.tag in KEPT_TAGS and not allocation.is_asleep and address not in discarded
        ]
        try:
            together(lambda: self._write(kept))
        except Exception as cause:
            raise StillAwakeError(f"the model stays awake: {cause}") from cause
        self._swapped = dict(enumerate(kept))
        allocator.sleep(())

    def _write(self, allocations: list[Any]) -> None:
        if self._swap is None:
            setting = os.environ.get("HIPFILE_SLEEP_FOLDER") or envs.VLLM_CACHE_ROOT
            folder = Path(local_only(setting, "HIPFILE_SLEEP_FOLDER"))
            folder.mkdir(parents=True, exist_ok=True)
            self._swap = _native.Swap(folder, self._gpu)
        memories = [self._memory_of(allocation) for allocation in allocations]
        written = self._swap.write(memories)
        total = sum(memory.nbytes for memory in memories)
        logger.info("hipfile keeps %.2f GB in a file, and wrote %.2f", total / 1e9, written / 1e9)

    def resume(self, tags: list[str] | None = None) -> None:
        super().resume(tags)
        # An allocation may have been freed meanwhile, and its address may be another's by now.
        living = set(map(id, self._get_allocator().pointer_to_data.values()))
        swapped = {index: it for index, it in self._swapped.items() if id(it) in living}
        awake = [(index, self._memory_of(it)) for index, it in swapped.items() if not it.is_asleep]
        if self._swap is not None:
            self._swap.read(awake)
        # After a failed read they all stay listed, so that the next call reads them again.
        self._swapped = {index: it for index, it in swapped.items() if it.is_asleep}

    def _memory_of(self, allocation: Any) -> _native.Memory:
        _, size, address, _ = allocation.handle
        return _native.Memory(address, size, self._gpu, None)
