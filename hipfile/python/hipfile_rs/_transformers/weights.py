"""The hooks for the weights of `from_pretrained` and `save_pretrained`.

It opens each file with `safe_open`, and then walks the tensors twice. The first walk hands each
slice to `spawn_materialize`, with the device, type and shard that it has chosen, and gets back a
promise. The second calls the promises, converts the tensors and puts them in the model. We replace
only how a promise is kept.
"""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from transformers import core_model_loading, modeling_utils
from transformers.integrations import accelerate

from .. import _native
from .._frameworks import DTYPE_NAMES, Torch, cast_to
from .._model import Model
from .._progress import Requests
from .._weights import Loader
from ..safetensors import _stock
from ..safetensors._hooks import saving_like
from ..safetensors._slice import Slice
from . import swap, urls

Promise = Callable[[], Any]

_current_load: ContextVar["_Load | None"] = ContextVar("hipfile_rs.load", default=None)


def install() -> ExitStack:
    """Puts the hooks in place, unless they are. The result takes them out."""
    undo = ExitStack()
    if vars(modeling_utils)["safe_open"] is urls.open_weights:
        return undo
    urls.install(undo)
    for module in (modeling_utils, accelerate):
        swap(undo, module, "safe_open", lambda _: urls.open_weights)
    swap(undo, modeling_utils, "safe_save_file", lambda stock: saving_like(stock, "torch"))
    swap(undo, modeling_utils, "convert_and_load_state_dict_in_model", lambda it: partial(_run, it))
    swap(undo, core_model_loading, "spawn_materialize", lambda stock: partial(_spawn, stock))
    return undo


def _run(stock: Any, model: Any, state_dict: Any, load_config: Any, **options: Any) -> Any:
    is_offloading = "disk" in (load_config.device_map or {}).values()
    if is_offloading and any(map(_is_only_ours, state_dict.values())):
        raise ValueError(
            "weights that stay on disk need a plain, local model; `hipfile unpack` makes one"
        )
    with Requests(0, progress=False) as requests:
        token = _current_load.set(_Load(requests, is_offloading=is_offloading))
        try:
            return stock(model, state_dict, load_config, **options)
        finally:
            _current_load.reset(token)


def _is_only_ours(tensor: Any) -> bool:
    """Whether stock safetensors could not read it, since it is on a server or is packed."""
    if not isinstance(tensor, Slice):
        return False
    reader = tensor.reader
    return isinstance(reader.path, str) or reader.model._native.is_packed(tensor.info.name)


def _spawn(
    stock: Any, thread_pool: Any, tensor: Any, device: Any = None, dtype: Any = None, **shard: Any
) -> Any:
    load = _current_load.get()
    if load is None:
        return stock(thread_pool, tensor, device, dtype, **shard)

    def by_stock(source: Any) -> Promise:
        # The promises for one parameter must all be of one kind, so each is made a function.
        job = stock(thread_pool, source, device, dtype, **shard)
        promise: Promise = job if thread_pool is None else job.result
        return promise

    if not isinstance(tensor, Slice):
        return by_stock(tensor)
    framework = load.framework(device)
    if framework is None or tensor.info.dtype not in DTYPE_NAMES:
        if _is_only_ours(tensor):
            return by_stock(tensor)
        return by_stock(load.mapped(tensor))
    if _native.is_forked() or tensor.reader.is_plain(framework):
        return by_stock(tensor)
    if framework.gpu is None and load.is_better_mapped(tensor.reader.model):
        return by_stock(load.mapped(tensor))

    is_converted = dtype not in (None, framework.dtype(tensor.info.dtype))
    cast = cast_to(tensor.info.dtype, dtype)
    sharding = shard.get("sharding_op")
    # Without a pool, tensors must be read one at a time, since they do not all fit in memory.
    if thread_pool is not None and sharding is None and (cast or not is_converted):
        return load.read(tensor, framework, cast)
    # A shard in several pieces is joined where it was read, which would take more of a GPU.
    is_joined = sharding is not None and any(
        hasattr(placement, "split_factor") for placement in sharding.placements
    )
    return by_stock(tensor if is_converted or is_joined else replace(tensor, framework=framework))


class _Load:
    """One call of `from_pretrained`. Reads start during the first walk, in groups that grow."""

    def __init__(self, requests: Requests, *, is_offloading: bool) -> None:
        self._requests = requests
        self._loaders: dict[Torch, Loader] = {}
        self.framework = cache(partial(_framework, is_offloading=is_offloading))
        self.is_better_mapped = cache(_is_better_mapped)
        self._mapping: Any = cache(partial(_stock.safe_open, framework="pt"))

    def mapped(self, source: Slice) -> Any:
        return self._mapping(source.reader.path).get_slice(source.info.name)

    def read(self, source: Slice, framework: Torch, cast: str | None) -> Promise:
        if framework not in self._loaders:
            self._loaders[framework] = Loader(framework, self._requests)
        loader = self._loaders[framework]
        pending = loader.add(source.reader.model, source.info, cast)
        loader.start()

        def promise() -> Any:
            self._start_the_rest()
            return loader.wait(pending)

        return promise

    def _start_the_rest(self) -> None:
        for loader in self._loaders.values():
            loader.schedule.flush()
            loader.start()


def _is_better_mapped(model: Model) -> bool:
    return model._native.is_better_mapped()


def _framework(device: Any, *, is_offloading: bool) -> Torch | None:
    """It is `None` where a mapping of the file serves better than a read."""
    kind = "cuda" if isinstance(device, int) else torch.device(device or "cpu").type
    # A tensor that stays on disk is asked for on the CPU, and a mapping then reads none of it.
    if kind == "cuda" or (kind == "cpu" and not is_offloading):
        return Torch("cpu" if device is None else device)
    return None
