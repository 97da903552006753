"""The plug-in for vLLM: a load format, and backends for KV files, sleep and weight transfer.

Each is named "hipfile".

vLLM calls `register` in each of its processes, whether or not they use us. So that imports nothing
of vLLM's, and we join each registry when vLLM itself imports it.
"""

import logging
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from . import stay_awake, urls

NAME = "hipfile"

# Under this name, vLLM's own settings apply to our messages.
logger = logging.getLogger("vllm.hipfile")


def _add_loader(registry: ModuleType) -> None:
    from .loader import HipfileLoader

    registry.register_model_loader(NAME)(HipfileLoader)


def _add_kv_backend(registry: ModuleType) -> None:
    registry.FSWorkerFactory.register_backend(NAME, f"{__name__}.kv", "HipfileWorker")


def _add_sleep_backend(registry: ModuleType) -> None:
    registry.SleepModeBackendFactory.register_backend(NAME, f"{__name__}.sleep", "HipfileBackend")


def _add_transfer_engines(registry: ModuleType) -> None:
    registry.WeightTransferEngineFactory.register_engine(
        NAME, f"{__name__}.follow", "HipfileEngine"
    )
    registry.WeightTransferTrainerFactory.register_engine(NAME, "hipfile_rs.vllm", "TrainerEngine")


_REGISTRIES: dict[str, Callable[[ModuleType], None]] = {
    "vllm.model_executor.model_loader": _add_loader,
    "vllm.v1.kv_offload.fs.factory": _add_kv_backend,
    "vllm.device_allocator.sleep_mode_backend": _add_sleep_backend,
    "vllm.distributed.weight_transfer.factory": _add_transfer_engines,
    "vllm.v1.worker.gpu_worker": stay_awake.undo_failed_sleeps,
    "vllm.config.vllm": lambda module: urls.allow_format(module, NAME),
    "vllm.transformers_utils.runai_utils": urls.supply_puller,
}


def _join(registry: ModuleType) -> None:
    try:
        _REGISTRIES[registry.__name__](registry)
    except Exception as cause:  # noqa: BLE001 - a vLLM that we do not fit must still run.
        logger.warning("hipfile does not fit this version's %s: %r", registry.__name__, cause)


class _Joiner:
    """An import hook that joins a registry as soon as its module has run."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _REGISTRIES:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or spec.loader is None:
            return None
        run = spec.loader.exec_module

        def run_and_join(module: ModuleType) -> None:
            run(module)
            _join(module)

        spec.loader.exec_module = run_and_join  # type: ignore[method-assign]
        return spec


def register() -> None:
    """The entry point. A second call does nothing."""
    if _Joiner in sys.meta_path:
        return
    imported = [sys.modules[name] for name in _REGISTRIES if name in sys.modules]
    sys.meta_path.insert(0, _Joiner)
    for registry in imported:
        _join(registry)
