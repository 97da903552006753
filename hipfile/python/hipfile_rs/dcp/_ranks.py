"""The ranks of a run, which may be one process with no group."""

from functools import cached_property
from typing import Any

from torch import distributed


class Ranks:
    """Each method is a collective, except in a lone process."""

    def __init__(self, group: Any) -> None:
        self._given = group

    @cached_property
    def group(self) -> Any:
        """`None` for a lone process. It is made at its first use, which may be long after the run."""
        if self._given is not None:
            return self._given
        if not distributed.is_initialized() or distributed.get_world_size() == 1:
            return None
        # A save's collectives run beside training's, so they cannot share its group.
        return distributed.new_group(backend="gloo")

    @property
    def is_coordinator(self) -> bool:
        return self.group is None or distributed.get_rank(self.group) == 0

    def broadcast(self, value: Any = None) -> Any:
        """The coordinator's value."""
        values = [value]
        if self.group is not None:
            source = distributed.get_global_rank(self.group, 0)
            distributed.broadcast_object_list(values, source, self.group)
        return values[0]

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value."""
        if self.group is None:
            return [value]
        values = [None] * distributed.get_world_size(self.group)
        distributed.all_gather_object(values, value, self.group)
        return values
