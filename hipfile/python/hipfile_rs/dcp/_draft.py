"""The hidden folder that ranks write in, until all their files become the checkpoint at once.

Every file in it has a name of its own, and only those that the ranks report are published. So
neither a killed save nor a rival one can put a file in this checkpoint.
"""

import errno
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from uuid import uuid4

from ._layout import file_names


class Draft:
    def __init__(self, target: Path) -> None:
        self._target = target
        self._folder = target.with_name(f".{target.name}.draft")

    def check_target(self) -> None:
        """Refuses a target that a folder cannot be renamed to."""
        if os.path.ismount(self._target):
            reason = "a mount point cannot be replaced, so save to a folder inside it"
            raise OSError(errno.EBUSY, reason, str(self._target))
        if self._target.exists() and any(self._target.iterdir()):
            reason = "the checkpoint's folder is not empty"
            raise FileExistsError(errno.EEXIST, reason, str(self._target))

    def new_names(self, count: int) -> list[str]:
        return [self._new_path().name for _ in range(count)]

    def location_of(self, name: str) -> Path:
        return self._folder / name

    def _new_path(self) -> Path:
        missing = [folder for folder in self._folder.parents if not folder.exists()]
        self._folder.mkdir(parents=True, exist_ok=True, mode=self._mode())
        for folder in missing:
            _sync(folder.parent)
        return self._folder / uuid4().hex

    def publish(self, names_by_rank: Sequence[Sequence[str]]) -> None:
        """Makes the target a folder of these durable files, each under its final name."""
        old_names = [name for names in names_by_rank for name in names]
        new_names = file_names([len(names) for names in names_by_rank])
        finished = self._new_path()
        finished.mkdir(mode=self._mode())
        for old, new in zip(old_names, new_names, strict=True):
            try:
                (self._folder / old).rename(finished / new)
            except FileNotFoundError as cause:
                reason = "a rank's file is missing; all ranks must save to one shared folder"
                raise FileNotFoundError(errno.ENOENT, reason, cause.filename) from None
        _sync(finished)
        self.check_target()
        finished.rename(self._target)
        _sync(self._target.parent)
        # What is left belongs to saves that can no longer succeed.
        shutil.rmtree(self._folder, ignore_errors=True)

    def _mode(self) -> int:
        """The checkpoint allows no more than the empty folder that it replaces."""
        return self._target.stat().st_mode & 0o777 if self._target.exists() else 0o777


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)
