"""An update that ends in a step of ZenFlow."""

import dataclasses
from typing import Any

import torch

from lockstep.config.zenflow import steps_between_selections
from lockstep.errors import ConfigError, LockstepError, warn
from lockstep.models.parameters import ParamInfo
from lockstep.shards import Shard
from lockstep.strategies.backends.base import Backend
from lockstep.strategies.training.loss_scaler import LossScaler
from lockstep.strategies.training.step import StepResult, StepState
from lockstep.strategies.zenflow.optimizer import ZenFlowOptimizer

GIVE_LENGTH = "Set steps_per_epoch in the zenflow block, or give strategy.accumulate a loader with a length."


class ZenFlowUpdate(StepState):
    optimizer: ZenFlowOptimizer

    def __init__(self, optimizer: ZenFlowOptimizer, scaler: LossScaler, call: str, backend: Backend) -> None:
        super().__init__(optimizer, scaler, call)
        self._backend = backend
        assert backend.config.deepspeed is not None
        self._settings = backend.config.deepspeed.zenflow or {}
        self._has_warned = False

    def step(self, max_grad_norm: float | None, only: Any = None) -> StepResult:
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

    def _gather_gradient(self, gradient: Shard) -> torch.Tensor:
        # Nothing has been reduced yet, so each rank's own gradient is a term.
        full = gradient.data.clone()
        self._comm.allreduce_(full)
        return full / self._step_factor

    def shards_for_norms(self, call: str) -> dict[ParamInfo, tuple[torch.Tensor | None, float, bool]]:
        """No rank holds a reduced gradient, so each is all-reduced by itself."""
        full = {info: self.full_gradient(info) for info in self.model.trained}
        return {info: (gradient, 1.0, gradient is not None) for info, gradient in full.items()}

    def set_gradient(self, info: ParamInfo, full: torch.Tensor) -> None:
        raise LockstepError(
            "ZenFlow reduces gradients in its step, so they can't be changed. Use step(max_grad_norm=...)."
        )

    def _select_interval(self) -> int:
        """In steps. At 0, DeepSpeed keeps the first selection."""
        settings = self._settings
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
        if not self._has_warned and self._comm.rank == 0:
            warn(message)
        self._has_warned = True
