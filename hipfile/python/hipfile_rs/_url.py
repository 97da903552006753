"""Telling a URL from a local path. Inside this package, a URL is a `str` and a path is a `Path`."""

import os
import re
from pathlib import Path

from . import _native

Location = Path | str

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*):(//|/|\Z)")


def as_url(path: str | os.PathLike[str]) -> str | None:
    """The URL, or `None` for a local path. Refuses what was meant as a URL and is none of ours.

    Its messages have only the scheme, since the rest may hold a key.
    """
    text = os.fsdecode(path)
    match = _SCHEME.match(text)
    if match is None:
        return None
    scheme, slashes = match.groups()
    is_known = _native.is_url(f"{scheme}://")
    if slashes == "//":
        if not is_known:
            raise ValueError(f"{scheme}:// is not a kind of URL that hipfile_rs knows")
        return text
    if is_known:
        raise ValueError(
            f"the path starts with '{match[0]}', which is what pathlib makes of '{scheme}://';"
            " give a URL as a str, or a local folder of that name by its absolute path"
        )
    return None


def is_path_or_known_url(path: str | os.PathLike[str]) -> bool:
    text = os.fspath(path)
    return "://" not in text or _native.is_url(text)


def as_location(path: str | os.PathLike[str]) -> Location:
    return as_url(path) or Path(path)


def absolute(path: str | os.PathLike[str]) -> Location:
    """A location that means the same in any working directory."""
    return as_url(path) or Path(os.fsdecode(path)).absolute()


def local_only(path: str | os.PathLike[str], user: str) -> str:
    """The path as text. `user` names what cannot take a URL."""
    if url := as_url(path):
        raise ValueError(f"{user} takes only local paths, and {shown(url)} is a URL")
    return os.fspath(path)


def shown(location: Location) -> str:
    """The location in quotes, for a message. A URL loses its keys and its signature."""
    return repr(_native.redact(location))


def can_be_listed(url: str) -> bool:
    """Whether it is on an object store. The web has no listings."""
    return not url.lower().startswith(("http://", "https://"))
