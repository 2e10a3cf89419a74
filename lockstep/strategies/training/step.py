"""One trained model's way from `backward` to `step`: the same arithmetic on every backend."""

import contextlib
import dataclasses
import logging
import math
import zlib
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from lockstep.errors import LockstepError, warn
from lockstep.internals.optimizers import POST_HOOKS, PRE_HOOKS, step_hooks, without_step_hooks
from lockstep.internals.tensor_data import raw_data
from lockstep.internals.torch import count_as_stepped, outside_subclasses, scale_all
from lockstep.models.parameters import ParamInfo
from lockstep.patches import patched
from lockstep.shards import Shard
from lockstep.strategies.guards.audit import WriteAudit
from lockstep.strategies.training.drift import StepFacts, require_agreement
from lockstep.strategies.training.loss_scaler import LossScaler
from lockstep.strategies.training.norms import norm_term
from lockstep.strategies.training.optimizers.optimizer_list import OptimizerList
from lockstep.strategies.training.optimizers.prepared import PreparedOptimizer
from lockstep.strategies.training.totals import CHECKSUM_PRIME, Flags, Totals, are_all_equal
from lockstep.strategies.training.weighting import Weighed, Weighting

logger = logging.getLogger("lockstep")

# An optimizer, or an alias from before `prepare`, can make replicas drift with no trace. They are compared this often,
# and more often at first.
AUDIT_INTERVAL = 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepResult:
    """What one update did. It is equal on all ranks, and reading it is not collective.

    Attributes:
        loss: The weighted mean over the update's batches on all ranks.
        grad_norm: The norm before clipping, or inf where a gradient is not finite.
        skipped: A gradient was not finite, or no batch had any weight. Weights and optimizer are unchanged.
        weight: The samples or tokens of those batches, as `accumulate` weighs them. A batch from elsewhere counts as
            `micro_batch_size` samples, or as one where that is not known.
        full_update: False only under ZenFlow, between the updates that reach every weight.
    """

    loss: float
    grad_norm: float
    skipped: bool
    weight: float = 0.0
    full_update: bool = True


class Reduced(NamedTuple):
    gradients: list[torch.Tensor | None]
    # Whether any rank set the flag that was asked about.
    is_flagged: bool
    # What the weights of the batches still ask the gradients to be multiplied by.
    correction: float


