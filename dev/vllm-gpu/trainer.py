"""A trainer for an engine to follow."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import inside
import models
import torch
from engines import Engine
from hipfile_rs.vllm import TrainerInitInfo
from vllm.distributed.weight_transfer import WeightTransferTrainerFactory, base


class Trainer(base.WeightSource):  # type: ignore[misc]
    """It is the source of our sender's weights, and its client."""

    def __init__(self, engine: Engine, feed: Path) -> None:
        self.state = models.state_of(engine.folder)
        self.seeds: list[int] = []
        # How long the engine took for each call of the last update.
        self.seconds: dict[str, float] = {}
        self._engine = engine
        info = TrainerInitInfo(feed, rank=0)
        self.sender = WeightTransferTrainerFactory.trainer_init(info, client=self, source=self)

    def step(self) -> None:
        self.seeds.append(len(self.seeds))
        models.step(self.state, self.seeds[-1])

    @cached_property
    def metadata(self) -> list[Any]:
        return [base.ParamMeta(name, it.dtype, it.shape) for name, it in self.state.items()]

    def iter_full(self) -> Iterator[tuple[str, torch.Tensor]]:
        return iter(self.state.items())

    def _call(self, method: str, *args: Any) -> None:
        self.seconds[method] = self._engine(inside.call, method, *args)

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._call("init_weight_transfer_engine", {"init_info": init_info})

    def start_weight_update(self) -> None:
        self._call("start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._call("update_weights", {"update_info": update_info})

    def finish_weight_update(self) -> None:
        self._call("finish_weight_update")
