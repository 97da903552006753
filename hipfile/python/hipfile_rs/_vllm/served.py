"""Takes a live model from one version of a feed to another."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from vllm.model_executor.model_loader import reload

from .. import _native
from .._delta import state_of, targets_of
from .._feed import Update
from .._load import load_together
from .._memory import current_stream
from .._model import Model
from .._targets import NamedSlice
from . import logger
from .whole import Shard, read_whole

if TYPE_CHECKING:
    from .plan import Plan


class _Pieces:
    """The parts of the parameters that slices of the file fill. Each update would describe them alike."""

    def __init__(self, slices: list[NamedSlice], version: Model) -> None:
        self._targets, _ = targets_of(slices, lambda name: list(version.tensors[name].shape))
        self._storages = state_of(_bytes_by_storage(tensor for _, _, tensor in slices))

    def fingerprint(self) -> str:
        """A hash of the checksums of all the memory that they are in."""
        return _native.version_of(self._storages._replace(stream=self._stream()))

    def apply(self, update: Update) -> bool:
        return update._native.apply((self._targets, self._stream()), update._held)

    def _stream(self) -> int:
        return current_stream(self._storages.gpu)


def _bytes_by_storage(tensors: Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
    storages = {str(it.untyped_storage().data_ptr()): it.untyped_storage() for it in tensors}
    return {
        address: torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        for address, storage in storages.items()
    }


class _Base(NamedTuple):
    """A version whose bytes the parameters had, just as its file has them."""

    version: str
    pieces: _Pieces
    fingerprint: str


class Served:
    """A worker's model. Each change goes through vLLM's reload, which derives what kernels need."""

    def __init__(self, model: Any, model_config: Any, device: torch.device) -> None:
        self._model = model
        self._model_config = model_config
        self._device = device
        self._base: _Base | None = None
        self._plan: Plan | None = None
        # The types and shapes that the plan is for, by name.
        self._planned: dict[str, Any] | None = None

    def base_version(self) -> str | None:
        """The version that deltas may start from, unless something else has changed the weights."""
        if self._base is not None and self._base.pieces.fingerprint() != self._base.fingerprint:
            self._base = None
        return None if self._base is None else self._base.version

    def change(self, update: Update, opened: Model | None) -> None:
        """Loads the `opened` version. With none, it applies the update to the base."""
        base, self._base = self._base, None
        reload.start_reload(self._model)
        if base is not None and opened is None and self._apply(update, base.pieces):
            pieces: _Pieces | None = base.pieces
        else:
            pieces = self._load(opened or update.model())
            logger.info("hipfile has loaded version %d whole", update.number)

        as_stored = None if pieces is None else pieces.fingerprint()
        reload.finish_reload(self._model, self._model_config, self._device)
        # Checksums cannot vouch for a slice, so we must see for ourselves that no kernel has repacked it.
        if pieces is not None and as_stored == (fingerprint := pieces.fingerprint()):
            self._base = _Base(update.version, pieces, fingerprint)
        else:
            logger.info("hipfile cannot apply deltas: the parameters' layout is not the file's")

    def _apply(self, update: Update, pieces: _Pieces) -> bool:
        """Returns whether the version fits the pieces."""
        try:
            how = "in place" if pieces.apply(update) else "whole"
        except ValueError as cause:
            logger.info("hipfile cannot apply version %d: %s", update.number, cause)
            return False
        assert self._plan is not None
        self._plan.mark_written(self._model)
        logger.info("hipfile has applied version %d %s", update.number, how)
        return True

    def _load(self, version: Model) -> _Pieces | None:
        """Gives the pieces, if they are all that the model has of the file, with its types and layout."""
        shards = [Shard(version, dict(version.tensors))]
        if (plan := self._plan_for(version)) is None:
            self._model.load_weights(read_whole(shards, version.tensors, self._device))
            return None
        slices = [(name, *piece) for name, pieces in plan.pieces.items() for piece in pieces]
        load_together({version: slices})
        plan.mark_written(self._model)
        if plan.whole:
            self._model.load_weights(read_whole(shards, plan.whole, self._device))
        # vLLM clears such a parameter at the start of each reload.
        is_cleared = any(getattr(it, "fill_on_reload", False) for it in self._model.parameters())
        return _Pieces(slices, version) if plan.is_verbatim and not is_cleared else None

    def _plan_for(self, version: Model) -> "Plan | None":
        wanted = {name: (info.dtype, info.shape) for name, info in version.tensors.items()}
        if wanted != self._planned:
            self._plan, self._planned = None, wanted
            try:
                from .plan import make_for_reload

                self._plan = make_for_reload(self._model, version.tensors)
            except Exception as cause:  # noqa: BLE001 - the model's own loaders meet a real fault again.
                logger.info("hipfile reads whole tensors, since the model has no plan: %s", cause)
        return self._plan
