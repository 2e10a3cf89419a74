"""An update that ends in a step of ZenFlow."""

import dataclasses
import warnings
from typing import TYPE_CHECKING

import torch

from lockstep.config.zenflow import steps_between_selections
from lockstep.errors import ConfigError, LockstepWarning
from lockstep.strategies.backends.zenflow_optimizer import ZenFlowOptimizer
from lockstep.strategies.models.slots import Slot
from lockstep.strategies.scaler import LossScaler
from lockstep.strategies.update import StepResult, Update

if TYPE_CHECKING:
    from lockstep.strategies.backends.zenflow import ZenFlowBackend

GIVE_LENGTH = "Set steps_per_epoch in the zenflow block, or give strategy.accumulate a loader with a length."


class ZenFlowUpdate(Update):
    optimizer: ZenFlowOptimizer

    def __init__(
        self, optimizer: ZenFlowOptimizer, scaler: LossScaler, call: str, backend: "ZenFlowBackend"
    ) -> None:
        super().__init__(optimizer, scaler, call)
        self._backend = backend
        self._has_warned = False

    def step(self, max_grad_norm: float | None) -> StepResult:
        optimizer = self.optimizer
        optimizer.select_interval = self._select_interval()
        optimizer.max_grad_norm = max_grad_norm or 0.0
        # Its norm is of gradients not yet reduced. That tells whether they are finite, and no more.
        result = super().step(None)
        if result.skipped:
            return dataclasses.replace(result, full_update=False)
        return dataclasses.replace(
            result, grad_norm=optimizer.grad_norm, full_update=optimizer.was_full_update
        )

    def full_gradient(self, slot: Slot) -> torch.Tensor | None:
        index = self.model.trained.index(slot)
        rows = self._team.roll_call("full_gradient", [self._engine.taps.used[index]])
        if not any(used for (used,) in rows) and self._config.unused_parameters == "skip":
            return None
        whole = torch.zeros(slot.shape, dtype=slot.master_dtype, device=self._team.device)
        if (own := self._engine.gradients()[index]) is not None:
            whole.copy_(own)
        self._team.allreduce_(whole)
        return whole * (self._step_factor / self._team.size)

    def _select_interval(self) -> int:
        """In steps. At 0, DeepSpeed keeps the first selection."""
        settings = self._backend.settings
        steps = steps_between_selections(settings, self._backend.epoch_length())
        if steps is None and settings["select_strategy"] == "epoch":
            raise ConfigError(f"ZenFlow selects by epoch, but an epoch's length is unknown. {GIVE_LENGTH}")
        if steps is None:
            self._warn(
                f"ZenFlow will select its columns only once: an epoch's length is unknown. {GIVE_LENGTH}"
            )
        elif settings["update_interval"] != "auto" and steps < settings["update_interval"]:
            self._warn(
                f"ZenFlow selects its columns every {steps} steps, with a full update before each selection, "
                f"so its update_interval of {settings['update_interval']} is never reached. Set "
                "select_strategy to 'step', with a longer select_interval."
            )
        return steps or 0

    def _warn(self, message: str) -> None:
        if not self._has_warned and self._team.rank == 0:
            warnings.warn(message, LockstepWarning, stacklevel=5)
        self._has_warned = True
