"""Picking a model's files under a prefix, by the rules that vLLM has for a folder."""

import errno
import json
from pathlib import PurePosixPath
from typing import NamedTuple

from .. import _native
from .._objects import list_sizes, read_object
from .._url import can_be_listed, shown


class _Format(NamedTuple):
    pattern: str
    index_name: str


# vLLM prefers Mistral's files where a model has both kinds.
_FORMATS = [
    _Format("consolidated*.safetensors", "consolidated.safetensors.index.json"),
    _Format("*.safetensors", "model.safetensors.index.json"),
]


def find_files(url: str, subfolder: str | None, patterns: list[str] | None) -> list[str]:
    """The URLs of the files to load. `patterns` are a model's own, which no index overrules."""
    prefix = _native.join(url, subfolder) if subfolder else url
    sizes = _list_if_prefix(prefix)
    if not sizes:
        # It may be a file or an index. If it is not, opening it says why.
        return [prefix]
    names = _pick(prefix, sizes, patterns)
    if not names:
        reason = "from a URL, hipfile loads no other format"
        raise FileNotFoundError(errno.ENOENT, f"{shown(prefix)} has no safetensors; {reason}")
    return [_native.join(prefix, name) for name in names]


def _list_if_prefix(url: str) -> dict[str, int]:
    if not can_be_listed(url) or url.endswith((".safetensors", ".hipack", ".json")):
        return {}
    try:
        return list_sizes(url)
    except PermissionError:
        # A model with one of the usual names opens with no listing.
        return {}


def _pick(prefix: str, sizes: dict[str, int], patterns: list[str] | None) -> list[str]:
    if patterns is not None:
        found = (_glob(sizes, pattern) for pattern in patterns if pattern.endswith(".safetensors"))
        return next(filter(None, found), [])
    for pattern, index in _FORMATS:
        if index in sizes:
            return _indexed(_native.join(prefix, index), sizes[index])
        if names := _glob(sizes, pattern):
            return names
    return []


def _glob(sizes: dict[str, int], pattern: str) -> list[str]:
    # With a root before both, the pattern must match the whole name and not only its end.
    return [name for name in sizes if PurePosixPath("/", name).match(f"/{pattern}")]


def _indexed(index: str, size: int) -> list[str]:
    content = read_object(index, size)
    try:
        return sorted(set(json.loads(content)["weight_map"].values()))
    except (AttributeError, KeyError, TypeError, ValueError) as cause:
        raise ValueError(f"{shown(index)} is not a safetensors index: {cause!r}") from cause
