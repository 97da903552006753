"""Has a `Trainer` write its checkpoints in the background.

Its own code fills a hidden folder with the small files, while we take the tensors that it would
save. A thread writes a snapshot of those, renames the folder, and only then removes old ones.
"""

import os
import shutil
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints

from .. import _torch_file
from .._background import BackgroundSave
from .._save import SnapshotPool, save_async
from ..dcp._stager import Stager
from ..safetensors._hooks import diverted_saves
from . import swap

# It is in the output folder, and holds the checkpoint that is being written.
DRAFTS = ".hipfile-drafts"


def obstacle(trainer: Any) -> str | None:
    """What keeps its checkpoints from being written in the background, if anything."""
    obstacles = {
        "FSDP": trainer.is_fsdp_enabled,
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "push_to_hub": trainer.args.push_to_hub,
        f"the device {trainer.args.device}": trainer.args.device.type not in ("cpu", "cuda"),
        "its own _save_checkpoint": _overrides(trainer, "_save_checkpoint"),
    }
    return next((name for name, is_there in obstacles.items() if is_there), None)


def _overrides(trainer: Any, method: str) -> bool:
    return getattr(type(trainer), method) is not getattr(Trainer, method)


class _Stager(Stager):
    _may_stay_on_gpu = True


class Saver:
    """It saves one checkpoint at a time, and keeps its pinned memory for the next."""

    def __init__(self, trainer: Any, *, wait_for_on_save: bool, **sizes: int | None) -> None:
        self._trainer = trainer
        self._waits_for_on_save = wait_for_on_save
        self._stager = _Stager(**sizes)
        self._latest: BackgroundSave | None = None

    def install(self, undo: ExitStack) -> None:
        trainer = self._trainer
        undo.callback(self._wait)
        swap(undo, trainer, "_save_checkpoint", lambda stock: partial(self._save, stock))
        # The first may resume from the latest checkpoint, and the second may load the best.
        for method in ("train", "_finalize_training"):
            swap(undo, trainer, method, lambda stock: partial(self._after_saves, stock))
        if not _overrides(trainer, "_load_optimizer_and_scheduler"):
            swap(undo, trainer, "_load_optimizer_and_scheduler", lambda it: partial(self._load, it))

    def _wait(self) -> None:
        if self._latest is not None:
            self._latest.wait()

    def _wait_on_all_ranks(self) -> None:
        self._wait()
        self._trainer.accelerator.wait_for_everyone()

    def _after_saves(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        self._wait_on_all_ranks()
        return stock(*args, **kwargs)

    def _load(self, stock: Any, checkpoint: str | None) -> None:
        trainer = self._trainer
        paths = [Path(checkpoint or "", name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        if checkpoint is None or not all(path.is_file() for path in paths):
            stock(checkpoint)
            return
        # As in its own code, ranks spare the host's memory.
        device = trainer.args.device if trainer.args.world_size > 1 else "cpu"
        trainer.optimizer.load_state_dict(_torch_file.load(paths[0], device))
        trainer.lr_scheduler.load_state_dict(torch.load(paths[1], weights_only=True))

    def _save(self, stock: Any, model: Any, trial: Any) -> None:
        trainer = self._trainer
        run = Path(trainer._get_output_dir(trial=trial))
        folder = run / f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
        draft = run / DRAFTS / folder.name
        self._wait()
        if trainer.args.should_save:
            shutil.rmtree(draft.parent, ignore_errors=True)
        trainer.accelerator.wait_for_everyone()
        # A search for hyperparameters reads each checkpoint at once.
        if folder.exists() or trial is not None:
            stock(model, trial)
            return

        tensors = self._fill(draft, partial(stock, model, trial))
        self._note_best(folder)
        trainer.accelerator.wait_for_everyone()
        if trainer.args.should_save:
            trainer.state.save_to_json(draft / TRAINER_STATE_NAME)
            limit, best = trainer.args.save_total_limit, trainer.state.best_model_checkpoint
            rotate = partial(rotate_checkpoints, str(run), limit, best, use_mtime=True)
            write = partial(_publish, self._stager.stage(tensors), draft, folder, rotate)
            self._latest = BackgroundSave(f"the save to {str(folder)!r}", write)
        if self._waits_for_on_save and (callback := _reader_of_checkpoints(trainer)):
            warnings.warn(
                f"training waits for each checkpoint, since {callback}.on_save may read it;"
                " if it does not, give wait_for_on_save=False",
                RuntimeWarning,
                stacklevel=1,
            )
            self._wait_on_all_ranks()

    def _fill(self, draft: Path, save_by_stock: Any) -> dict[str, Any]:
        """Writes the small files, and gives what each of the others is to hold, by its path."""
        trainer = self._trainer
        left: dict[str, Any] = {}

        def take_weights(tensors: Any, path: Any, metadata: Any) -> None:
            left[os.fspath(path)] = (dict(tensors), metadata)

        def take_optimizer(_: str) -> None:
            if trainer.args.should_save:
                left[str(draft / OPTIMIZER_NAME)] = trainer.optimizer.state_dict()
                torch.save(trainer.lr_scheduler.state_dict(), draft / SCHEDULER_NAME)

        with ExitStack() as undo:
            swap(undo, trainer, "_get_output_dir", lambda _: lambda trial: str(draft.parent))
            if not _overrides(trainer, "_save_optimizer_and_scheduler"):
                swap(undo, trainer, "_save_optimizer_and_scheduler", lambda _: take_optimizer)
            # Only these ranks have a thread to write what they take.
            if trainer.args.should_save:
                undo.callback(diverted_saves.reset, diverted_saves.set(take_weights))
            save_by_stock()
        return left

    def _note_best(self, folder: Path) -> None:
        """Its own code has looked for the best checkpoint among the drafts."""
        state = self._trainer.state
        best = folder.with_name(f"{PREFIX_CHECKPOINT_DIR}-{state.best_global_step}")
        if best == folder or best.exists():
            state.best_model_checkpoint = str(best)


def _reader_of_checkpoints(trainer: Any) -> str | None:
    kinds: list[Any] = [type(callback) for callback in trainer.callback_handler.callbacks]
    return next((it.__name__ for it in kinds if it.on_save is not TrainerCallback.on_save), None)


def _publish(snapshot: dict[str, Any], draft: Path, folder: Path, rotate: Any) -> None:
    try:
        while snapshot:
            _write(*snapshot.popitem())
        for path in [*draft.rglob("*"), draft]:
            _sync(path)
        draft.rename(folder)
        _sync(folder.parent)
    finally:
        snapshot.clear()
        shutil.rmtree(draft.parent, ignore_errors=True)
    rotate()


def _write(path: str, content: Any) -> None:
    if os.path.basename(path) == OPTIMIZER_NAME:
        _torch_file.save(content, Path(path))
        return
    tensors, metadata = content
    # One save reads from one GPU.
    gpu = next((tensor.device for tensor in tensors.values() if tensor.is_cuda), None)
    tensors = {name: it if it.device == gpu else it.cpu() for name, it in tensors.items()}
    # Nothing changes the snapshot, so the pool is empty and no copy is made.
    save_async(tensors, path, metadata=metadata, pool=SnapshotPool()).result()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
