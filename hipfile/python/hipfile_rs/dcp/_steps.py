"""Has a run's ranks save a step, and agree on one to resume from. Rust chooses and removes steps."""

from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any, NamedTuple

from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.state_dict_saver import _save_state_dict
from torch.distributed.checkpoint.storage import WriteResult

from .. import _native
from .._options import Options
from ._ranks import Ranks
from ._reader import Reader
from ._state import Filling, plain_state
from ._writer import Writer

# A step, and the newer ones that were passed over, each with its fault.
Resumed = tuple[int, list[tuple[int, str]]]


class StepWriter(Writer):
    """It saves one step at a time, and keeps its pinned memory for the next."""

    # The run's own future does.
    _reports_failures = False

    def __init__(
        self, steps: _native.Steps, ranks: Ranks, keep: int | None, **options: Any
    ) -> None:
        super().__init__(overwrite=True, **options)
        self._steps = steps
        self._ranks = ranks
        self._keep = keep
        self._step = 0

    def prepare(self, step: int, state: Mapping[str, Any]) -> Callable[[], None]:
        """Takes the snapshot, and gives the call that saves it."""
        return partial(self._write, step, self._ranks.group, [self.stage(plain_state(state))])

    def _write(self, step: int, group: Any, snapshots: list[dict[str, Any]]) -> None:
        self._step = step
        self.reset(self._steps.path_of(step))
        try:
            # `dcp.save` is this, with a warning for each lone process. The snapshot is popped so
            # that its memory is free by the time that the save is seen to have ended.
            _save_state_dict(snapshots.pop(), self, group, no_dist=group is None)
            return
        except CheckpointException as failures:
            rank, (failure, _) = min(failures.failures.items())
        finally:
            # A save that has failed removes its files when it is dropped.
            self._saves.clear()
        failure.add_note(f"while rank {rank} was saving step {step}")
        # Its frames would keep those files, and the snapshot.
        raise failure.with_traceback(None)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if is_coordinator:
            self._steps.begin(self._step)
        super().set_up_storage_writer(is_coordinator, *args, **kwargs)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        super().finish(metadata, results)
        self._steps.finish(self._step, self._keep)


class _Attempt(NamedTuple):
    step: int
    save_id: str | None


class StepReader:
    """The coordinator names one step after another, until every rank has loaded its share of one."""

    def __init__(
        self, steps: _native.Steps, ranks: Ranks, weights_only: bool, options: Options
    ) -> None:
        self._steps = steps
        self._ranks = ranks
        self._new_reader = partial(Reader, weights_only=weights_only, check="all", **options)
        self._filling: Filling | None = None

    def resume(self, state: MutableMapping[str, Any]) -> Resumed | None:
        try:
            outcome = self._lead(state) if self._ranks.is_coordinator else self._follow(state)
            if isinstance(outcome, Exception):
                raise outcome
            if outcome is not None and self._filling is not None:
                self._filling.finish()
            return outcome
        finally:
            self._filling = None

    def _lead(self, state: MutableMapping[str, Any]) -> Resumed | Exception | None:
        def load_on_all_ranks(step: int, save_id: str | None) -> str | None:
            attempt = self._ranks.broadcast(_Attempt(step, save_id))
            failures = [it for it in self._ranks.gather(self._try(attempt, state)) if it]
            for failure in failures:
                if not getattr(failure, "_is_damage", False):
                    raise failure
            return str(failures[0]) if failures else None

        outcome: Resumed | Exception | None
        try:
            outcome = self._steps.resume(load_on_all_ranks)
        except Exception as failure:  # noqa: BLE001 - every rank raises it.
            outcome = failure
        self._ranks.broadcast(outcome)
        return outcome

    def _follow(self, state: MutableMapping[str, Any]) -> Resumed | Exception | None:
        while isinstance(message := self._ranks.broadcast(), _Attempt):
            self._ranks.gather(self._try(message, state))
        outcome: Resumed | Exception | None = message
        return outcome

    def _try(self, attempt: _Attempt, state: MutableMapping[str, Any]) -> Exception | None:
        self._filling = None
        try:
            self._filling = self._load(attempt, state)
        except Exception as failure:  # noqa: BLE001 - the coordinator decides what it means.
            # Its frames hold the tensors that were made for this step.
            return failure.with_traceback(None) if hasattr(failure, "_is_damage") else failure
        return None

    def _load(self, attempt: _Attempt, state: MutableMapping[str, Any]) -> Filling:
        reader = self._new_reader(self._steps.path_of(attempt.step))
        catalog = reader._open()
        if catalog.save_id != attempt.save_id:
            raise ValueError(f"step {attempt.step} has been replaced while the ranks opened it")
        filling = Filling(state, catalog.metadata, attempt.step)
        planner = DefaultLoadPlanner(flatten_state_dict=False)
        planner.set_up_planner(filling.values, catalog.metadata)
        reader.read_data(planner.create_local_plan(), planner)
        filling.values = planner.state_dict
        return filling
