"""One trained model's way from `backward` to `step`: the same arithmetic on every backend."""

import contextlib
import dataclasses
import logging
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from lockstep.errors import LockstepError, LockstepWarning, RankMismatchError
from lockstep.internals.torch import count_as_stepped
from lockstep.overrides import override
from lockstep.shards import Shard
from lockstep.strategies.models.slots import Slot
from lockstep.strategies.optimizers.prepared import PreparedOptimizer
from lockstep.strategies.scaler import LossScaler

logger = logging.getLogger("lockstep")


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepResult:
    """What one update did. It is equal on all ranks."""

    # The weighted mean over the update's batches on all ranks.
    loss: float
    # Before clipping; inf where a gradient is not finite.
    grad_norm: float
    # A gradient was not finite, or no batch had any weight. Weights and optimizer are unchanged.
    skipped: bool
    # False only under ZenFlow, between the updates that reach every weight.
    full_update: bool = True


class Update:
    """What has been accumulated for one model and its optimizer."""

    def __init__(self, optimizer: PreparedOptimizer, scaler: LossScaler, call: str) -> None:
        self.optimizer = optimizer
        self.model = optimizer.model
        self.is_pending = False
        self.is_stepping = False
        # Set by `no_sync`, and by a forward pass inside it for the backward pass that follows.
        self.sync_blocks = 0
        self.defers_next_sync = False
        self._call = call
        self._engine = self.model.engine
        self._team = self._engine.team
        self._config = self._engine.plan.config
        self._scaler = scaler
        # Engines average over ranks where a sum is meant. Only a power of two is made up for in the loss,
        # since any other factor would change how half-precision gradients round with the number of ranks.
        ranks = self._team.size // self._config.sequence_parallel_size
        is_scaled = self._config.mixed_precision == "fp16"
        self.loss_factor = 1 if is_scaled else 2 ** (ranks.bit_length() - 1)
        # The rest goes into `.grad` where a caller may read that, and otherwise into the step for free.
        self.tap_factor = 1.0 if is_scaled or optimizer.is_sharded else ranks / self.loss_factor
        self._step_factor = ranks / self.loss_factor / self.tap_factor
        self._scale: float | None = None
        self._losses: list[torch.Tensor] = []
        self._has_stale_gradients = False
        # Gradients that an engine holds are out of reach of these two methods.
        self._overrides = [
            override(owner, "zero_grad", lambda set_to_none=True: self.zero_grad())
            for owner in (optimizer.optimizer, self.model.module)
        ]

    def loss_scale(self) -> float:
        """Fixed until this model's step, though another model's overflow may change the scaler before."""
        if self._scale is None:
            self._scale = self._scaler.scale
        return self._scale

    def record(self, loss: torch.Tensor, share: float) -> None:
        if self._has_stale_gradients:
            self._has_stale_gradients = False
            warnings.warn(
                "backward was called after step with no zero_grad in between, so it adds to the gradients of "
                "the last update. Call strategy.zero_grad(optimizer) after each step.",
                LockstepWarning,
                stacklevel=4,
            )
        self.is_pending = True
        if share:
            self._losses.append(loss.detach().reshape(()).to(self._team.device, torch.float64) * share)

    def zero_grad(self) -> None:
        self._engine.clear_gradients()
        self._engine.taps.forget()
        self._losses = []
        self._scale = None
        self.is_pending = self._has_stale_gradients = False

    def full_gradient(self, slot: Slot) -> torch.Tensor | None:
        index = self.model.trained.index(slot)
        with self._team.inside("full_gradient"):
            gradient = self._engine.gradients()[index]
        is_used = any(
            used for (used,) in self._team.roll_call("full_gradient", [self._engine.taps.used[index]])
        )
        if not is_used and self._config.unused_parameters == "skip":
            return None
        master = self._engine.masters[slot]
        whole = torch.zeros(slot.shape, dtype=slot.master_dtype, device=self._team.device)
        if gradient is not None and master.replica == 0:
            whole.view(-1)[master.start : master.stop] = gradient.reshape(-1)
        self._team.allreduce_(whole)
        return whole * (self._step_factor / (self._scale or 1.0))

    def step(self, max_grad_norm: float | None) -> StepResult:
        self.optimizer.require_unchanged()
        with self._team.inside("step"), torch.no_grad():
            gradients = self._engine.gradients()
            squared_norm, loss, used_any, used_all, changed_buffers = self._totals(gradients)
        if squared_norm and not used_any:
            raise LockstepError(
                "The model has gradients, but none came through strategy.backward, so nothing was updated. "
                "Don't assign .grad or convert a parameter's data after prepare; pass a loss to backward."
            )
        scale = self.loss_scale()
        unscale = self._step_factor / scale
        norm = math.sqrt(squared_norm) * unscale if math.isfinite(squared_norm) else math.inf
        skipped = not used_any or norm == math.inf
        if skipped:
            count_as_stepped(self.optimizer.optimizer)
            if used_any and self._team.rank == 0:
                logger.warning("Skipped an update: a gradient is not finite (loss scale %g).", scale)
        else:
            clip = 1.0 if max_grad_norm is None else min(1.0, max_grad_norm / (norm + 1e-6))
            with self._stepping():
                self.optimizer.step(self._of_used(gradients, bool(used_all)), clip * unscale)
            self.model.publish_update()
        if used_any:
            self._scaler.record(scale, overflowed=skipped)
        if changed_buffers:
            self.model.buffers.follow_coordinator()
        self._losses = []
        self.is_pending, self._has_stale_gradients = False, bool(used_any)
        return StepResult(loss=loss, grad_norm=norm, skipped=skipped)

    def release(self) -> None:
        for change in self._overrides:
            change.remove()
        self.optimizer.release()

    def _totals(self, gradients: list[torch.Tensor | None]) -> list[float]:
        """All that the ranks must agree on, in one small collective and one wait for the device."""
        team, used = self._team, self._engine.taps.used
        order = self.model.call_order.take()
        flags = [0, 0, any(used), all(used), 0, order]
        mine = torch.tensor(flags, dtype=torch.float64, device="cpu").to(team.device, non_blocking=True)
        masters = [self._engine.masters[slot] for slot in self.model.trained]
        mine[0] = _squared_norm(masters, gradients, team.device)
        if team.size > 1:
            mine[4] = self.model.buffers.have_changed()
        if self._losses:
            mine[1] = torch.stack(self._losses).sum() / self._config.sequence_parallel_size
        *totals, orders = team.total(self._call, mine)
        if orders != order * team.size:
            raise RankMismatchError(
                "The ranks called different blocks of a sharded model, or their losses depend on different "
                "ones, so they exchanged the wrong data. Nothing was updated. Under FSDP and ZeRO-3, make every "
                "rank call the same blocks in one order, and use all their outputs (times 0, if need be); "
                "otherwise use ddp, zero1 or zero2."
            )
        return totals

    def _of_used(self, gradients: list[torch.Tensor | None], are_all_used: bool) -> list[torch.Tensor | None]:
        """None for each parameter that no rank used, and a tensor for each other one."""
        used = [True] * len(gradients)
        if not are_all_used and self._config.unused_parameters == "skip":
            flags = torch.tensor(self._engine.taps.used, dtype=torch.uint8, device="cpu")
            self._team.allreduce_(flags, "max")
            used = flags.tolist()
        elif not are_all_used:
            used = [slot.current().requires_grad for slot in self.model.trained]
        masters = self._engine.masters
        return [
            None if not is_used else torch.zeros_like(masters[slot].data) if gradient is None else gradient
            for slot, gradient, is_used in zip(self.model.trained, gradients, used, strict=True)
        ]

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        self.is_stepping = True
        try:
            yield
        finally:
            self.is_stepping = False


def _squared_norm(masters: list[Shard], gradients: list[torch.Tensor | None], device: torch.device) -> Any:
    """This rank's term of the sum. Ranks that hold the same elements each count their part of them."""
    groups: dict[tuple[int, torch.device], list[torch.Tensor]] = {}
    for master, gradient in zip(masters, gradients, strict=True):
        if gradient is not None and gradient.numel():
            groups.setdefault((master.replicas, gradient.device), []).append(gradient)
    return sum(
        torch.nn.utils.get_total_norm(alike).to(device, torch.float64, non_blocking=True).square() / replicas
        for (replicas, _), alike in groups.items()
    )
