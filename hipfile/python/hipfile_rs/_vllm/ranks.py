"""Agreement among the workers of one engine, each of which gets every call."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from vllm import distributed

T = TypeVar("T")


def gather(value: T) -> list[T]:
    """Every worker's value."""
    values = [value]
    for group in (
        distributed.get_tp_group(),
        distributed.get_pcp_group(),
        distributed.get_pp_group(),
    ):
        if group.world_size > 1:
            lists: list[Any] = [None] * group.world_size
            torch.distributed.all_gather_object(lists, values, group=group.cpu_group)
            values = [value for found in lists for value in found]
    return values


def together(call: Callable[[], T]) -> T:
    """Makes the call, and raises on every worker if it has raised on one."""
    try:
        result = call()
    except BaseException as cause:
        gather(repr(cause))
        raise
    for failure in filter(None, gather("")):
        raise RuntimeError(f"another rank has failed: {failure}")
    return result
