"""A save to an object store. Ranks upload under the final names, and a manifest publishes them.

Nothing locks the prefix. A save looks for a rival before each upload and before it publishes, and
the stamps keep a reader from mixing two saves whose uploads have crossed even so.
"""

import errno
from collections.abc import Iterable, Iterator, Sequence
from uuid import uuid4

from .. import _native
from .._objects import list_sizes, write_object
from .._url import can_be_listed, shown
from . import _layout, _manifest
from ._folder import Folder
from ._layout import NewFile


class Upload:
    def __init__(self, prefix: str, rank: int) -> None:
        if not can_be_listed(prefix):
            raise ValueError(f"cannot save to {shown(prefix)}: an http(s) URL can only be read")
        self._prefix = prefix
        self._rank = rank

    def make_way(self) -> None:
        """Removes the shards of an unfinished save, and refuses a prefix that has anything else."""
        folder = Folder(self._prefix)
        refusal = self._exists("is not empty")
        if folder.names != folder.shard_names:
            raise refusal
        try:
            shards = folder.open(folder.names)
        except ValueError as cause:
            raise refusal from cause
        if not all(map(_manifest.stamp_of, shards)):
            raise refusal
        self._remove(folder.names)

    def new_files(self, count: int, *, is_only_writer: bool) -> Iterator[NewFile]:
        """This rank's files. Ask for each just before it is written."""
        is_lone = is_only_writer and count == 1
        for name in [_layout.LONE_NAME] if is_lone else _layout.shard_names(self._rank, count):
            if list_sizes(self._prefix).keys() & {name, _manifest.NAME}:
                raise self._exists("is being written by another save")
            yield NewFile(name, stamp=uuid4().hex)

    def location_of(self, file: NewFile) -> str:
        return _native.join(self._prefix, file.name)

    def publish(self, files_by_rank: Sequence[Sequence[NewFile]]) -> None:
        """Makes these files the checkpoint, if each is still as its rank wrote it."""
        stamps = {file.name: str(file.stamp) for files in files_by_rank for file in files}
        if len(stamps) < sum(map(len, files_by_rank)):
            raise ValueError("two ranks wrote one file, so the writer was not told their numbers")
        folder = Folder(self._prefix)
        others = set(folder.names) - stamps.keys()
        if others & {_manifest.NAME, _layout.LONE_NAME}:
            raise self._exists("has been taken by another save")
        folder.open_stamped(stamps)
        if list(stamps) != [_layout.LONE_NAME]:
            write_object(_native.join(self._prefix, _manifest.NAME), _manifest.encode(stamps))
        # Any other shards belong to saves that can no longer succeed.
        self._remove(others.intersection(folder.shard_names))

    def _remove(self, names: Iterable[str]) -> None:
        _native.remove_objects([_native.join(self._prefix, name) for name in names])

    def _exists(self, reason: str) -> FileExistsError:
        message = f"the checkpoint's prefix {shown(self._prefix)} {reason}"
        return FileExistsError(errno.EEXIST, message)