class StepState:
    """What has been accumulated for one model and its optimizer."""

    def __init__(self, optimizer: PreparedOptimizer | OptimizerList, scaler: LossScaler, call: str) -> None:
        self.optimizer = optimizer
        self.model = optimizer.model
        # The user's own objects.
        self.given = [member.optimizer for member in optimizer.members]
        # Since the last `zero_grad`: whether there has been a `backward`, and whose `.grad` was set to None.
        self.has_gradients = False
        self.dropped: set[ParamInfo] = set()
        # How often the gradients have changed, and how often they were dropped.
        self.changes = self.clearings = 0
        self.is_stepping = False
        # Set by `no_sync`, and by a forward pass inside it for the backward pass that follows.
        self.no_sync_depth = 0
        self.defers_next_sync = False
        # Whether all passes of this update were inside `no_sync`, and nothing has reduced their gradients since.
        self.is_unreduced = False
        self.has_stepped_locally = False
        self.call = call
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
        self._losses: list[torch.Tensor] = []
        # By batch, so that one with several losses counts once.
        self._weights: dict[object, Any] = {}
        self._has_stale_gradients = False
        self._steps = self._agreed_passes = 0
        # The strategy's prepared models. A lost write to any of them stops this one's step.
        self.all_models = [self.model]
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
        if torch.is_tensor(share) or share:
            term = loss.detach().reshape(()).to(self._comm.device, torch.float64) * share
            # A mean over nothing is NaN.
            self._losses.append(term.where(share > 0, 0) if torch.is_tensor(share) else term)
            self._weights[batch or object()] = weight

    def zero_grad(self) -> None:
        with self.model.unguarded():
            self._engine.clear_gradients()
        self._engine.grad_hooks.forget()
        self._losses, self._weights = [], {}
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
        unscale = self._stepped.get(info, correction * self._step_factor / (self._scale or 1.0))
        return gradients[index], unscale, is_used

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

    def step(self, max_grad_norm: float | None, only: Any = None) -> StepResult:
        stepped = only or self.optimizer
        self.model.require_writable()
        self.optimizer.require_gradients_were_computed()
        self.model.guard.pass_on_writes()
        self.apply_drops()
        with self._comm.inside("step"), torch.no_grad():
            gradients, totals = self._agree(max_grad_norm)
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
        skipped = not used_any or norm == math.inf
        if skipped:
            for optimizer in self.given:
                count_as_stepped(optimizer)
            if used_any and self._comm.rank == 0:
                logger.warning("Skipped an update: a gradient is not finite (loss scale %g).", scale)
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
        return StepResult(
            loss=totals.loss * loss_correction, grad_norm=norm, skipped=skipped, weight=totals.weight
        )

    def _end_update(self, *, leaves_gradients: bool) -> None:
        self._losses, self._weights = [], {}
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

    def _agree(self, max_grad_norm: float | None) -> tuple[list[torch.Tensor | None], Totals]:
        """The gradients and their totals, once the ranks are known to be taking the same step."""
        self._steps += 1
        gradients = self._engine.gradients()
        audits = [model.guard.audit for model in self.all_models]
        for audit in audits:
            audit.collect()
        facts = StepFacts(
            lost_writes=[name for audit in audits for name in audit.lost],
            passes=self._engine.order.take(),
            stage=self.model.mesh.pipeline.rank,
            settings=self.optimizer.settings() | {"max_grad_norm": max_grad_norm},
            weights={},
            has_late_gradients=self._engine.has_late_gradients(),
        )
        weights = self._weights_to_compare()
        totals = self._totals(gradients, self._checksum(facts, weights))
        if are_all_equal(totals.checksum, totals.squared_checksum, self._comm.size):
            return gradients, totals
        facts.settings = {key: float(v) if torch.is_tensor(v) else v for key, v in facts.settings.items()}
        # A rank may have written to a weight alone, and put the old values back.
        weights |= self._of_all_models(lambda audit: audit.replicas(trained_only=False))
        facts.weights = {name: float(value) for name, value in weights.items()}
        if require_agreement(self._comm, self.call, facts, self.model.guard.audit):
            self._engine.expect_late_gradients()
            gradients = self._engine.gradients()
            totals = self._totals(gradients)
        self._agreed_passes = facts.passes
        return gradients, totals

    def _weights_to_compare(self) -> dict[str, Any]:
        if self._comm.size == 1:
            return {}
        weights = self._of_all_models(lambda audit: audit.written)
        if self._steps.bit_count() == 1 or self._steps % AUDIT_INTERVAL == 0:
            weights |= self.model.guard.audit.replicas(trained_only=True)
        return weights

    def _of_all_models(self, fingerprints: Callable[[WriteAudit], dict[str, Any]]) -> dict[str, Any]:
        return {
            name if model is self.model else f"{name} of prepared model {number + 1}": value
            for number, model in enumerate(self.all_models)
            for name, value in fingerprints(model.guard.audit).items()
        }

    def _checksum(self, facts: StepFacts, weights: dict[str, Any]) -> Any:
        """Of what must be equal on all ranks, or inf where this one has news. It may lie on the device."""
        # The stages of a pipeline call different blocks, so each rank compares with what its stage last agreed on.
        is_staged = self.model.mesh.pipeline.size > 1
        if (
            facts.lost_writes
            or facts.has_late_gradients
            or (is_staged and facts.passes != self._agreed_passes)
        ):
            return math.inf
        values = [*facts.settings.values(), *weights.values()]
        on_host = [
            is_staged or facts.passes,
            *weights,
            *(value for value in values if not torch.is_tensor(value)),
        ]
        checksum: Any = zlib.crc32(repr(on_host).encode())
        if tensors := [
            v.to(self._comm.device, torch.float32, True).sum() for v in values if torch.is_tensor(v)
        ]:
            checksum += torch.stack(tensors).view(torch.int32).sum()
        return checksum % CHECKSUM_PRIME

    def _totals(self, gradients: list[torch.Tensor | None], checksum: Any = 0) -> Totals:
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
            loss=torch.stack(self._losses).sum() if self._losses else 0,
            weight=sum(self._weights.values()),
            checksum=checksum,
            squared_checksum=checksum**2,
            flags=flags,
        )
        self.weighting.add_terms(totals)
        if self.model.buffer_sync:
            self.model.buffer_sync.add_terms(totals)
        return totals.all_reduce(comm, self.call)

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
