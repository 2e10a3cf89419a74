"""One trained model's gradients between `backward` and `zero_grad`: adding to, reading and dropping them."""

from collections.abc import Container
from typing import Any, NamedTuple

import torch

from lockstep.errors import warn
from lockstep.internals.tensor_data import raw_data
from lockstep.internals.torch import scale_all
from lockstep.models.parameters import ParamInfo
from lockstep.shards import Shard
from lockstep.strategies.training.loss_scaler import LossScaler
from lockstep.strategies.training.losses import UpdateLosses
from lockstep.strategies.training.optimizers.optimizer_list import OptimizerList
from lockstep.strategies.training.optimizers.prepared import PreparedOptimizer
from lockstep.strategies.training.weighting import Weighed, Weighting


class Reduced(NamedTuple):
    gradients: list[torch.Tensor | None]
    # Whether any rank set the flag that was asked about.
    is_flagged: bool
    # What the weights of the batches still ask the gradients to be multiplied by.
    correction: float


class AccumulatedGradients:
    def __init__(self, optimizer: PreparedOptimizer | OptimizerList, scaler: LossScaler) -> None:
        self.optimizer = optimizer
        self.model = optimizer.model
        # The user's own objects.
        self.given = [member.optimizer for member in optimizer.members]
        # Since the last `zero_grad`: whether there has been a `backward`, and whose `.grad` was set to None.
        self.has_gradients = False
        self.dropped: set[ParamInfo] = set()
        # How often the gradients have changed, and how often they were dropped.
        self.changes = self.clearings = 0
        # Set by `no_sync`, and by a forward pass inside it for the backward pass that follows.
        self.no_sync_depth = 0
        self.defers_next_sync = False
        # Whether all passes of this update were inside `no_sync`, and nothing has reduced their gradients since.
        self.is_unreduced = False
        self._engine = self.model.engine
        self._status = self.model.guard.status
        # After a step, what turns each stepped parameter's gradient in the engine into the one that the optimizer got.
        self._stepped: dict[ParamInfo, float] = {}
        self._held = [self.model.guard.records[info].is_on_this_rank for info in self.model.trained]
        self._comm = self.model.mesh.comm
        self._config = self._engine.plan.config
        self._scaler = scaler
        # An engine's averaging is undone in the gradient hook where a caller may read `.grad`, and otherwise
        # in the optimizer's step, where it is free.
        divisor = self._engine.gradient_divisor
        self._is_readable = is_readable = not optimizer.is_sharded and self._config.mixed_precision != "fp16"
        self.hook_factor, self._step_factor = (divisor, 1) if is_readable else (1, divisor)
        self._scale: float | None = None
        self.weighting = Weighting(self.model.data)
        self._losses = UpdateLosses(self.model.data)
        self._has_stale_gradients = False
        # Gradients that an engine holds are out of reach of these two methods.
        for owner in (*self.given, self.model.module):
            self.model.patches.replace(owner, "zero_grad", lambda set_to_none=True: self.zero_grad())

    @property
    def is_pending(self) -> bool:
        return self._status.is_mid_update

    def loss_scale(self) -> float:
        """Fixed until this model's step, though another model's overflow may change the scaler before."""
        if self._scale is None:
            self._scale = self._scaler.scale
        return self._scale

    def record(self, loss: torch.Tensor, share: float, batch: object = None, weight: float = 0.0) -> None:
        """For a loss whose `share` was known beforehand."""
        self.weighting.has_fixed_shares |= bool(share)
        self._add(loss, share, batch, weight)

    def record_weighed(self, loss: torch.Tensor, weighed: Weighed) -> None:
        self._add(loss, self.weighting.record(weighed), weighed.info, weighed.weight)

    def correct_readable_gradients(self) -> None:
        """The loop may read `.grad` after its last backward pass, and must find the final scale. Collective."""
        if self._is_readable and (factor := self.weighting.early_correction()) is not None:
            self._correct(factor)

    def _correct(self, factor: Any) -> None:
        if torch.is_tensor(factor) or factor != 1:
            with self.model.unguarded():
                scale_all([gradient for gradient in self._engine.gradients() if gradient is not None], factor)
            self.weighting.note_correction(factor)

    def _add(self, loss: torch.Tensor, share: Any, batch: object, weight: Any) -> None:
        if self._has_stale_gradients:
            self._has_stale_gradients = False
            warn(
                "backward was called after step with no zero_grad in between, so it adds to the gradients of "
                "the last update. Call strategy.zero_grad(optimizer) after each step."
            )
        self.is_unreduced = bool(self.no_sync_depth) and (self.is_unreduced or not self.has_gradients)
        self._status.is_mid_update = self.has_gradients = True
        self.changes += 1
        self._stepped = {}
        self._losses.add(loss, share, batch, weight)

    def zero_grad(self) -> None:
        with self.model.unguarded():
            self._engine.clear_gradients()
        self._engine.grad_hooks.forget()
        self._losses = UpdateLosses(self.model.data)
        self.weighting.reset()
        self._scale = None
        self._status.is_mid_update = self._has_stale_gradients = self.has_gradients = False
        self.dropped, self._stepped = set(), {}
        self.clearings += 1

    def drop_gradient(self, info: ParamInfo) -> None:
        """For `parameter.grad = None`. Not collective, so unless all are dropped it waits for `apply_drops`."""
        if self.has_gradients:
            self.dropped.add(info)
        if len(self.dropped) == len(self.model.trained):
            self.zero_grad()

    def apply_drops(self) -> None:
        """Collective where there are any."""
        if self.dropped:
            dropped, self.dropped = self.dropped, set()
            self.zero_some(dropped)

    def finish_reduction(self, call: str, flag: bool = False) -> Reduced:
        """The gradients outside a step. Collective."""
        # Where a local step is refused, it stays so.
        self.is_unreduced &= not self.can_step_locally
        with self.model.unguarded(), self._comm.inside(call):
            gradients = self._engine.gradients()
            mine = [flag, self._engine.has_late_gradients(), *map(float, self.weighting.own_sums())]
            flags, late, *sums = map(sum, zip(*self._comm.roll_call(call, mine), strict=True))
            if late:
                self._engine.expect_late_gradients()
                gradients = self._engine.gradients()
        correction = self.weighting.pending_correction(*sums)
        if self._is_readable:
            self._correct(correction)
        return Reduced(gradients, bool(flags), 1.0 if self._is_readable else correction)

    def full_gradient(self, info: ParamInfo) -> torch.Tensor | None:
        """Collective."""
        gradient, unscale, is_used = self._gradient_of(info)
        if not is_used and self._config.unused_parameters == "skip":
            return None
        with self.model.unguarded():
            master = self._engine.masters[info]
            own = (
                torch.zeros_like(master.data)
                if gradient is None
                else gradient.to_dense().to(master.data.dtype)
            )
            return self._gather_gradient(master.like(own)).to(info.master_dtype) * unscale

    def _gather_gradient(self, gradient: Shard) -> torch.Tensor:
        return self._comm.gather_full(gradient)

    def set_gradient(self, info: ParamInfo, full: torch.Tensor) -> None:
        """Replace the reduced gradient by one that all ranks have. Collective."""
        gradient, unscale, _ = self._gradient_of(info)
        if gradient is not None:
            self._engine.masters[info].like(raw_data(gradient)).fill_from(full / unscale)
        index = self.model.trained.index(info)
        self._engine.grad_hooks.used[index] = self._held[index]

    def _gradient_of(self, info: ParamInfo) -> tuple[torch.Tensor | None, float, bool]:
        """This rank's live shard, what unscales it, and whether any rank has used the parameter. Collective."""
        self.apply_drops()
        index = self.model.trained.index(info)
        gradients, is_used, correction = self.finish_reduction(
            "full_gradient", self._engine.grad_hooks.used[index]
        )
        return gradients[index], self._unscale(info, correction), is_used

    def _unscale(self, info: ParamInfo, correction: float) -> float:
        return self._stepped.get(info, correction * self._step_factor / (self._scale or 1.0))

    def shards_for_norms(self, call: str) -> dict[ParamInfo, tuple[torch.Tensor | None, float, bool]]:
        """For each parameter its live shard, what unscales that, and whether it has a gradient here. Collective."""
        self.apply_drops()
        gradients, _, correction = self.finish_reduction(call)
        are_all_used = self._config.unused_parameters != "skip"
        return {
            info: (gradient, self._unscale(info, correction), is_used or are_all_used)
            for info, gradient, is_used in zip(
                self.model.trained, gradients, self._engine.grad_hooks.used, strict=True
            )
        }

    def reduced(
        self, call: str, params: Container[ParamInfo]
    ) -> tuple[list[tuple[torch.Tensor, int]], float]:
        """This rank's live shards of these gradients, each with its replicas, and what unscales them. Collective."""
        self.apply_drops()
        gradients, _, correction = self.finish_reduction(call)
        self.changes += 1
        pairs = zip(self.model.trained, gradients, strict=True)
        own = [(info, gradient) for info, gradient in pairs if info in params and gradient is not None]
        shards = [(g.values() if g.is_sparse else g, self._engine.masters[info].replicas) for info, g in own]
        return shards, correction * self._step_factor / self.loss_scale()

    def zero_some(self, params: Container[ParamInfo]) -> None:
        """Drop the gradients of `params` alone. Collective, unless they are all."""
        hooks, others = self._engine.grad_hooks, [info not in params for info in self.model.trained]
        if not any(others):
            return self.zero_grad()
        is_needed = any(used and is_other for used, is_other in zip(hooks.used, others, strict=True))
        if not any(flag for (flag,) in self._comm.roll_call("zero_grad", [is_needed])):
            return self.zero_grad()
        gradients = self.finish_reduction("zero_grad").gradients
        self.changes += 1
        for index, (gradient, is_other) in enumerate(zip(gradients, others, strict=True)):
            hooks.used[index] &= is_other
            if gradient is not None:
                gradient.mul_(self._scaler.scale / self.loss_scale()) if is_other else gradient.zero_()
        self._scale, self._has_stale_gradients = self._scaler.scale, False
        return None

    def _end_update(self, *, leaves_gradients: bool) -> None:
        self._losses = UpdateLosses(self.model.data)
        self.weighting.reset()
        self.changes += 1
        self.model.denied_gradients.clear()
        self._status.is_mid_update, self._has_stale_gradients = False, leaves_gradients

    @property
    def can_step_locally(self) -> bool:
        """Whether each rank has all weights and optimizer state, and needs no other to tell of an overflow."""
        return self._is_readable and not self.model.mesh.splits_models

    def local_gradients(self) -> dict[ParamInfo, torch.Tensor]:
        """Each is this rank's term of the mean over all ranks."""
        hooks = self._engine.grad_hooks
        found = zip(self.model.trained, hooks.leaves, hooks.used, strict=True)
        return {info: leaf.grad for info, leaf, is_used in found if is_used and leaf.grad is not None}
