"""Asking vLLM which slices of a checkpoint this rank needs, and where they go.

vLLM finds out by running the model's `load_weights` on tensors that have no data. It offers the
result only for reloads, so a first load uses its private parts. A release may lack those, so this
is imported only where a failure means a load with no plan.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.model_executor.model_loader.reload import bake, direct
from vllm.model_executor.model_loader.reload import plan as vllm_plan
from vllm.model_executor.model_loader.reload.trace import TraceTensor

from .._frameworks import PAIRED, Torch, framework_shape
from .._model import TensorInfo
from .whole import Weights

# A slice of a tensor on disk, and the part of a parameter that it fills.
Piece = tuple[tuple[slice, ...], torch.Tensor]


class NoPlanError(Exception):
    """Why a model cannot be loaded by a plan."""


@dataclass
class Plan:
    pieces: dict[str, list[Piece]] = field(default_factory=dict)
    """By the checkpoint's names. A tensor that this rank does not need has none."""
    whole: set[str] = field(default_factory=set)
    """The tensors that the model's own loaders must be given."""
    loaded: set[str] | None = field(default_factory=set)
    """The parameters that count as loaded, unless the model does not report them."""
    _written: set[str] = field(default_factory=set)
    _entries: list[Any] = field(default_factory=list)

    @property
    def is_verbatim(self) -> bool:
        """Whether the parameters get nothing but runs of the file's own bytes."""
        return not self.whole and all(
            destination.dtype == entry.dtype and destination.is_contiguous()
            for entry in self._entries
            for _, destination in self.pieces[entry.name]
        )

    def note_loaded(self, names: Iterable[str] | None) -> None:
        if names is None:
            self.loaded = None
        elif self.loaded is not None:
            self.loaded.update(names)

    def mark_written(self, model: Any) -> None:
        """Tells vLLM which parameters the pieces have filled."""
        for parameter in self._written:
            direct.mark_loaded(model, parameter)

    def load(self, model: Any, fill_pieces: Callable[[], None], whole: Weights) -> None:
        """Makes a first load, with the tensors that are named in `self.whole`."""
        if self.whole:
            weights = self._with_traces(model, fill_pieces, whole)
            self.note_loaded(model.load_weights(weights))
            if next(weights, None) is not None:
                raise NoPlanError("it stops before the last tensor")
            _check_no_trace_is_kept(model)
        else:
            fill_pieces()
        self.note_loaded(self._written)
        self.mark_written(model)

    def _with_traces(self, model: Any, fill_pieces: Callable[[], None], whole: Weights) -> Weights:
        """A model draws conclusions from the names that a call lacks, so it is given them all again."""
        sink = bake._PlanSink(_targets(model))
        for entry in self._entries:
            shape = torch.Size(entry.shape)
            yield entry.name, TraceTensor.checkpoint(entry.name, shape, entry.dtype, sink)
        # A loader may clear a parameter before it copies to it, so the pieces must come after that.
        if any(pieces and name not in sink.wrote for name, pieces in self.pieces.items()):
            raise NoPlanError("it collects its tensors, and computes on some")
        fill_pieces()
        yield from whole

    def _add(self, info: TensorInfo, entry: Any, destinations: Iterable[torch.Tensor]) -> None:
        # vLLM counts pairs where the format counts elements.
        is_sliced = entry.writes is not None and info.dtype != PAIRED
        pieces = _pieces(entry.writes, destinations) if is_sliced else None
        if pieces is None:
            self.whole.add(entry.name)
            return
        self.pieces[entry.name] = pieces
        self._entries.append(entry)
        self._written.update(f"{it.module}.{it.tensor}".lstrip(".") for it in entry.writes)


def make(model: Any, tensors: Mapping[str, TensorInfo]) -> Plan:
    """Plans the first load of `tensors`, by the names that the model knows them by."""
    _check_model(model)
    metas = _metas(tensors)
    plan = Plan()
    targets = _targets(model)
    reporter = SimpleNamespace(load_weights=lambda fed: plan.note_loaded(model.load_weights(fed)))
    with bake._TargetGuard(_ReadRefuser(targets, current="")):
        traced = bake.trace_loads(reporter, metas, targets)
    if traced.lonely:
        raise NoPlanError(f"the model combines {traced.lonely[0]!r} with other tensors")
    _check_no_trace_is_kept(model)
    traced.reasons.update(vllm_plan._overlaps(traced, targets))

    for name, meta in metas.items():
        entry = vllm_plan._entry(meta, traced, targets)
        destinations = [vllm_plan._dest(targets, it, entry.dtype) for it in entry.writes or ()]
        plan._add(tensors[name], entry, destinations)
    return plan


def make_for_reload(model: Any, tensors: Mapping[str, TensorInfo]) -> Plan:
    """Plans a reload that has been started, and every later one of such tensors."""
    found = vllm_plan.plan_loads(model, _metas(tensors).values())
    plan = Plan()
    for name, info in tensors.items():
        plan._add(info, found.entries[name], [tensor for _, tensor in found.get_dest(name) or ()])
    return plan


def _metas(tensors: Mapping[str, TensorInfo]) -> dict[str, Any]:
    cpu = Torch("cpu")
    return {
        name: ParamMeta(name, cpu.dtype(info.dtype), framework_shape(info.dtype, info.shape))
        for name, info in tensors.items()
    }


def _check_model(model: Any) -> None:
    """Refuses what vLLM's own plans refuse."""
    config = get_current_vllm_config()
    if refusal := direct.direct_reload_refusal(config) or direct._module_refusal(model):
        raise NoPlanError(f"it uses {refusal}")
    if config.parallel_config.enable_eplb:
        raise NoPlanError("it balances its experts' load")
    if any(getattr(module, "quantizes_on_load", False) for module in model.modules()):
        raise NoPlanError("it is quantized as it loads")
    for name, tensor in direct.loadable_tensors(model):
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            raise NoPlanError(f"{name!r} has no memory yet")


def _targets(model: Any) -> Any:
    """vLLM's table of what may be written, which holds the tensors that it has marked."""
    # A mark that stayed would change how vLLM reloads the model.
    unmarked = [t for _, t in direct.loadable_tensors(model) if not hasattr(t, "_ckpt")]
    for tensor in unmarked:
        tensor._ckpt = None
    try:
        return bake.Targets(model)
    finally:
        for tensor in unmarked:
            del tensor._ckpt


class _ReadRefuser(bake._PlanSink):  # type: ignore[misc]
    """Ends the trace before the model reads a parameter, since none has been filled yet.

    A model may derive something from its weights only once, and would keep the wrong result.
    """

    def mark(self, name: str, reason: str) -> NoReturn:
        raise NoPlanError(reason)


def _check_no_trace_is_kept(model: Any) -> None:
    """A tensor that a module keeps, and does not copy, would look as if nobody needed it."""
    for name, module in model.named_modules():
        for attributes in (vars(module), module._parameters, module._buffers):
            if any(isinstance(value, TraceTensor) for value in attributes.values()):
                raise NoPlanError(f"the module {name!r} keeps a tensor of the checkpoint")


def _pieces(writes: Iterable[Any], destinations: Iterable[torch.Tensor]) -> list[Piece] | None:
    """Where a tensor's slices go, or `None` if copying slices does not load it."""
    pieces = []
    for write, destination in zip(writes, destinations, strict=True):
        try:
            shaped = destination.view([stop - start for start, stop in write.src])
        except RuntimeError:
            # The model interleaves one of the slice's axes.
            return None
        pieces.append((tuple(slice(start, stop) for start, stop in write.src), shaped))
    return pieces
