"""ZenFlow: a few columns of each matrix are updated on the device at every step, the rest on the host."""

import math
import sys
from typing import Any

from torch.optim import Optimizer

from lockstep.config import StrategyConfig
from lockstep.errors import ConfigError
from lockstep.internals.deepspeed_adam import WAY_ROUND, load_kernel
from lockstep.ranks.process_group import ProcessGroupTeam
from lockstep.strategies.backends.base import Engine, Plan
from lockstep.strategies.backends.zenflow_engine import ZenFlowEngine, matrix_shape, trained_groups
from lockstep.strategies.backends.zenflow_optimizer import ZenFlowOptimizer, require_adamw
from lockstep.strategies.backends.zenflow_update import ZenFlowUpdate
from lockstep.strategies.backends.zero import ZeroBackend
from lockstep.strategies.update import Update


class ZenFlowBackend(ZeroBackend):
    def __init__(self, team: ProcessGroupTeam, config: StrategyConfig) -> None:
        assert config.deepspeed is not None
        self.settings: dict[str, Any] = config.deepspeed.zenflow or {}
        if self.settings["overlap_step"] and sys.platform != "linux":
            raise ConfigError("ZenFlow's overlap_step exists only on Linux. Set it to false.")
        super().__init__(team, config)
        # DeepSpeed's own optimizers take the steps.
        self.uses_host_adam = False

    def check(self, plan: Plan) -> None:
        super().check(plan)
        if plan.optimizer is None:
            return
        require_adamw(plan.optimizer)
        if any(plan.optimizer.state.values()):
            raise ConfigError(
                "The optimizer already has state, which ZenFlow can't take over. Pass a new one, and resume "
                "with a checkpoint handle."
            )
        for slots in trained_groups(plan).values():
            stretch = math.ceil(sum(slot.numel for slot in slots) / self.team.size)
            for slot in slots:
                if not slot.numel:
                    raise ConfigError(f"ZenFlow can't train {slot.name}, which is empty. Freeze it.")
                if len(shape := matrix_shape(slot)) == 2 and shape[0] > stretch:
                    raise ConfigError(
                        f"ZenFlow gives each rank {stretch} elements of the parameter group of {slot.name}, "
                        f"which is less than its columns of {shape[0]}. Merge that group with another."
                    )
        try:
            load_kernel()
        except ConfigError as error:
            advice = "Install one (g++), or remove the zenflow block."
            raise ConfigError(str(error).replace(WAY_ROUND, advice)) from error

    def create_engine(self, plan: Plan) -> Engine:
        return ZenFlowEngine(plan, self.team) if plan.trained else super().create_engine(plan)

    def adopt_optimizer(self, optimizer: Optimizer, model: Any, scaler: Any, call: str) -> Update:
        return ZenFlowUpdate(ZenFlowOptimizer(optimizer, model, self), scaler, call, self)
