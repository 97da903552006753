"""A folder of versions, which one trainer adds to and any number of servers follow."""

import os
from collections.abc import Mapping
from typing import Any

from . import _native
from ._delta import Targets, Tracker, gpu_of, state_of, targets_of
from ._model import Model, wrap_model
from ._save import check_sizes
from ._url import as_location


class Publisher:
    """The trainer's side of a feed, in a folder or under a URL's prefix.

    Each version is a `Delta` from the one before. One in `whole_every`, which is 50 by default, is
    also there whole and packed, as is the first after a restart. The feed keeps the last `keep` of
    those, which is 2 by default, and the deltas since. `pinned` is as for a `Tracker`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        whole_every: int | None = None,
        keep: int | None = None,
        pinned: bool = False,
    ) -> None:
        check_sizes(whole_every=whole_every, keep=keep)
        self._native = _native.Feed(as_location(folder), whole_every, keep)
        self._tracker = Tracker(pinned=pinned)

    def publish(
        self, state_dict: Mapping[str, Any], *, metadata: Mapping[str, str] | None = None
    ) -> int:
        """Makes these tensors the newest version, and gives its number once that is durable.

        The numbers count from 0. If the newest version is these very weights, none is added.
        """
        state = state_of(state_dict, metadata)
        return self._native.publish(self._tracker._on(state.gpu), state)


class Follower:
    """A server's side of a feed, for weights on a PyTorch `device`.

        follower = hipfile_rs.Follower("feed", "cuda")
        if update := follower.fetch():  # while the model still serves
            update.apply(model.state_dict())  # the pause

    `version` is the one that the weights are already, if that is known, as from `version_of`.
    """

    def __init__(
        self, folder: str | os.PathLike[str], device: Any, *, version: str | None = None
    ) -> None:
        self._native = _native.Feed(as_location(folder), None, None)
        self._gpu = gpu_of(device)
        self._held = _native.Held(version)

    @property
    def version(self) -> str | None:
        """The one that the weights are. After an update that has failed halfway it is `None`."""
        return self._held.get()

    @version.setter
    def version(self, version: str | None) -> None:
        self._held.set(version)

    def fetch(self) -> "Update | None":
        """Fetches and checks what leads to the newest version. It is `None` if there is no newer."""
        native = self._native.fetch(self._gpu, self._held)
        return None if native is None else Update(native, self._held)


class Update:
    """A newer version, from `Follower.fetch`."""

    number: int
    """Its number in the feed."""
    version: str
    """The version that it makes."""

    def __init__(self, native: _native.Update, held: _native.Held) -> None:
        self._native = native
        self._held = held
        self.number, self.version = native.describe()

    def apply(self, targets: Targets) -> bool:
        """Makes contiguous tensors this version. `targets` is a state dict, or slices as for `load_into`.

        It returns whether deltas did that in place. If they do not reach back to the tensors'
        version, or those are not what the follower thought, it loads them whole instead.
        """
        return self._native.apply(targets_of(targets, self._native.shape_of), self._held)

    def model(self) -> Model:
        """This version, for a load of your own. Set the follower's `version` after that."""
        return wrap_model(self._native.model(), {})
