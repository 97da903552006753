"""A file's header, read without the engine so that a forked process can do it too."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from .._frameworks import DTYPE_NAMES
from .._model import TensorInfo

# The header's length comes first, in this many bytes.
PREFIX_BYTES = 8

# The format's limit.
LONGEST_HEADER = 100_000_000

# A type's name has its width as its first number. No framework has the two of six bits.
_BITS = {
    name: int(match[0]) if (match := re.search(r"\d+", name)) else 8
    for name in [*DTYPE_NAMES, "F6_E2M3", "F6_E3M2"]
}


class Header(NamedTuple):
    # In the order in which they lie.
    tensors: dict[str, TensorInfo]
    metadata: dict[str, str] | None


def read_header(descriptor: int, path: Path) -> Header:
    """Raises `ValueError` unless the tensors that it describes fill the rest of the file."""
    file_bytes = os.fstat(descriptor).st_size
    length = int.from_bytes(os.pread(descriptor, PREFIX_BYTES, 0), "little")
    data_start = PREFIX_BYTES + length
    try:
        if length > LONGEST_HEADER or data_start > file_bytes:
            raise ValueError(f"its header claims {length} bytes, and it has {file_bytes}")
        members = json.loads(os.pread(descriptor, length, PREFIX_BYTES).decode())
        metadata = members.pop("__metadata__", None)
        if metadata is not None and not all(isinstance(text, str) for text in metadata.values()):
            raise ValueError("its metadata is not all text")
        infos = [_describe(name, member, path, data_start) for name, member in members.items()]
        infos.sort(key=lambda info: (info.offset, info.nbytes, info.name))
        end = data_start
        for info in infos:
            if info.offset != end:
                raise ValueError(f"{info.name!r} does not start where the tensor before it ends")
            end += info.nbytes
        if end != file_bytes:
            raise ValueError(f"it has {file_bytes} bytes, and its header accounts for {end}")
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as cause:
        raise ValueError(f"{str(path)!r} is not a valid safetensors file: {cause}") from None
    return Header({info.name: info for info in infos}, metadata)


def _describe(name: str, member: Any, path: Path, data_start: int) -> TensorInfo:
    dtype = member["dtype"]
    shape = tuple(member["shape"])
    start, end = member["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, start, end)):
        raise ValueError(f"{name!r} has a side or an offset that is not a count")
    if math.prod(shape) * _BITS[dtype] != (end - start) * 8:
        raise ValueError(f"the size of {name!r} does not fit its shape")
    return TensorInfo(name, dtype, shape, path, data_start + start, end - start)
