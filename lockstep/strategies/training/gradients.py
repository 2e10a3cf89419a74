"""`parameter.grad` where the engine holds gradients sharded or scaled: the full, unscaled gradient so far."""

from collections.abc import Callable
from typing import Any

import torch

from lockstep.errors import LockstepError
from lockstep.models.parameters import ParamInfo
from lockstep.shards import Shard
from lockstep.strategies.guards.access import link_of, source_with_values
from lockstep.strategies.guards.sharded_tensor import ShardedTensor
from lockstep.strategies.training.step import StepState


class ShardedGradient(ShardedTensor):
    remedy = "strategy.full_gradient or step(max_grad_norm=...)"

    def __init__(self, step: StepState, index: int) -> None:
        self.info = info = step.model.trained[index]
        name = f"the gradient of {info.name}"
        super().__init__(step.model.guard.requests, ("gradient", index), name, info.shape, info.master_dtype)
        self._step, self._clearings = step, step.clearings

    @property
    def generation(self) -> tuple[int, int]:
        return self._step.changes, self.writes

    @property
    def is_alive(self) -> bool:
        return super().is_alive and self._clearings == self._step.clearings

    def shard(self) -> Shard:
        raise NotImplementedError("A gradient has shards only once a collective has finished its reduction.")

    def gather(self) -> Any:
        return self._step.full_gradient(self.info)

    def store(self, full: torch.Tensor) -> None:
        self._step.set_gradient(self.info, full)
        self.after_write()


class GuardedGradients:
    def __init__(self, step: StepState) -> None:
        self._step = step
        self._places = {info: index for index, info in enumerate(step.model.trained)}
        self._sources: dict[int, ShardedGradient] = {}
        guard = step.model.guard
        guard.gradients, guard.requests.finders["gradient"] = self, self._source
        step.model.patches.on_undo(setattr, guard, "gradients", None)

    def _source(self, index: int) -> ShardedGradient:
        if index not in self._sources or not self._sources[index].is_alive:
            self._sources[index] = ShardedGradient(self._step, index)
        return self._sources[index]

    def get(self, info: ParamInfo) -> torch.Tensor | None:
        """Collective while there are gradients."""
        if not self._step.has_gradients or info in self._step.dropped:
            return None
        source = self._source(self._places[info])
        full = source.ranks.read(source)
        return None if full is None else source_with_values(source, full)

    def set(self, info: ParamInfo, value: torch.Tensor | None, values_of: Callable[[Any], Any]) -> None:
        if value is None:
            return self._step.drop_gradient(info)
        source = self._source(self._places[info])
        if (link := link_of(value)) and link.source is source and link.geometry is None:
            return None
        if not self._step.is_pending:
            raise LockstepError(
                f"The .grad of {info.name} can be assigned only between strategy.backward and step, where it replaces "
                "the reduced gradient. To train on it, pass a loss such as (parameter * gradient).sum() to backward."
            )
        return source.ranks.write(source, values_of(value))
