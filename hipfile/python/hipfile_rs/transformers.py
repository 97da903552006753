"""Making `transformers` load and save through this package."""

import warnings
from contextlib import ExitStack
from typing import Any

__all__ = ["enable", "enable_trainer"]

# The releases whose private code has been tested with ours.
_KNOWN_RELEASES = [f"5.{minor}" for minor in range(17, 28)]


def enable() -> ExitStack:
    """Makes every later `from_pretrained` and `save_pretrained` go through this package.

    `from_pretrained` then also takes a prefix on an object store, such as "s3://models/llama", for
    models, tokenizers, processors and configurations.

    As a context manager, it undoes that at the block's end. On a release that it does not know,
    it warns and changes nothing.
    """
    if not _is_known("it will load and save in its own way"):
        return ExitStack()
    from ._transformers.weights import install

    return install()


def enable_trainer(
    trainer: Any,
    *,
    wait_for_on_save: bool = True,
    device_bytes: int | None = None,
    pinned_bytes: int | None = None,
) -> ExitStack:
    """Makes a `Trainer` write its checkpoints in the background, and resume through this package.

    Training waits only for a snapshot, whose memory is as for `hipfile_rs.dcp.Writer`. Each
    `checkpoint-N` has the usual files, and appears once all are durable. Only then are old ones
    removed. A failure is raised by the next save, or at the end of `train`, which waits for the last.

    A callback's `on_save` may expect the files. So if one has that method, training waits for each
    checkpoint, unless `wait_for_on_save` is false.

    It also calls `hipfile_rs.safetensors.enable`. As a context manager, it undoes both at the block's
    end. It warns, and leaves the trainer as it is, on a release that it does not know, and with
    FSDP, DeepSpeed or `push_to_hub`.
    """
    undo = ExitStack()
    if not _is_known("its Trainer will save in its own way"):
        return undo
    from . import safetensors
    from ._transformers.trainer import Saver, obstacle

    if (reason := obstacle(trainer)) is not None:
        message = f"this Trainer will save in its own way, since it has {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    elif "_save_checkpoint" not in vars(trainer):
        sizes = {"device_bytes": device_bytes, "pinned_bytes": pinned_bytes}
        saver = Saver(trainer, wait_for_on_save=wait_for_on_save, **sizes)
        undo.push(safetensors.enable())
        saver.install(undo)
    return undo


def _is_known(consequence: str) -> bool:
    import transformers

    if ".".join(transformers.__version__.split(".")[:2]) in _KNOWN_RELEASES:
        return True
    warnings.warn(
        f"hipfile_rs does not know transformers {transformers.__version__}, so {consequence};"
        f" it knows {_KNOWN_RELEASES[0]} to {_KNOWN_RELEASES[-1]}",
        RuntimeWarning,
        stacklevel=3,
    )
    return False
