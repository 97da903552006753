"""The folder that PyTorch's Hugging Face reader and writer use, and what we add to it.

Each file has at most one chunk of a tensor, under the tensor's name. Its metadata says where in
the tensor each chunk lies. We add the tensor's whole shape and its keys in a nested state, and a
summary of the save, all as JSON. Any other value is kept as the bytes of `torch.save`, in a tensor
that is marked as such.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypedDict

_PLACES_KEY = "DCP_SHARDING_INFO"
_SUMMARY_KEY = "HIPFILE_DCP_SUMMARY"


class Place(NamedTuple):
    """What one tensor of a file is a part of."""

    offsets: tuple[int, ...]
    # The keys and list indices that lead to the value in the state dict.
    nesting: tuple[str | int, ...]
    # PyTorch's writer does not record it.
    whole_shape: tuple[int, ...] | None = None
    is_object: bool = False


class Summary(TypedDict, total=False):
    """What is true of a whole save. Each file has any of these fields, or none."""

    save_id: str | None
    # How many elements no chunk covers, for each tensor that was saved with gaps.
    gaps: dict[str, int]
    # A planner's own data, unless it is the nesting that the places have.
    planner_data: Any


def to_metadata(places: Mapping[str, Place], summary: Summary) -> dict[str, str]:
    records = {
        name: {
            "saved_offsets": place.offsets,
            "nesting": place.nesting,
            "whole_shape": place.whole_shape,
            "is_object": place.is_object,
        }
        for name, place in places.items()
    }
    metadata = {"format": "pt", "DCP_VERSION": "1.0", _PLACES_KEY: json.dumps(records)}
    try:
        return metadata | {_SUMMARY_KEY: json.dumps(summary)}
    except (TypeError, ValueError) as cause:
        raise TypeError(f"planner_data is saved as JSON: {cause}") from None


def read_places(metadata: Mapping[str, str]) -> dict[str, Place]:
    """The places that a file records. An ordinary model records none."""
    places = {}
    try:
        for name, record in json.loads(metadata.get(_PLACES_KEY, "{}")).items():
            shape = record.get("whole_shape")
            places[name] = Place(
                offsets=tuple(map(int, record["saved_offsets"])),
                nesting=tuple(record.get("nesting") or [name]),
                whole_shape=None if shape is None else tuple(map(int, shape)),
                is_object=bool(record.get("is_object")),
            )
    except (AttributeError, KeyError, TypeError, ValueError) as cause:
        raise ValueError(f"the checkpoint's {_PLACES_KEY} is damaged: {cause!r}") from cause
    return places


def read_summary(files: Iterable[Mapping[str, str]]) -> Summary:
    """Gathers it from the metadata of each file, in any order."""
    summary = Summary()
    try:
        for metadata in files:
            summary.update(json.loads(metadata.get(_SUMMARY_KEY, "{}")))
        summary["gaps"] = {name: int(gap) for name, gap in summary.get("gaps", {}).items()}
    except (AttributeError, TypeError, ValueError) as cause:
        raise ValueError(f"the checkpoint's {_SUMMARY_KEY} is damaged: {cause!r}") from cause
    return summary
