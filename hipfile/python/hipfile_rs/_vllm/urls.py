"""Lets vLLM take `s3://`, `gs://` and `az://` models with our load format.

For such a model, vLLM copies the small files to a folder with Run:ai's streamer, and keeps the URL
as `model_weights`. It then refuses every load format but a few of its own.
"""

import functools
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def allow_format(config_module: ModuleType, load_format: str) -> None:
    """Hides the URL from vLLM's check of the format, when the format is ours."""
    stock = config_module.VllmConfig.try_verify_and_update_config

    @functools.wraps(stock)
    def verify(config: Any) -> Any:
        url = getattr(config.model_config, "model_weights", "")
        if not url or config.load_config.load_format != load_format:
            return stock(config)
        config.model_config.model_weights = ""
        try:
            return stock(config)
        finally:
            config.model_config.model_weights = url

    config_module.VllmConfig.try_verify_and_update_config = verify


def supply_puller(runai_utils: ModuleType) -> None:
    """Copies the small files ourselves, where vLLM could only say that the streamer is missing."""
    if find_spec("runai_model_streamer") is None:
        from .pull import pull_in_child

        vars(runai_utils)["runai_pull_files"] = pull_in_child
