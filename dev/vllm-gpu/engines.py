"""The engines, each in a process of its own."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import inside

WORK = Path(os.environ["WORK_FOLDER"])
TIMEOUT_SECONDS = 200

# Engines that start together cannot size their caches from the free memory.
_FIXED = {"kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.05}
_EAGER = {"enforce_eager": True}
_GRAPHS = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
_SLEEPS = {"enable_sleep_mode": True}
_OURS = {"load_format": "hipfile", "weight_transfer_config": {"backend": "hipfile"}}
_OUR_SLEEP = _SLEEPS | {"sleep_mode_backend": "hipfile"}
_SPARSE_DISK = {"weight_transfer_config": {"backend": "sparse_disk"}}
_PLANS = {"model_loader_extra_config": {"plan": True}}
_OFFLOADS = {
    "kv_connector": "OffloadingConnector",
    "kv_role": "kv_both",
    "kv_load_failure_policy": "recompute",
    "kv_connector_extra_config": {
        "spec_name": "FSOffloadingSpec",
        "fs_backend": "hipfile",
        "root_dir": str(WORK / "kv"),
    },
}

# An engine's name starts with its model's.
TOGETHER: dict[str, dict[str, Any]] = {
    "dense-stock": _FIXED | _GRAPHS | _SLEEPS | _SPARSE_DISK,
    "dense-ours": _FIXED | _GRAPHS | _OURS | _OUR_SLEEP,
    "experts-stock": _FIXED | _EAGER,
    "experts-ours": _FIXED | _EAGER | _OURS,
    "fp8-stock": _FIXED | _EAGER,
    "fp8-ours": _FIXED | _EAGER | _OURS | _PLANS,
}
# It has vLLM's default kind of KV cache.
ALONE: dict[str, dict[str, Any]] = {
    "dense-kv": _EAGER
    | _OURS
    | _OUR_SLEEP
    | {"gpu_memory_utilization": 0.15, "kv_transfer_config": _OFFLOADS},
}


class Engine:
    """Call it with a function, which then runs in its process."""

    def __init__(self, name: str) -> None:
        self.folder = WORK / name.partition("-")[0]
        self._name = name
        self._process = ProcessPoolExecutor(1, get_context("spawn"))
        self._started: Future[None] = self._process.submit(inside.prepare, name)

    def start(self) -> Future[None]:
        self._started = self._process.submit(
            inside.start, self.folder, (TOGETHER | ALONE)[self._name]
        )
        return self._started

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._started.result(0)
        return self._process.submit(inside.watched, function, *args, **kwargs).result(
            TIMEOUT_SECONDS
        )
