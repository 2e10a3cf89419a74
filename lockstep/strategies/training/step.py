"""One trained model's `step`: the same arithmetic on every backend."""

import contextlib
import dataclasses
import math
from typing import Any

import torch
from torch.optim import Optimizer

from lockstep.errors import LockstepError
from lockstep.internals.optimizers import POST_HOOKS, PRE_HOOKS, step_hooks, without_step_hooks
from lockstep.internals.torch import count_as_stepped, outside_subclasses, scale_all
from lockstep.patches import patched
from lockstep.strategies.training.accumulation import AccumulatedGradients
from lockstep.strategies.training.agreement import StepAgreement
from lockstep.strategies.training.loss_scaler import LossScaler
from lockstep.strategies.training.norms import norm_term
from lockstep.strategies.training.optimizers.optimizer_list import OptimizerList
from lockstep.strategies.training.optimizers.prepared import PreparedOptimizer
from lockstep.strategies.training.skipping import NO_WEIGHT, explain_skip
from lockstep.strategies.training.totals import Flags, Totals


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepResult:
    """What one update did. It is equal on all ranks, and reading it is not collective.

    Attributes:
        loss: The weighted mean over the update's batches on all ranks.
        grad_norm: The norm before clipping, or inf where a gradient is not finite.
        skipped: A gradient was not finite, or no batch had any weight. Weights and optimizer are unchanged.
        skip_reason: None, or a sentence that says why. It names the rank and micro-batch of a loss that was not
            finite, both counted from 0, or else the first parameter whose gradient wasn't.
        weight: The samples or tokens of those batches, as `accumulate` weighs them. A batch from elsewhere counts as
            `micro_batch_size` samples, or as one where that is not known.
        full_update: False only under ZenFlow, between the updates that reach every weight.
    """

    loss: float
    grad_norm: float
    skipped: bool
    weight: float = 0.0
    full_update: bool = True
    skip_reason: str | None = None


