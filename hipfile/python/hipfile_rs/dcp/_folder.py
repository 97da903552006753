"""Finding and opening the files of one checkpoint, in a local folder or under a prefix."""

import errno
import os
from collections.abc import Iterable, Mapping
from fnmatch import filter as matching
from pathlib import Path

from .. import _native
from .._model import Model, open_models
from .._objects import list_sizes, read_object
from .._url import Location, can_be_listed, shown
from . import _layout, _manifest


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

    @property
    def shard_names(self) -> list[str]:
        return [name for name in matching(self.names, _layout.SHARD_PATTERN) if "/" not in name]

    def open_checkpoint(self) -> list[Model]:
        """The files of one whole save, or else the ordinary model that is here."""
        if _manifest.NAME in self.names:
            return self.open_stamped(_manifest.decode(self._read(_manifest.NAME)))
        shards = self.open(self.shard_names)
        if not any(map(_manifest.stamp_of, shards)):
            return shards or [Model(self.location)]
        if _layout.LONE_NAME in self.names:
            return self.open([_layout.LONE_NAME])
        reason = f"its save has not finished, for it has no {_manifest.NAME}"
        raise FileNotFoundError(errno.ENOENT, f"{shown(self.location)} is no checkpoint: {reason}")

    def open_stamped(self, stamps: Mapping[str, str]) -> list[Model]:
        """Opens the named files, each of which must have its stamp."""
        fault = f"the checkpoint {shown(self.location)} is not whole"
        if missing := stamps.keys() - self.names:
            raise ValueError(f"{fault}: a file is missing, {min(missing)!r}")
        models = self.open(stamps)
        for (name, stamp), model in zip(stamps.items(), models, strict=True):
            if _manifest.stamp_of(model) != stamp:
                raise ValueError(f"{fault}: {name!r} is from another save")
        return models

    def open(self, names: Iterable[str]) -> list[Model]:
        return open_models([self._join(name) for name in names])

    def _read(self, name: str) -> bytes:
        file = self._join(name)
        return file.read_bytes() if isinstance(file, Path) else read_object(file, self._sizes[name])

    def _join(self, name: str) -> Location:
        if isinstance(self.location, Path):
            return self.location / name
        return _native.join(self.location, name)
