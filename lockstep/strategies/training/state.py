"""The `backward` and `step` that span one strategy's prepared models."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lockstep import spans
from lockstep.checkpointing.background import BackgroundSaves
from lockstep.checkpointing.history import History
from lockstep.data.context import DataContext
from lockstep.errors import ConfigError, LockstepError
from lockstep.models.divisors import LossTerms, find_terms
from lockstep.monitoring.monitor import Monitor
from lockstep.parallel.pipeline.schedule import MicroBatch
from lockstep.patches import do_nothing
from lockstep.ranks.watchdog import pointing_to_plan
from lockstep.strategies.backends.base import PASS_THROUGH, Backend, BackwardMode
from lockstep.strategies.training.gather_for_loss import JoinedRows, sum_gradients
from lockstep.strategies.training.model import PreparedModel
from lockstep.strategies.training.optimizers.prepared import parameters_of
from lockstep.strategies.training.planning import PrepareOptions
from lockstep.strategies.training.preparation import ONE_OPTIMIZER, Models, PreparedModels
from lockstep.strategies.training.regrouping import check_options
from lockstep.strategies.training.skipping import SkipLimit
from lockstep.strategies.training.step import StepResult, StepState
from lockstep.strategies.training.weighting import Prediction, Weighed


class TrainingState(PreparedModels):
    """To checkpoints it is a `LiveJob`."""

    def __init__(self, backend: Backend, data: DataContext) -> None:
        super().__init__(backend, data)
        self.seed = data.config.seed
        self.history = History()
        self._has_stepped = False
        self.background_saves = BackgroundSaves()
        self.joined_rows: list[JoinedRows] = []
        data.before_batch = self._before_batch
        self._at_shutdown: list[Callable[[], Any]] = []
        self._step_guard = register_optimizer_step_pre_hook(self._refuse_direct_step)
        self._skip_limit = SkipLimit(data.config.max_skipped_updates)
        self.monitor = Monitor(data)
        self.on_shutdown(self.monitor.flush)

    def add(self, module: nn.Module, optimizers: Sequence[Optimizer], options: PrepareOptions) -> None:
        super().add(module, optimizers, options)
        self.models[-1].extend(self._watch_calls)
        self.monitor.after_prepare()

    def _watch_calls(self, model: PreparedModel) -> None:
        model.router.around_call = functools.partial(self.monitor.around_call, model)

    def close(self) -> None:
        self.monitor.close()
        self._step_guard.remove()
        self.seeding.close()
        self.backend.epoch_length = do_nothing
        for loader in self.data.loaders:
            loader.stop_workers()
        while self.models:
            self.release(self.models[-1])

    # Backward and step

    def forward_backward(
        self, window: Iterable[Any], fn: Callable[[Any], torch.Tensor], model: Models
    ) -> None:
        self.require_running()
        self.targets(model, "forward_backward(window, fn, model)")
        if not self.backend.pipeline:
            for batch in window:
                self._backward(fn(batch), model)
            return
        # Not in the middle of the schedule, where the stages are at different places.
        for prepared in list(self.models):
            prepared.refresh()
        batches = [(batch, self.data.resuming(), self.data.has_own_rng()) for batch in window]
        micro_batches = [
            MicroBatch(functools.partial(spans.FORWARD(fn), batch), current, has_own_rng)
            for batch, current, has_own_rng in batches
        ]
        # Between its passes, a stage waits for gradients.
        with spans.BACKWARD:
            self.backend.pipeline.run(micro_batches, lambda loss: self._backward(loss, model))

    def _before_batch(self) -> None:
        for model in self.models:
            if model.buffer_sync:
                model.buffer_sync.before_batch()

    def backward(self, loss: torch.Tensor, model: Models, share: float | None, retain_graph: bool) -> None:
        if self.backend.pipeline:
            raise ConfigError(
                "Under pipeline parallelism the stages interleave their passes, so backward can't be called alone. "
                "Replace the loop over the window with strategy.forward_backward(window, lambda batch: "
                "model(**batch).loss)."
            )
        self._backward(loss, model, share, retain_graph)

    @spans.BACKWARD
    def _backward(
        self, loss: torch.Tensor, model: Models, share: float | None = None, retain_graph: bool = False
    ) -> None:
        comm = self.comm
        if self.sequence_group:
            self.sequence_group.require_same_loss(loss)
        targets = self.targets(model, "backward(loss, model)")
        if not targets:
            raise ConfigError(
                "backward found no trained model. Call strategy.prepare(model, optimizer) first."
            )
        for target in targets:
            target.apply_drops()
        is_given = share is not None
        share, ends_window = self.data.share_of_update(share)
        self.data.note_backward()
        weighed = {} if is_given else self._weigh(loss, targets)
        # A model that has had a loss of this batch keeps that one's weight, so the models' weights may differ.
        if first := min(weighed.values(), key=lambda each: each.is_repeat, default=None):
            share = first.weight / first.unit
        # A share that lies on the device may be 0 too. The loss then has a gradient of 0.
        has_weight = torch.is_tensor(share) or bool(share)
        # A rank's batch may pass by all that is trained, as a text does by a vision adapter.
        if (
            not loss.requires_grad
            and has_weight
            and not all(u.model.router.used_nothing_trained for u in targets)
        ):
            raise ConfigError(
                "This loss has no gradient: it was detached, or computed under torch.no_grad()."
            )
        # Ranks that share a batch hold the same loss, which must count once. Only a sequence group sums gradients.
        counts = has_weight and self.mesh.reports_loss
        scale = targets[0].loss_scale()
        wide = loss if loss.itemsize >= 4 else loss.float()
        seed = torch.zeros_like(wide).add_(0.0 if self.mesh.sequence.rank else share * scale)
        joined = []
        if self.joined_rows:
            joined = sum_gradients(wide, seed, self.joined_rows, self.data, counts=counts)
        synced = []
        with pointing_to_plan(), comm.inside("backward"), contextlib.ExitStack() as passes:
            for prepared in self.models:
                mode, factor = PASS_THROUGH, 0.0
                if update := next((target for target in targets if target.model is prepared), None):
                    is_last = ends_window and not update.no_sync_depth and not update.defers_next_sync
                    mode = BackwardMode(is_target=True, is_last=is_last, overlaps=update is targets[0])
                    factor = update.hook_factor * update.loss_scale() / scale
                    factor *= weighed[update].relative_to(first) if first else 1
                    update.defers_next_sync = False
                    synced += [update] if is_last and first else []
                passes.enter_context(prepared.backward_pass(loss, mode, factor, has_weight))
            passes.enter_context(self.backend.backward_pass(wide, retain_graph))
            if loss.requires_grad:
                # What the engines do before and after is a wait for the other ranks.
                with spans.BACKWARD:
                    wide.backward(seed, retain_graph=retain_graph)
        for rows in joined:
            rows.own.gradient = None
            if not retain_graph:
                self.joined_rows.remove(rows)
        for update in targets:
            if model is None and len(targets) > 1 and not any(update.model.engine.grad_hooks.reached):
                continue
            if first:
                update.record_weighed(loss, weighed[update])
            else:
                update.record(loss, share if counts else 0.0, *self.data.current_batch())
        for update in synced:
            update.correct_readable_gradients()

    def _weigh(self, loss: torch.Tensor, targets: list[StepState]) -> dict[StepState, Weighed]:
        """Empty where the current batch has a weight already, or there is none."""
        info = self.data.current_batch()[0]
        if info is None or info.estimate is None:
            return {}
        # A loss on all ranks' rows is the same on each, whatever its own rows are.
        terms = LossTerms(has_others=True) if self.joined_rows else find_terms(loss)
        is_unknown = terms.has_others and not (terms.divisors or terms.is_opaque)
        if info.estimate.total.ignored and is_unknown and self.mesh.reports_loss and not self.joined_rows:
            self.data.warn_once(
                "These batches have labels of -100, but their loss doesn't show what it is averaged over, so they "
                "count for their samples. For a mean over labels, call accumulate(loader, "
                "weight=lockstep.count_tokens) or lockstep.count_labels, and otherwise lockstep.count_samples."
            )
        return {update: update.weighting.weigh(terms, info) for update in targets}

    def step(self, update: StepState, max_grad_norm: float | None, only: Any = None) -> StepResult:
        """`only` is one member of a list of optimizers, for loops that step each by itself."""
        if not self._has_stepped:
            check_options(self.models, self.data)
            self._has_stepped = True
        self.history.before_update(update.model.module)
        self.data.open_window = None
        self.joined_rows.clear()
        stepped = [only.optimizer] if only else update.given
        self.schedules.before_step(stepped)
        is_seeking_scale = self.loss_scaler.can_fall_below(update.loss_scale())
        with spans.STEP, pointing_to_plan(), update.model.unguarded():
            result = update.step(max_grad_norm, only) if only else update.step(max_grad_norm)
        if not result.skipped:
            self.schedules.after_update(stepped)
        self.monitor.after_step(stepped[0], result)
        self._skip_limit.record(stepped[0], result.skip_reason, is_seeking_scale=is_seeking_scale)
        return result

    def step_locally(self, update: StepState, only: Any = None) -> None:
        self.history.before_update(update.model.module)
        with spans.STEP, update.model.unguarded():
            update.step_locally(only)
        self.monitor.after_step(only.optimizer if only else update.given[0], None)

    @contextlib.contextmanager
    def no_sync(self, updates: list[StepState]) -> Iterator[None]:
        modules = [update.model.module for update in updates]

        def deepen(by: int) -> None:
            # A model may be prepared again inside.
            for update in filter(None, map(self.find_update, modules)):
                update.no_sync_depth += by

        deepen(1)
        try:
            yield
        finally:
            deepen(-1)

    def _refuse_direct_step(self, optimizer: Optimizer, *_: Any) -> None:
        if any(update.is_stepping for update in self.updates):
            return
        if any(optimizer in member.chain for update in self.updates for member in update.optimizer.members):
            raise LockstepError(
                "optimizer.step() alone would neither finish reducing the gradients nor all-gather the new "
                "weights. Call strategy.step(optimizer)."
            )
        if self._parameter_ids().intersection(map(id, parameters_of(optimizer))):
            raise LockstepError(
                f"This {type(optimizer).__name__} holds parameters of a prepared model, but was not given to "
                f"prepare. {ONE_OPTIMIZER}"
            )

    # What else a checkpoint needs

    def is_mid_update(self) -> bool:
        return any(update.is_pending for update in self.updates)

    def discard_gradients(self) -> None:
        for update in self.updates:
            update.zero_grad()
            if update.model.buffer_sync:
                update.model.buffer_sync.forget_passes()

    def run_state(self) -> dict[str, Any]:
        predictions = [update.weighting.prediction for update in self.updates]
        return {
            "seeding": self.seeding.state_dict(),
            "updates": self.monitor.update,
            "weighting": [each and dataclasses.asdict(each) for each in predictions],
        }

    def load_run_state(self, state: dict[str, Any] | None, step: int) -> None:
        self.seeding.load_state_dict(state and state["seeding"], step)
        self.monitor.resume_at((state or {}).get("updates", step))
        if state and len(state["weighting"]) == len(self.updates):
            for update, saved in zip(self.updates, state["weighting"], strict=True):
                update.weighting.prediction = saved and Prediction(**saved)

    def on_shutdown(self, callback: Callable[[], Any]) -> None:
        self._at_shutdown.append(callback)

    def finish(self) -> None:
        """Finish background saves, and then run each callback once, even after one has failed."""
        with contextlib.ExitStack() as callbacks:
            while self._at_shutdown:
                callbacks.callback(self._at_shutdown.pop())
            self.background_saves.finish()
