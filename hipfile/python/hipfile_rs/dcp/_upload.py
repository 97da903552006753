"""A save to an object store. Ranks upload their files, and a manifest publishes them.

The store lets only one save create the manifest, and nothing is deleted until one has. So neither a
killed save nor a rival one can harm a checkpoint that has been published.
"""

import errno
from collections.abc import Iterable, Sequence
from contextlib import suppress

from .. import _native
from .._objects import list_sizes
from .._url import can_be_listed, shown
from . import _manifest


class Upload:
    def __init__(self, prefix: str, rank: int) -> None:
        if not can_be_listed(prefix):
            raise ValueError(f"cannot save to {shown(prefix)}: an http(s) URL can only be read")
        self._prefix = prefix
        self._rank = rank

    def check_target(self) -> None:
        """Refuses a prefix that has anything but the shards of unfinished saves."""
        if not all(map(_manifest.is_upload_name, list_sizes(self._prefix))):
            raise self._exists("is not empty")

    def new_names(self, count: int) -> list[str]:
        return _manifest.new_upload_names(self._rank, count)

    def location_of(self, name: str) -> str:
        return _native.join(self._prefix, name)

    def publish(self, names_by_rank: Sequence[Sequence[str]]) -> None:
        """Makes these files the checkpoint, or removes them if another save has come first."""
        ours = [name for names in names_by_rank for name in names]
        present = list_sizes(self._prefix).keys()
        # The listing guards a store that ignores the condition on a write.
        if _manifest.NAME in present or not self._create_manifest(ours, present):
            self._remove(ours)
            raise self._exists("has been taken by another save")
        # The other shards belong to saves that can no longer succeed.
        self._remove(filter(_manifest.is_upload_name, present - ours))

    def _create_manifest(self, names: Sequence[str], present: Iterable[str]) -> bool:
        """Says whether this save was the first."""
        if missing := set(names).difference(present):
            reason = f"{min(missing)!r} is missing; all ranks must save to {shown(self._prefix)}"
            raise FileNotFoundError(errno.ENOENT, reason)
        try:
            _native.create_object(self.location_of(_manifest.NAME), _manifest.encode(names))
        except FileExistsError:
            return False
        return True

    def _remove(self, names: Iterable[str]) -> None:
        """What stays does no harm, so a failure here must not change the save's outcome."""
        with suppress(OSError):
            _native.remove_objects([self.location_of(name) for name in names])

    def _exists(self, reason: str) -> FileExistsError:
        message = f"the checkpoint's prefix {shown(self._prefix)} {reason}"
        return FileExistsError(errno.EEXIST, message)
