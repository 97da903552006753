"""`--load-format hipfile`. It picks the same files as vLLM's default format does."""

import copy
import math
import time
from collections.abc import Container
from functools import partial
from typing import Any

import torch
from vllm.model_executor.model_loader import default_loader, weight_utils
from vllm.platforms import current_platform

from .._load import load_together
from .._model import Model, open_models
from .._url import as_url, shown
from . import logger, remote
from .whole import Shard, Weights, read_whole

# vLLM traces a tensor in 0.6 ms. Meanwhile each of a node's eight ranks could read this much.
TRACE_COST_BYTES = 4 << 20


def _is_plan_faster(model: Any, shards: list[Shard]) -> bool:
    """Whether the bytes that this rank need not read make up for the trace."""
    tensors = [info for shard in shards for info in shard.tensors.values()]
    stored = sum(math.prod(info.shape) for info in tensors)
    kept = sum(parameter.numel() for parameter in model.parameters())
    spared_bytes = sum(info.nbytes for info in tensors) * (1 - kept / max(stored, 1))
    is_remote = any(as_url(info.path) for info in tensors[:1])
    return bool(spared_bytes > (0 if is_remote else TRACE_COST_BYTES * len(tensors)))


class HipfileLoader(default_loader.DefaultModelLoader):  # type: ignore[misc]
    """Reads a rank's slices straight into its parameters by a plan, or whole tensors if that is faster.

    `--model-loader-extra-config '{"plan": true}'` or `false` makes that choice for it.
    """

    def __init__(self, load_config: Any) -> None:
        extra_config = dict(load_config.model_loader_extra_config)
        self._wants_plan = extra_config.pop("plan", None)
        if not isinstance(self._wants_plan, bool | None):
            raise ValueError(f"plan must be true or false, and is {self._wants_plan!r}")  # noqa: TRY004
        # vLLM's loader refuses a format or an option that it does not know.
        load_config = copy.copy(load_config)
        load_config.load_format = "auto"
        load_config.model_loader_extra_config = extra_config
        super().__init__(load_config)
        # The URL of a model's weights, by the folder that has its configuration.
        self._urls: dict[str, str | None] = {}

    def download_model(self, model_config: Any) -> None:
        self._note_url(model_config)
        if self._url_of(model_config.model) is None:
            super().download_model(model_config)

    def get_all_weights(self, model_config: Any, model: Any) -> Weights:
        self._note_url(model_config)
        weights: Weights = super().get_all_weights(model_config, model)
        return weights

    def load_weights(self, model: Any, model_config: Any) -> None:
        self._note_url(model_config)
        if self._wants_plan is False or not self._load_by_plan(model, model_config):
            super().load_weights(model, model_config)

    def _note_url(self, model_config: Any) -> None:
        self._urls[model_config.model] = as_url(getattr(model_config, "model_weights", None) or "")

    def _url_of(self, model_or_path: str) -> str | None:
        return self._urls.get(model_or_path) or as_url(model_or_path)

    def _load_by_plan(self, model: Any, model_config: Any) -> bool:
        """Returns whether it could. If not, the model is fit to be loaded by iterator."""
        self._init_ep_weight_filter(model, model_config)
        self._init_mm_encoder_only_weight_filter(model, model_config)
        shards = self._shards_of_model(model, model_config)
        if shards is None:
            return False
        if not (self._wants_plan or _is_plan_faster(model, shards)):
            logger.info("hipfile reads whole tensors, since a plan would cost more than it saves")
            return False
        began = time.perf_counter()
        try:
            loaded = self._plan_and_load(model, shards)
        except Exception as cause:  # noqa: BLE001 - the iterator meets a real fault again.
            logger.info("hipfile reads whole tensors, since the model has no plan: %s", cause)
            return False
        logger.info("Loading weights took %.2f seconds", time.perf_counter() - began)

        is_quantized = model_config.quantization is not None
        if self.enable_weights_track or (self.enable_weights_track is None and not is_quantized):
            self.track_weights_loading(model, loaded, quantized=is_quantized)
        return True

    def _plan_and_load(self, model: Any, shards: list[Shard]) -> set[str] | None:
        """Returns the names of the parameters that were loaded, if the model reports them."""
        from .plan import NoPlanError, make
        from .plan_check import check_release

        check_release()
        tensors = {name: info for shard in shards for name, info in shard.tensors.items()}
        if len(tensors) < sum(len(shard.tensors) for shard in shards):
            raise NoPlanError("a name is in two files")
        plan = make(model, tensors)
        targets = {
            shard.file: [
                (info.name, index, destination)
                for name, info in shard.tensors.items()
                for index, destination in plan.pieces.get(name, ())
            ]
            for shard in shards
        }
        fill_pieces = partial(load_together, targets, progress=self._shows_progress())
        plan.load(model, fill_pieces, self._read_whole(shards, plan.whole))
        direct_count = sum(1 for pieces in plan.pieces.values() if pieces)
        logger.info(
            "hipfile read %d tensors straight into parameters, and %d whole",
            direct_count,
            len(plan.whole),
        )
        return plan.loaded

    def _get_weights_iterator(self, source: Any) -> Weights:
        shards = self._shards_of(source)
        if shards is None:
            logger.warning("hipfile leaves these weights to vLLM: they are not plain safetensors")
            stock: Weights = super()._get_weights_iterator(source)
            return stock
        # vLLM's log counts the load's time from here.
        if not getattr(self, "counter_before_loading_weights", None):
            self.counter_before_loading_weights = time.perf_counter()
        return self._read_whole(shards, {name for shard in shards for name in shard.tensors})

    def _read_whole(self, shards: list[Shard], names: Container[str]) -> Weights:
        device = torch.device("cpu")
        if current_platform.is_cuda_alike() and self.load_config.device != "cpu":
            device = torch.device("cuda", torch.cuda.current_device())
        return read_whole(shards, names, device, progress=self._shows_progress())

    def _shows_progress(self) -> bool:
        return bool(weight_utils.enable_tqdm(self.load_config.use_tqdm_on_load))

    def _shards_of_model(self, model: Any, model_config: Any) -> list[Shard] | None:
        """The files of all the model's sources, unless one is not for us."""
        primary = self.Source(
            model_config.model,
            model_config.revision,
            fall_back_to_pt=getattr(model, "fall_back_to_pt_during_load", True),
            allow_patterns_overrides=getattr(model, "allow_patterns_overrides", None),
            is_unused_weight=getattr(model, "is_unused_checkpoint_weight", None),
        )
        shards = []
        for source in (primary, *getattr(model, "secondary_weights", ())):
            if (found := self._shards_of(source)) is None:
                return None
            shards += found
        return shards

    def _shards_of(self, source: Any) -> list[Shard] | None:
        """Finds or downloads a source's files, unless they are not plain safetensors."""
        if url := self._url_of(source.model_or_path):
            return self._shards_at(url, source)
        if self.load_config.safetensors_load_strategy == "torchao":
            return None
        folder, paths, is_safetensors, *rest = self._prepare_weights(
            source.model_or_path,
            source.subfolder,
            source.revision,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
        )
        if not is_safetensors:
            return None
        # Older versions of vLLM have neither filter.
        if prefixes := getattr(self, "_encoder_only_lm_prefixes", None):
            index_file = rest[0]
            paths = weight_utils.filter_mm_encoder_only_safetensors_files(
                paths,
                folder,
                index_file,
                prefixes,
                weights_mapper=self._encoder_only_weights_mapper,
            )
            if not paths:
                raise RuntimeError(f"{source.model_or_path!r} has no weights for the encoder")
        return self._open(paths, source)

    def _shards_at(self, url: str, source: Any) -> list[Shard]:
        if self.load_config.safetensors_load_strategy == "torchao":
            raise ValueError(f"the strategy torchao needs local files, and {shown(url)} is a URL")
        urls = remote.find_files(url, source.subfolder, source.allow_patterns_overrides)
        return self._open(urls, source)

    def _open(self, paths: list[str], source: Any) -> list[Shard]:
        files = open_models(sorted(paths, key=weight_utils._natural_sort_key))
        if is_unused := getattr(source, "is_unused_weight", None):
            files = [file for file in files if not all(map(is_unused, file.tensors))] or files
        return [self._shard(file, source.prefix) for file in files]

    def _shard(self, file: Model, prefix: str) -> Shard:
        tensors = {
            prefix + name: info
            for name, info in file.tensors.items()
            if not weight_utils.should_skip_weight(name, self.local_expert_ids)
        }
        return Shard(file, tensors)
