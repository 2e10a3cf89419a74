"""ZenFlow: a few columns of each matrix are updated on the device at every step, the rest on the host."""

import math
import sys
from typing import Any

from torch.optim import Optimizer

from lockstep.config import StrategyConfig
from lockstep.errors import ConfigError
from lockstep.internals.deepspeed_adam import require_kernel
from lockstep.ranks.process_group import ProcessGroupCommunicator
from lockstep.strategies.backends.base import Engine, ModelPlan
from lockstep.strategies.backends.zero import ZeroBackend
from lockstep.strategies.training.step import StepState
from lockstep.strategies.zenflow.engine import ZenFlowEngine, matrix_shape, trained_groups
from lockstep.strategies.zenflow.optimizer import ZenFlowOptimizer, require_adamw
from lockstep.strategies.zenflow.update import ZenFlowUpdate


class ZenFlowBackend(ZeroBackend):
    keeps_own_weights = True

    def __init__(self, comm: ProcessGroupCommunicator, config: StrategyConfig) -> None:
        assert config.deepspeed is not None
        if (config.deepspeed.zenflow or {})["overlap_step"] and sys.platform != "linux":
            raise ConfigError("ZenFlow's overlap_step exists only on Linux. Set it to false.")
        super().__init__(comm, config)
        # DeepSpeed's own optimizers take the steps.
        self.uses_host_adam = False

    def check(self, plan: ModelPlan) -> None:
        super().check(plan)
        if plan.optimizer is None:
            return
        if plan.further_optimizers:
            raise ConfigError("ZenFlow computes AdamW for the whole model. Pass one optimizer, not a list.")
        require_adamw(plan.optimizer)
        if any(plan.optimizer.state.values()):
            raise ConfigError(
                "The optimizer already has state, which ZenFlow can't take over. Pass a new one, and resume "
                "with a checkpoint handle."
            )
        for params in trained_groups(plan).values():
            partition = math.ceil(sum(info.numel for info in params) / plan.mesh.shard.size)
            for info in params:
                if not info.numel:
                    raise ConfigError(f"ZenFlow can't train {info.name}, which is empty. Freeze it.")
                if len(shape := matrix_shape(info)) == 2 and shape[0] > partition:
                    raise ConfigError(
                        f"ZenFlow gives each rank {partition} elements of the parameter group of {info.name}, "
                        f"which is less than its columns of {shape[0]}. Merge that group with another."
                    )
        require_kernel("remove the zenflow block")

    def create_engine(self, plan: ModelPlan) -> Engine:
        return ZenFlowEngine(plan) if plan.trained else super().create_engine(plan)

    def adopt_optimizer(self, optimizer: Optimizer, model: Any, scaler: Any, call: str) -> StepState:
        return ZenFlowUpdate(ZenFlowOptimizer(optimizer, model, self), scaler, call, self)
