"""How much memory a snapshot may take when the user has not said."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

# Where each version of control groups has a container's memory limit.
_LIMIT_FILES = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]


def check_sizes(**sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None and size < 0:
            raise ValueError(f"{name} is {size}, which is negative")


def default_device_bytes(device: Any) -> int:
    """Half of what a GPU has free. What PyTorch has cached for training does not count as free."""
    import torch

    free, _ = torch.cuda.mem_get_info(device)
    return int(free) // 2


def default_pinned_bytes() -> int:
    """This rank's share of a quarter of the host's available memory."""
    ranks_here = max(1, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    return min([_available_bytes(), *_container_limits()]) // 4 // ranks_here


def _available_bytes() -> int:
    with suppress(OSError):
        for line in Path("/proc/meminfo").read_text().splitlines():
            if line.startswith("MemAvailable:"):
                return int(line.split()[1]) * 1024
    return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _container_limits() -> list[int]:
    limits = []
    for path in _LIMIT_FILES:
        # A group with no limit has no such file, or has a word in it.
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return limits
