"""Which files make up a checkpoint that was saved to an object store, where nothing is renamed.

Each file has a random part in its name, so no save writes over another's. The manifest is written
last, and names the files. Uploaded shards that it does not name are no part of the checkpoint.
"""

import json
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from uuid import uuid4

from ._layout import shard_names

NAME = ".manifest.json"

_VERSION = 1

_UPLOAD_NAME = re.compile(r"shard-\d+-model-\d+-of-\d+\.[0-9a-f]{32}\.safetensors")


def new_upload_names(rank: int, count: int) -> list[str]:
    """Names for a rank's files, which no other save has."""
    return [name.replace(".", f".{uuid4().hex}.") for name in shard_names(rank, count)]


def is_upload_name(name: str) -> bool:
    return _UPLOAD_NAME.fullmatch(name) is not None


def encode(names: Sequence[str]) -> bytes:
    return json.dumps({"version": _VERSION, "files": list(names)}).encode()


def decode(content: bytes) -> list[str]:
    """The names of the checkpoint's files."""
    fault = f"the checkpoint's {NAME}"
    try:
        manifest = json.loads(content)
        version = manifest["version"]
    except (KeyError, TypeError, ValueError) as cause:
        raise ValueError(f"{fault} is damaged: {cause!r}") from cause
    if version != _VERSION:
        raise ValueError(f"{fault} has version {version!r}, which needs a later hipfile")
    names = manifest.get("files")
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{fault} is damaged: it has no list of files")
    for name in names:
        if name in ("", "..") or PurePosixPath(name).name != name:
            raise ValueError(f"{fault} names {name!r}, which is outside it")
    return names
