"""Which files make up a checkpoint that was saved to an object store, where nothing is renamed.

Each file has a random stamp in its metadata. The manifest is written last, and lists each file with
its stamp. So stamped shards with no manifest are no checkpoint, and a file of any other save is
noticed. A lone file appears whole by itself, and needs no manifest.
"""

import json
from collections.abc import Mapping
from pathlib import PurePosixPath

from .._model import Model

NAME = ".manifest.json"

STAMP_KEY = "hipfile_stamp"


def stamp_of(model: Model) -> str | None:
    return model.metadata.get(STAMP_KEY)


def encode(stamps: Mapping[str, str]) -> bytes:
    return json.dumps({"stamps": stamps}).encode()


def decode(content: bytes) -> dict[str, str]:
    """Each file's stamp, by the file's name."""
    try:
        stamps = {name: str(stamp) for name, stamp in json.loads(content)["stamps"].items()}
    except (AttributeError, KeyError, TypeError, ValueError) as cause:
        raise ValueError(f"the checkpoint's {NAME} is damaged: {cause!r}") from cause
    for name in stamps:
        if name in ("", "..") or PurePosixPath(name).name != name:
            raise ValueError(f"the checkpoint's {NAME} names {name!r}, which is outside it")
    return stamps
