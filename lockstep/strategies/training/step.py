"""One trained model's way from `backward` to `step`: the same arithmetic on every backend."""

import dataclasses
import logging
import math
import zlib
from collections.abc import Container
from typing import Any, NamedTuple

import torch

from lockstep.config import LossScaling
from lockstep.errors import LockstepError, warn
from lockstep.internals.torch import count_as_stepped, outside_subclasses, scale_all
from lockstep.models.parameters import ParamInfo
from lockstep.shards import Shard
from lockstep.strategies.training.drift import StepFacts, require_agreement
from lockstep.strategies.training.optimizers.optimizer_list import OptimizerList
from lockstep.strategies.training.optimizers.prepared import PreparedOptimizer
from lockstep.strategies.training.totals import CHECKSUM_PRIME, Flags, Totals, are_all_equal
from lockstep.strategies.training.weighting import Weighed, Weighting

logger = logging.getLogger("lockstep")

# A write through `data` leaves no trace, so it is looked for this often, and more often at first.
AUDIT_INTERVAL = 128


class LossScaler:
    """Dynamic loss scaling for fp16, with one rule on every backend."""

    def __init__(self, settings: LossScaling, *, enabled: bool) -> None:
        self._settings = settings
        self._enabled = enabled
        self.scale = settings.initial if enabled else 1.0
        self._good_updates = 0
        self._overflows = 0

    def record(self, used_scale: float, *, overflowed: bool) -> None:
        """Learn from an update whose gradients carried `used_scale`, which may be older than `scale`."""
        settings = self._settings
        if not self._enabled or not settings.dynamic:
            return
        if overflowed:
            self._good_updates = 0
            self._overflows += 1
            if self._overflows >= settings.hysteresis:
                self.scale = max(min(self.scale, used_scale / 2), settings.minimum)
        else:
            self._good_updates += 1
            if self._good_updates >= settings.growth_interval:
                self.scale *= 2
                self._good_updates = self._overflows = 0

    def state_dict(self) -> dict[str, Any]:
        state = {"scale": self.scale, "good_updates": self._good_updates, "overflows": self._overflows}
        return state if self._enabled else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._enabled and self._settings.dynamic and state:
            self.scale = state["scale"]
            self._good_updates, self._overflows = state["good_updates"], state["overflows"]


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
        self.is_pending = False
        self.is_stepping = False
        # Set by `no_sync`, and by a forward pass inside it for the backward pass that follows.
        self.no_sync_depth = 0
        self.defers_next_sync = False
        self._call = call
        self._engine = self.model.engine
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
        self.is_pending = self.model.guard.has_gradients = True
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
        self.is_pending = self._has_stale_gradients = self.model.guard.has_gradients = False

    def finish_reduction(self, call: str, flag: bool = False) -> Reduced:
        """The gradients outside a step. Collective."""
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
        index = self.model.trained.index(info)
        gradients, is_used, correction = self.finish_reduction(
            "full_gradient", self._engine.grad_hooks.used[index]
        )
        gradient = gradients[index]
        if not is_used and self._config.unused_parameters == "skip":
            return None
        full = torch.zeros(info.shape, dtype=info.master_dtype, device=self._comm.device)
        if gradient is not None:
            self._write_term(full, gradient, self._engine.masters[info])
        self._comm.allreduce_(full)
        return full / ((self._scale or 1.0) / correction)

    def _write_term(self, full: torch.Tensor, gradient: torch.Tensor, master: Shard) -> None:
        """Write this rank's term of the sum that gives the whole gradient."""
        if master.replica == 0:
            master.like(gradient.to_dense() * self._step_factor).write_into(full)

    def reduced(
        self, call: str, params: Container[ParamInfo]
    ) -> tuple[list[tuple[torch.Tensor, int]], float]:
        """This rank's live shards of these gradients, each with its replicas, and what unscales them. Collective."""
        gradients, _, correction = self.finish_reduction(call)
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
        for index, (gradient, is_other) in enumerate(zip(gradients, others, strict=True)):
            hooks.used[index] &= is_other
            if gradient is not None:
                gradient.mul_(self._scaler.scale / self.loss_scale()) if is_other else gradient.zero_()
        self._scale, self._has_stale_gradients = self._scaler.scale, False
        return None

    def step(self, max_grad_norm: float | None, only: Any = None) -> StepResult:
        self.model.require_writable()
        self.optimizer.require_unchanged()
        with self._comm.inside("step"), torch.no_grad():
            gradients, totals = self._agree(max_grad_norm)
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
            self.is_stepping = True
            try:
                (only or self.optimizer).step(self._of_used(gradients, totals.flags), clip * unscale)
            finally:
                self.is_stepping = False
            self.model.publish_update()
        if used_any:
            self._scaler.record(scale, overflowed=skipped)
        if buffers:
            buffers.merge(totals)
        self._losses, self._weights = [], {}
        self.weighting.reset()
        self.is_pending, self._has_stale_gradients = False, bool(used_any) and not only
        return StepResult(
            loss=totals.loss * loss_correction, grad_norm=norm, skipped=skipped, weight=totals.weight
        )

    def _agree(self, max_grad_norm: float | None) -> tuple[list[torch.Tensor | None], Totals]:
        """The gradients and their totals, once the ranks are known to be taking the same step."""
        self._steps += 1
        gradients = self._engine.gradients()
        facts = StepFacts(
            lost_writes=[name for model in self.all_models for name in model.lost_writes()],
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
        weights |= {info.name: _norm(tensor) for info, tensor in self.model.whole_masters().items()}
        facts.weights = {name: float(value) for name, value in weights.items()}
        if require_agreement(self._comm, self._call, facts):
            self._engine.expect_late_gradients()
            gradients = self._engine.gradients()
            totals = self._totals(gradients)
        self._agreed_passes = facts.passes
        return gradients, totals

    def _weights_to_compare(self) -> dict[str, Any]:
        is_audit = self._steps.bit_count() == 1 or self._steps % AUDIT_INTERVAL == 0
        if is_audit:
            self.model.audit_next_pass()
        if self._comm.size == 1:
            return {}
        tensors = self.model.written_masters()
        if is_audit:
            tensors |= self.model.whole_masters()
        copies = self._engine.copies() if tensors else {}
        return {info.name: 1.0 if info in copies else _norm(tensor) for info, tensor in tensors.items()}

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
        masters = [self._engine.masters[info] for info in trained]
        flags = Flags(
            used_any=any(used),
            used_all=all(used),
            missed_any=any(not its and self._engine.holds(i) for i, its in zip(trained, used, strict=True)),
        )
        totals = Totals(
            squared_norm=_squared_norm(masters, gradients, comm.device),
            loss=torch.stack(self._losses).sum() if self._losses else 0,
            weight=sum(self._weights.values()),
            checksum=checksum,
            squared_checksum=checksum**2,
            flags=flags,
        )
        self.weighting.add_terms(totals)
        if self.model.buffer_sync:
            self.model.buffer_sync.add_terms(totals)
        return totals.all_reduce(comm, self._call)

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
            used = [info.current().requires_grad for info in self.model.trained]
        masters = self._engine.masters
        return [
            None if not is_used else torch.zeros_like(masters[info].data) if gradient is None else gradient
            for info, gradient, is_used in zip(self.model.trained, gradients, used, strict=True)
        ]


def _norm(weight: torch.Tensor) -> torch.Tensor:
    with outside_subclasses():
        return torch.linalg.vector_norm(weight.detach().to(torch.promote_types(weight.dtype, torch.float32)))


def _squared_norm(masters: list[Shard], gradients: list[torch.Tensor | None], device: torch.device) -> Any:
    """This rank's term of the sum. The replicas of a shard together count it once."""
    groups: dict[tuple[int, torch.device], list[torch.Tensor]] = {}
    for master, gradient in zip(masters, gradients, strict=True):
        gradient = gradient.coalesce().values() if gradient is not None and gradient.is_sparse else gradient
        if gradient is not None and gradient.numel():
            groups.setdefault((master.replicas, gradient.device), []).append(gradient)
    return sum(
        torch.nn.utils.get_total_norm(alike).to(device, torch.float64, non_blocking=True).square() / replicas
        for (replicas, _), alike in groups.items()
    )
