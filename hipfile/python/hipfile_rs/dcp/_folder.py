"""Finding and opening the files of one checkpoint, in a local folder or under a prefix."""

import errno
import os
from collections.abc import Iterable
from fnmatch import filter as matching
from pathlib import Path
from typing import NamedTuple

from .. import _native
from .._model import Model, open_models
from .._objects import list_sizes, read_object
from .._url import Location, can_be_listed, shown
from . import _layout, _manifest


class Opened(NamedTuple):
    models: list[Model]
    # It tells one save to an object store from another.
    save_id: str | None = None


class Folder:
    """What a folder or a prefix held when it was listed. A file's own path holds nothing."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self._sizes: dict[str, int] = {}
        if isinstance(location, Path):
            self.names = sorted(os.listdir(location)) if location.is_dir() else []
        else:
            self._sizes = list_sizes(location) if can_be_listed(location) else {}
            self.names = sorted(self._sizes)

    def open_checkpoint(self) -> Opened:
        """The files of one whole save, or else the ordinary model that is here."""
        if _manifest.NAME in self.names:
            names = _manifest.decode(self._read(_manifest.NAME))
            if missing := set(names).difference(self.names):
                fault = f"the checkpoint {shown(self.location)} is not whole"
                raise ValueError(f"{fault}: a file is missing, {min(missing)!r}")
            return Opened(self._open(names), save_id=min(names, default=None))
        if any(map(_manifest.is_upload_name, self.names)):
            fault = f"{shown(self.location)} is no checkpoint"
            reason = f"its save has not finished, for it has no {_manifest.NAME}"
            raise FileNotFoundError(errno.ENOENT, f"{fault}: {reason}")
        shards = [name for name in matching(self.names, _layout.SHARD_PATTERN) if "/" not in name]
        return Opened(self._open(shards) or [Model(self.location)])

    def _open(self, names: Iterable[str]) -> list[Model]:
        return open_models([self._join(name) for name in names])

    def _read(self, name: str) -> bytes:
        file = self._join(name)
        return file.read_bytes() if isinstance(file, Path) else read_object(file, self._sizes[name])

    def _join(self, name: str) -> Location:
        if isinstance(self.location, Path):
            return self.location / name
        return _native.join(self.location, name)
