"""A training run's checkpoints: saving them, keeping the last few, and resuming."""

import operator
import os
import warnings
from collections.abc import Mapping, MutableMapping
from concurrent.futures import Future
from typing import Any, Self, Unpack

from . import _native
from ._background import BackgroundSave
from ._options import Options
from ._url import as_location


class Run:
    """Checkpoints named `step-100`, `step-200` and so on, in a folder or under a URL's prefix.

        run = hipfile_rs.Run("checkpoints", keep=3)
        state = {"model": model, "optimizer": optimizer}
        last = run.resume(state)
        for step in range(0 if last is None else last + 1, 1000):
            ...
            run.save(step, state)
        run.wait()

    A state is nested dicts and lists of tensors, `DTensor`s, plain values, and objects that have
    `state_dict` and `load_state_dict`. Each step is a checkpoint of `hipfile_rs.dcp`, so any number
    of ranks can resume it. Under `torchrun`, every rank makes each call. A value that is not a
    `DTensor` is saved by one rank, so one that differs between ranks needs a key for each.

    Args:
        folder: A folder that all ranks share, or a URL on an object store.
        keep: How many steps to keep, or `None` for all. Older ones are removed once a newer one is
            durable, and only if this run wrote them. One that is known to be damaged does not count.
        process_group: The ranks that take part, with a CPU backend that nothing else uses during a
            save. The default is a new group of all ranks.
        weights_only: As for `hipfile_rs.dcp.Reader`.
        device_bytes, pinned_bytes: A snapshot's memory, as for `hipfile_rs.dcp.Writer`.
        packed: Whether its files are packed, as in `save_async`. A run resumes from either kind.
        options: `cache` and `priority`, as in `Options`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        keep: int | None = None,
        *,
        process_group: Any = None,
        weights_only: bool = True,
        device_bytes: int | None = None,
        pinned_bytes: int | None = None,
        packed: bool = False,
        **options: Unpack[Options],
    ) -> None:
        # These import PyTorch, which the rest of the package does without.
        from .dcp._ranks import Ranks
        from .dcp._steps import StepReader, StepWriter

        if keep is not None and operator.index(keep) < 1:
            raise ValueError(f"a run must keep at least one step, and keep is {keep}")
        steps = _native.Steps(as_location(folder))
        ranks = Ranks(process_group)
        self._reader = StepReader(steps, ranks, weights_only, options)
        self._writer = StepWriter(
            steps,
            ranks,
            keep,
            device_bytes=device_bytes,
            pinned_bytes=pinned_bytes,
            packed=packed,
            **options,
        )
        self._latest: BackgroundSave | None = None

    def save(self, step: int, state: Mapping[str, Any]) -> Future[None]:
        """Takes a snapshot of `state`, and saves it in the background. Exit waits for the save.

        The future ends once the step is durable and older ones have been removed. The call first
        does as `wait` does, so that only one snapshot takes memory at a time.

        A step that the run has saved before is replaced. The save fails if the run has a later step
        that is sound, or if something else has that step's name.
        """
        step = operator.index(step)
        if not 0 <= step < 1 << 64:
            raise ValueError(f"a step is a count from 0, and cannot be {step}")
        self.wait()
        self._latest = BackgroundSave(f"the save of step {step}", self._writer.prepare(step, state))
        return self._latest

    def resume(self, state: MutableMapping[str, Any]) -> int | None:
        """Fills `state` in place from the newest step that is whole and passes its checksums.

        It returns that step, or `None` if none was ever saved. It warns of each damaged step that it
        passes over. If all are damaged it raises `ValueError`, and the tensors then hold anything.

        `state` says what to load, and a value that the step lacks is a `KeyError`. An optimizer
        needs no first step. `None`, or an empty dict or list, is replaced by whatever was saved
        there, with its tensors on the CPU and its keys as strings.
        """
        self.wait()
        resumed = self._reader.resume(state)
        if resumed is None:
            return None
        step, passed_over = resumed
        for damaged, fault in passed_over:
            message = f"step {damaged} is damaged, so the run resumes from step {step}: {fault}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return step

    def wait(self) -> None:
        """Waits for the last save, and raises its failure unless its future has been asked for that.

        Call it before `destroy_process_group`, since the ranks finish a save together.
        """
        if self._latest is not None:
            self._latest.wait()
        self._latest = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()
