"""The trainer's side of vLLM's weight transfer backend "hipfile". Importing it imports vLLM.

info = hipfile_rs.vllm.TrainerInitInfo("s3://weights/policy", rank=rank)
sender = WeightTransferTrainerFactory.trainer_init(info, client=client, source=ModuleSource(model))
sender.send_weights()  # after each step
"""

import os
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

from vllm.distributed.weight_transfer import base

from . import _vllm
from ._delta import version_of
from ._feed import Publisher
from ._url import absolute

__all__ = ["TrainerEngine", "TrainerInitInfo"]

# A trainer's process does not load vLLM's plug-ins.
_vllm.register()


@dataclass
class TrainerInitInfo(base.TrainerInitInfo):  # type: ignore[misc]
    """A folder or a URL that the servers can read too. The keywords are `rank` and a `Publisher`'s."""

    backend: ClassVar[str] = _vllm.NAME

    feed: str | os.PathLike[str]
    _: KW_ONLY
    whole_every: int | None = None
    keep: int | None = None
    pinned: bool = False


class TrainerEngine(base.TrainerWeightTransferEngine):  # type: ignore[misc]
    """Every rank of the trainer makes each call. Rank 0 gathers the weights, and does the rest."""

    init_info_cls = TrainerInitInfo

    def __init__(self, info: TrainerInitInfo, client: Any, source: Any) -> None:
        super().__init__(client=client, source=source, is_sender=info.is_sender, rank=info.rank)
        self._publisher = Publisher(
            info.feed, whole_every=info.whole_every, keep=info.keep, pinned=info.pinned
        )
        # It has been published, and the servers have been told to fetch it.
        self._announced: str | None = None

    @classmethod
    def trainer_init(cls, init_info: TrainerInitInfo, *, client: Any, source: Any = None) -> Self:
        if source is None:
            raise ValueError("the backend hipfile needs a source of weights, such as ModuleSource")
        if init_info.is_sender:
            client.init_weight_transfer_engine({"feed": os.fspath(absolute(init_info.feed))})
        return cls(init_info, client, source)

    def publish(self) -> None:
        """Publishes the weights and has the servers fetch them. They go on serving the old ones."""
        if not self.is_sender:
            # Gathering a tensor takes every rank.
            for _ in self.source.iter_full():
                pass
            self._announced = ""
            return
        if self._announced is not None:
            raise RuntimeError("the last version has not been sent: call send_weights first")
        weights = {name: tensor.detach() for name, tensor in self.source.iter_full()}
        if missing := [meta.name for meta in self.source.metadata if meta.name not in weights]:
            raise ValueError(f"rank 0 must own every parameter, and lacks {missing[0]!r}")
        self._publisher.publish(weights)
        version = version_of(weights)
        self.client.start_weight_update()
        self._announced = version

    def send_weights(self) -> None:
        """Changes the servers' weights. It first calls `publish`, unless you have since the last time."""
        if self._announced is None:
            self.publish()
        version, self._announced = self._announced, None
        if self.is_sender:
            self.client.update_weights({"version": version})
            self.client.finish_weight_update()
