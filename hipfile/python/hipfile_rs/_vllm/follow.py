"""The weight transfer engine "hipfile", which follows a feed of versions.

vLLM may serve between any two of an update's calls. So `start_weight_update` only starts a fetch,
`update_weights` waits for it, and `finish_weight_update` makes the whole change.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from vllm.distributed.weight_transfer import base

from .._feed import Follower, Update
from .._model import Model
from .ranks import gather, together
from .served import Served

# No feed has this version. A follower that holds it checks a whole one before it changes anything.
_OTHER_WEIGHTS = "0" * 16

# Ranks find different versions if the trainer publishes while they look.
_MOST_FETCHES = 3

# A CUDA graph replays the first without Python, but not the second.
_SERVING_METHODS = ("forward", "compute_logits")


@dataclass
class InitInfo(base.WeightTransferInitInfo):  # type: ignore[misc]
    feed: str


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    # If the newest version is another, the update fails and changes nothing.
    version: str | None = None


class _Fetched(NamedTuple):
    version: str
    # There is none if the model has that version already.
    update: Update | None = None
    # It is there if the version must be loaded whole.
    opened: Model | None = None


def _fetch(follower: Follower, base_version: str | None) -> _Fetched:
    follower.version = base_version or _OTHER_WEIGHTS
    if (update := follower.fetch()) is not None:
        return _Fetched(update.version, update, None if base_version else update.model())
    if base_version is None:
        raise ValueError("the feed has no version yet")
    return _Fetched(base_version)


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError("an update has failed halfway, so the model must not run until one succeeds")


class HipfileEngine(base.WeightTransferEngine):  # type: ignore[misc]
    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._served = Served(self.model, self.model_config, self.device)
        self._feed: str | None = None
        self._fetcher = ThreadPoolExecutor(1, "hipfile-feed")
        self._fetching: Future[_Fetched] | None = None
        self._agreed: _Fetched | None = None
        attributes = vars(self.model)
        self._own_methods = {it: attributes[it] for it in _SERVING_METHODS if it in attributes}

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        self._feed = init_info.feed

    def start_weight_update(self) -> None:
        if self._feed is None:
            raise RuntimeError("there is no feed: call init_weight_transfer_engine first")
        follower = Follower(self._feed, self.device)
        self._agreed = None
        self._fetching = self._fetcher.submit(_fetch, follower, self._served.base_version())

    def receive_weights(self, update_info: UpdateInfo) -> None:
        version = self._wait_for_fetch().version
        if update_info.version not in (None, version):
            raise ValueError(f"the feed's newest version is {version}, not {update_info.version}")

    def _wait_for_fetch(self) -> _Fetched:
        """What this rank has fetched, once all have the same version."""
        fetches = 1
        while self._agreed is None:
            assert self._fetching is not None
            fetched = together(self._fetching.result)
            if len(versions := set(gather(fetched.version))) == 1:
                self._agreed = fetched
            elif fetches < _MOST_FETCHES:
                fetches += 1
                self.start_weight_update()
            else:
                raise RuntimeError(f"the ranks find different versions: {sorted(versions)}")
        return self._agreed

    def finish_weight_update(self) -> None:
        fetched = self._wait_for_fetch()
        self._fetching = self._agreed = None
        attributes = self.model.__dict__
        attributes.update(dict.fromkeys(_SERVING_METHODS, _refuse))
        together(lambda: self._change_to(fetched))
        for name in _SERVING_METHODS:
            del attributes[name]
        attributes.update(self._own_methods)

    def _change_to(self, fetched: _Fetched) -> None:
        if fetched.update is not None:
            self._served.change(fetched.update, fetched.opened)

    def shutdown(self) -> None:
        self._feed = self._fetching = self._agreed = None
