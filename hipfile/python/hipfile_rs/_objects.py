"""Small objects that are read whole, such as an index or a configuration."""

from . import _native
from ._file import File
from ._url import shown

# No tokenizer comes near this size, so a larger file is weights, whatever its name.
LARGEST_SMALL_FILE = 128 << 20


def list_sizes(prefix: str) -> dict[str, int]:
    """The size of each object under a prefix that can be opened, by its name there."""
    return {name: size for name, size in _native.list_objects(prefix) if _has_url(prefix, name)}


def _has_url(prefix: str, name: str) -> bool:
    try:
        _native.join(prefix, name)
    except ValueError:
        return False
    return True


def read_object(url: str, listed_size: int) -> bytes:
    # The spare byte shows whether the object has grown, so that a part is not taken for the whole.
    content = bytearray(listed_size + 1)
    with File(url) as file:
        count = file.read(content)
    if count != listed_size:
        raise OSError(f"{shown(url)} has been replaced since it was listed")
    return bytes(content[:count])
