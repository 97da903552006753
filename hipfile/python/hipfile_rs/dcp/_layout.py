"""The folder that PyTorch's Hugging Face reader and writer use, and what we add to it.

Each file has at most one chunk of a tensor, under the tensor's name. Its metadata says where in
the tensor each chunk lies. We add the tensor's whole shape, so that a lost file is noticed, and
keep any other value as the bytes of `torch.save`, in a tensor that is marked as such.
"""

import json
from collections.abc import Mapping
from typing import NamedTuple

SHARD_PATTERN = "shard-*-model-*-of-*.safetensors"

_PLACES_KEY = "DCP_SHARDING_INFO"


class Place(NamedTuple):
    """What one tensor of a file is a part of."""

    offsets: tuple[int, ...]
    # PyTorch's writer does not record it.
    whole_shape: tuple[int, ...] | None = None
    is_object: bool = False


def file_names(counts: list[int]) -> list[str]:
    """The names for each rank's count of files, in order. A lone file is an ordinary model."""
    if sum(counts) == 1:
        return ["model.safetensors"]
    return [name for rank, count in enumerate(counts) for name in shard_names(rank, count)]


def shard_names(rank: int, count: int) -> list[str]:
    return [
        f"shard-{rank + 1:05}-model-{index + 1:05}-of-{count:05}.safetensors"
        for index in range(count)
    ]


def to_metadata(places: Mapping[str, Place]) -> dict[str, str]:
    records = {
        name: {
            "saved_offsets": place.offsets,
            "whole_shape": place.whole_shape,
            "is_object": place.is_object,
        }
        for name, place in places.items()
    }
    return {"format": "pt", "DCP_VERSION": "1.0", _PLACES_KEY: json.dumps(records)}


def from_metadata(metadata: Mapping[str, str]) -> dict[str, Place]:
    """The places that a file records. An ordinary model records none."""
    places = {}
    try:
        for name, record in json.loads(metadata.get(_PLACES_KEY, "{}")).items():
            shape = record.get("whole_shape")
            places[name] = Place(
                offsets=tuple(map(int, record["saved_offsets"])),
                whole_shape=None if shape is None else tuple(map(int, shape)),
                is_object=bool(record.get("is_object")),
            )
    except (AttributeError, KeyError, TypeError, ValueError) as cause:
        raise ValueError(f"the checkpoint's {_PLACES_KEY} is damaged: {cause!r}") from cause
    return places
