"""Every use of Ludwig's private names."""

from typing import Any

from ludwig.trainers.trainer import Trainer


class AgreeingTrainer(Trainer):
    """Ludwig's own check for NaN weights stops each machine's first rank, and lets the others go on."""

    def _has_nan_or_inf_weights(self, model: Any) -> bool:
        if not self.distributed.strategy.is_model_parallel():
            found = bool(super()._has_nan_or_inf_weights(model))
            return self.distributed.broadcast_object(found, name="NaN weights")
        shards = (
            self.distributed.strategy.training.model(model, "the check for NaN weights").shards().values()
        )
        found = not all(shard.data.isfinite().all() for shard in shards)
        return any(self.distributed.strategy.allgather_object(found))
