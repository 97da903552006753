"""Copies a model's configuration and tokenizer from a prefix to a folder, and never its weights."""

import pickle
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from .. import _native
from .._objects import LARGEST_SMALL_FILE, list_sizes, read_object
from .._url import shown


class _Order(NamedTuple):
    prefix: str
    folder: str
    allowed: list[str]
    ignored: list[str]


def pull_in_child(
    prefix: str, folder: str, allowed: list[str] | None, ignored: list[str] | None
) -> None:
    """vLLM may fork its workers from this process, and they could not load after a transfer here."""
    order = _Order(prefix, folder, allowed or ["*"], ignored or [])
    command = [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"]
    child = subprocess.run(command, input=pickle.dumps(order), stdout=subprocess.PIPE, check=True)
    if (failure := pickle.loads(child.stdout)) is not None:
        raise failure


def _serve() -> None:
    """The child's program. It answers with its failure, or with `None`."""
    failure = None
    try:
        _pull(pickle.load(sys.stdin.buffer))
    except (OSError, ValueError) as cause:
        failure = cause
    pickle.dump(failure, sys.stdout.buffer)


def _pull(order: _Order) -> None:
    sizes = list_sizes(order.prefix)
    if not sizes:
        raise FileNotFoundError(f"there is no object under {shown(order.prefix)}")
    for name, size in sizes.items():
        is_wanted = _matches(name, order.allowed) and not _matches(name, order.ignored)
        if is_wanted and size <= LARGEST_SMALL_FILE:
            # The listing has no name that would leave the prefix, and so the folder.
            content = read_object(_native.join(order.prefix, name), size)
            _replace(Path(order.folder, name), content)


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _replace(path: Path, content: bytes) -> None:
    """Other servers of the same model share the folder, and must not find half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid4().hex}.tmp")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