class StepState(AccumulatedGradients):
    """What has been accumulated for one model and its optimizer, and the step that uses it."""

    def __init__(self, optimizer: PreparedOptimizer | OptimizerList, scaler: LossScaler, call: str) -> None:
        super().__init__(optimizer, scaler)
        self.call = call
        self.is_stepping = self.has_stepped_locally = False
        # The strategy's prepared models. A lost write to any of them stops this one's step.
        self.all_models = [self.model]
        self._agreement = StepAgreement(self.model, call)

    def step(self, max_grad_norm: float | None, only: Any = None) -> StepResult:
        stepped = only or self.optimizer
        self.model.require_writable()
        self.optimizer.require_gradients_were_computed()
        self.model.guard.pass_on_writes()
        self.apply_drops()
        with self._comm.inside("step"), torch.no_grad():
            settings = self.optimizer.settings() | {"max_grad_norm": max_grad_norm}
            gradients, totals = self._agreement.agree(self.all_models, settings, self._own_totals)
        for model in self.all_models:
            model.guard.audit.written = {}
        squared_norm, used_any = totals.squared_norm, totals.flags.used_any
        if squared_norm and not used_any:
            raise LockstepError(
                "The model has gradients, but none came through strategy.backward, so nothing was updated. "
                "Don't assign .grad or convert a parameter's data after prepare; pass a loss to backward."
            )
        buffers = self.model.buffer_sync
        if buffers:
            buffers.require_rules(totals)
        loss_correction, correction = self.weighting.conclude(totals)
        if self.weighting.has_weighed and not (totals.shares or totals.flags.has_fixed_shares):
            # Where the weights lie on the device, the backward passes couldn't tell that all were 0.
            used_any = False
        scale = self.loss_scale()
        unscale = correction * self._step_factor / scale
        norm = math.sqrt(squared_norm) * unscale if math.isfinite(squared_norm) else math.inf
        skipped, reason = not used_any or norm == math.inf, None
        if skipped:
            for optimizer in self.given:
                count_as_stepped(optimizer)
            reason = self._explain_skip(gradients, scale) if used_any else NO_WEIGHT
        else:
            clip = 1.0 if max_grad_norm is None else min(1.0, max_grad_norm / (norm + 1e-6))
            self._step_optimizer(stepped, self._of_used(gradients, totals.flags), clip * unscale)
        if used_any:
            self._scaler.record(scale, overflowed=skipped)
        if buffers:
            buffers.merge(totals)
        self.is_unreduced = False
        self._end_update(leaves_gradients=bool(used_any) and not only)
        if not skipped:
            self._run_hooks(stepped, POST_HOOKS)
        loss = totals.loss * loss_correction
        return StepResult(
            loss=loss, grad_norm=norm, skipped=skipped, weight=totals.weight, skip_reason=reason
        )

    def _explain_skip(self, gradients: list[torch.Tensor | None], scale: float) -> str:
        names = [info.name for info in self.model.trained]
        return explain_skip(self._comm, self.call, self._losses, names, gradients, scale)

    def step_locally(self, only: Any = None) -> None:
        """On this rank's gradients alone, as under DDP inside `no_sync`. The replicas drift apart. Not collective."""
        self.model.require_writable()
        gradients = self.local_gradients()
        with torch.no_grad(), patched(self, "is_stepping", True):
            (only or self.optimizer).step(list(map(gradients.get, self.model.trained)), self._comm.size)
        self.model.publish_update()
        if self.model.buffer_sync:
            self.model.buffer_sync.forget_passes()
        self.has_stepped_locally = True
        self._end_update(leaves_gradients=not only)

    def _step_optimizer(self, stepped: Any, gradients: list[torch.Tensor | None], factor: float) -> None:
        if self._hooks_of(stepped, PRE_HOOKS):
            # As in plain PyTorch, they find the gradients unscaled and clipped.
            params = [info for member in stepped.members for info in member.tensors]
            own, pairs = set(params), list(zip(self.model.trained, gradients, strict=True))
            scale_all([gradient for info, gradient in pairs if info in own and gradient is not None], factor)
            self._stepped, factor = self._stepped | dict.fromkeys(params, 1.0), 1.0
            self._run_hooks(stepped, PRE_HOOKS)
            gradients = [None if info in self.dropped else gradient for info, gradient in pairs]
        with patched(self, "is_stepping", True), contextlib.ExitStack() as stack:
            if self.model.guard.hides_gradients:
                for member in stepped.members:
                    stack.enter_context(without_step_hooks(member.optimizer))
            stepped.step(gradients, factor)
        self.model.publish_update()
        if self.model.guard.hides_gradients:
            for member in stepped.members:
                self._stepped |= dict.fromkeys(member.tensors, 1.0 if member.scales_in_place else factor)

    def _hooks_of(self, stepped: Any, table: str) -> list[tuple[Optimizer, Any]]:
        """Inside the optimizer's own step, these would see shards, scaled gradients or the old compute copies."""
        if not self.model.guard.hides_gradients:
            return []
        return [(m.optimizer, hook) for m in stepped.members for hook in step_hooks(m.optimizer, table)]

    def _run_hooks(self, stepped: Any, table: str) -> None:
        for optimizer, hook in self._hooks_of(stepped, table):
            with self.model.guard.in_force():
                hook(optimizer, (optimizer,), {})

    def _own_totals(self, gradients: list[torch.Tensor | None]) -> Totals:
        comm, used, trained = self._comm, self._engine.grad_hooks.used, self.model.trained
        masters = self._engine.masters
        shards = [
            (g, masters[info].replicas) for info, g in zip(trained, gradients, strict=True) if g is not None
        ]
        flags = Flags(
            used_any=any(used),
            used_all=all(used),
            missed_any=any(is_held and not its for is_held, its in zip(self._held, used, strict=True)),
        )
        totals = Totals(
            squared_norm=norm_term(shards, comm.device),
            loss=self._losses.total(),
            weight=self._losses.weight(),
            flags=flags,
        )
        self.weighting.add_terms(totals)
        if self.model.buffer_sync:
            self.model.buffer_sync.add_terms(totals)
        return totals

    def _of_used(self, gradients: list[torch.Tensor | None], counts: Flags) -> list[torch.Tensor | None]:
        """None for each parameter that no rank used, and a tensor for each other one."""
        used = [True] * len(gradients)
        # No stage of a pipeline uses all parameters, but each may use all of its own.
        are_all_used = counts.used_all or not counts.missed_any
        if not are_all_used and self._config.unused_parameters == "skip":
            flags = torch.tensor(self._engine.grad_hooks.used, dtype=torch.uint8, device="cpu")
            self._comm.allreduce_(flags, "max")
            used = flags.tolist()
        elif not are_all_used:
            with outside_subclasses():
                used = [info.parameter.requires_grad for info in self.model.trained]
        if self._is_readable and (are_all_used or self._config.unused_parameters == "skip"):
            # The user has set these to None.
            used = [
                is_used and gradient is not None for is_used, gradient in zip(used, gradients, strict=True)
            ]
        masters = self._engine.masters
        return [
            None if not is_used else torch.zeros_like(masters[info].data) if gradient is None else gradient
            for info, gradient, is_used in zip(self.model.trained, gradients, used, strict=True)
        ]
