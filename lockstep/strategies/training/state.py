"""What one strategy has prepared, and the `backward` and `step` that span it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lockstep.checkpointing.background import BackgroundSaves
from lockstep.checkpointing.history import History
from lockstep.data.context import DataContext
from lockstep.errors import ConfigError, LockstepError
from lockstep.internals import bitsandbytes
from lockstep.internals.torch import uncompiled
from lockstep.models.divisors import LossTerms, find_terms
from lockstep.models.parameters import ParamInfo
from lockstep.parallel.pipeline.schedule import MicroBatch
from lockstep.parallel.sequence.group import SequenceGroup
from lockstep.patches import patched
from lockstep.ranks.communicator import Communicator
from lockstep.ranks.watchdog import pointing_to_plan
from lockstep.rng import CPU
from lockstep.strategies.backends.base import PASS_THROUGH, Backend, BackwardMode, SplitOptions
from lockstep.strategies.training import planning
from lockstep.strategies.training.average import ExponentialAverage
from lockstep.strategies.training.buffer_sync import places_in
from lockstep.strategies.training.gather_for_loss import JoinedRows, sum_gradients
from lockstep.strategies.training.model import PreparedModel
from lockstep.strategies.training.optimizers.file_schedule import FileSchedules
from lockstep.strategies.training.optimizers.optimizer_list import agree_on_couplings, prepare_optimizers
from lockstep.strategies.training.optimizers.prepared import parameters_of
from lockstep.strategies.training.step import LossScaler, StepResult, StepState
from lockstep.strategies.training.weighting import Prediction, Weighed

Models = nn.Module | Sequence[nn.Module] | None

Optimizers = Optimizer | Sequence[Optimizer]

ONE_OPTIMIZER = "A model is prepared once, with one optimizer or a list of them."


class TrainingState:
    """The prepared models, and an `StepState` for each trained one. To checkpoints it is a `LiveJob`."""

    def __init__(self, backend: Backend, data: DataContext) -> None:
        config = data.config
        self.backend = backend
        self.mesh = data.mesh
        self.seed = config.seed
        self.loss_scaler = LossScaler(config.loss_scaling, enabled=config.mixed_precision == "fp16")
        self.history = History()
        self.background_saves = BackgroundSaves()
        self.models: list[PreparedModel] = []
        self.updates: list[StepState] = []
        self.joined_rows: list[JoinedRows] = []
        self.schedules = FileSchedules(config, self.mesh.comm)
        self.is_over = False
        # Whether the models that are prepared now are for another library's loop.
        self.is_bridged = False
        self.seeding = data.seeding
        data.before_batch = self._before_batch
        self._data = data
        self._at_shutdown: list[Callable[[], Any]] = []
        self._step_guard = register_optimizer_step_pre_hook(self._refuse_direct_step)
        self.sequence_group = SequenceGroup(self.mesh.sequence) if self.mesh.sequence.size > 1 else None

    @property
    def comm(self) -> Communicator:
        self.require_running()
        return self.mesh.comm

    def require_running(self) -> None:
        if self.is_over:
            raise LockstepError("This strategy has been shut down. Create a new one with create_strategy.")

    # Preparing and releasing

    def require_new(self, module: Any, right_call: str) -> None:
        self.require_running()
        if self.live_model(module):
            raise ConfigError(f"This model is already prepared. {ONE_OPTIMIZER}")
        planning.require_plain_model(module, self._parameter_ids(), right_call)

    def add(
        self,
        module: nn.Module,
        optimizers: Sequence[Optimizer],
        *,
        offload: bool = False,
        mixed_precision: str | None = None,
        splitting: SplitOptions | None = None,
    ) -> None:
        options: Any = {
            "offload": offload,
            "mixed_precision": mixed_precision,
            "sequence_group": self.sequence_group,
        }
        options |= {"splitting": splitting or SplitOptions(), "is_bridged": self.is_bridged}
        bitsandbytes.quantize(module, self.mesh.comm.device)
        plan = planning.agree_on_plan(module, optimizers, self.backend, self.mesh, **options)
        couplings = agree_on_couplings(optimizers, self.backend)
        with pointing_to_plan():
            model = PreparedModel(plan, self.backend, self._data)
        model.loss_factor = lambda: self.loss_scaler.scale * self._data.usual_share()
        self.models.append(model)
        if optimizers:
            call = f"step of trained model {len(self.updates) + 1}" if self.updates else "step"
            with model.unguarded():
                update = self.backend.adopt_optimizer(optimizers[0], model, self.loss_scaler, call)
                update = update or StepState(
                    prepare_optimizers(optimizers, couplings, model, self.backend), self.loss_scaler, call
                )
            update.all_models, model.is_mid_update = self.models, lambda: update.is_pending
            self.updates.append(update)
            self.schedules.add(optimizers)
        model.plain_builder.note_additions()
        self.seeding.survey()

    def bridged(self) -> contextlib.AbstractContextManager[None]:
        return patched(self, "is_bridged", True)

    def merge_buffers(self, target: object, rule: str) -> None:
        found = [(m, places_in(uncompiled(target), m.buffers)) for m in self.models if m.trained]
        if not any(places for _, places in found):
            raise ConfigError(
                f"This {type(target).__name__} is no persistent buffer of a trained model, and holds none that needs "
                'a rule. Call merge_buffers(model.layer.counts, "sum") after prepare. Buffers that are not '
                "persistent stay each rank's own."
            )
        names = [key for m, places in found for key, place in m.buffers.places().items() if place in places]
        self.comm.require_equal("merge_buffers", "rules", dict.fromkeys(names, rule))
        for model, places in found:
            if model.buffer_sync:
                model.buffer_sync.set_rule(places, rule)

    def release(self, model: PreparedModel) -> None:
        if update := self.find_update(model.module):
            self.updates.remove(update)
            self.schedules.remove(update.given)
        self.models.remove(model)
        model.release()

    def dissolve(self, model: PreparedModel) -> None:
        """Release a model as a plain one with its whole master weights, on the CPU if it was sharded. Collective."""
        comm = self.comm
        comm.roll_call("making a model plain again")
        with model.unguarded():
            full_tensors = {
                info: comm.gather_full(master).to(CPU if self.backend.shards_weights else comm.device)
                for info, master in model.engine.masters.items()
                if master.replicas < comm.size or not model.engine.parameters_are_masters
            }
        self.release(model)
        model.make_plain(full_tensors)

    def close(self) -> None:
        self._step_guard.remove()
        self.seeding.close()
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
        batches = [(batch, self._data.resuming(), self._data.has_own_rng()) for batch in window]
        self.backend.pipeline.run(
            [
                MicroBatch(functools.partial(fn, batch), current, has_own_rng)
                for batch, current, has_own_rng in batches
            ],
            lambda loss: self._backward(loss, model),
        )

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
        is_given = share is not None
        share, ends_window = self._data.share_of_update(share)
        self._data.note_backward()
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
            joined = sum_gradients(wide, seed, self.joined_rows, self._data, counts=counts)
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
                    if update.optimizer.is_sharded and len(update.given) > 1:
                        # As Lightning's `toggle_optimizer` does, which on shards would not reach the model.
                        prepared.engine.grad_hooks.blocked = update.optimizer.switched_off()
                passes.enter_context(prepared.backward_pass(loss, mode, factor, has_weight))
            passes.enter_context(self.backend.backward_pass(wide, retain_graph))
            if loss.requires_grad:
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
                update.record(loss, share if counts else 0.0, *self._data.current_batch())
        for update in synced:
            update.correct_readable_gradients()

    def _weigh(self, loss: torch.Tensor, targets: list[StepState]) -> dict[StepState, Weighed]:
        """Empty where the current batch has a weight already, or there is none."""
        info = self._data.current_batch()[0]
        if info is None or info.estimate is None:
            return {}
        # A loss on all ranks' rows is the same on each, whatever its own rows are.
        terms = LossTerms(has_others=True) if self.joined_rows else find_terms(loss)
        is_unknown = terms.has_others and not (terms.divisors or terms.is_opaque)
        if info.estimate.total.ignored and is_unknown and self.mesh.reports_loss and not self.joined_rows:
            self._data.warn_once(
                "These batches have labels of -100, but their loss doesn't show what it is averaged over, so they "
                "count for their samples. For a mean over labels, call accumulate(loader, "
                "weight=lockstep.count_tokens) or lockstep.count_labels, and otherwise lockstep.count_samples."
            )
        return {update: update.weighting.weigh(terms, info) for update in targets}

    def step(self, update: StepState, max_grad_norm: float | None, only: Any = None) -> StepResult:
        """`only` is one member of a list of optimizers, for loops that step each by itself."""
        self.history.before_update(update.model.module)
        self._data.open_window = None
        self.joined_rows.clear()
        stepped = [only.optimizer] if only else update.given
        self.schedules.before_step(stepped)
        with pointing_to_plan(), update.model.unguarded():
            result = update.step(max_grad_norm, only) if only else update.step(max_grad_norm)
        if not result.skipped:
            self.schedules.after_update(stepped)
        return result

    @contextlib.contextmanager
    def no_sync(self, updates: list[StepState]) -> Iterator[None]:
        for update in updates:
            update.no_sync_depth += 1
        try:
            yield
        finally:
            for update in updates:
                update.no_sync_depth -= 1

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

    # From the user's objects to the prepared ones. `right_call` is what an error tells the user to write.

    def live_model(self, candidate: object) -> PreparedModel | None:
        return next((model for model in self.models if model.module is uncompiled(candidate)), None)

    def live_optimizer(self, candidate: object) -> Any:
        """The whole of what `prepare` returned, or one optimizer of such a list."""
        given = set(map(id, candidate)) if isinstance(candidate, list | tuple) else {id(candidate)}
        for update in self.updates:
            for prepared in (update.optimizer, *update.optimizer.members):
                if given == {id(member.optimizer) for member in prepared.members}:
                    return prepared
        return None

    def live_average(self, candidate: object) -> ExponentialAverage | None:
        is_ours = isinstance(candidate, ExponentialAverage) and candidate.model in self.models
        return candidate if is_ours else None  # type: ignore[return-value]

    def find_update(self, candidate: object) -> StepState | None:
        """By its model or its optimizers."""
        prepared = self.live_optimizer(candidate)
        module = prepared.model.module if prepared else candidate
        return next((update for update in self.updates if update.model.module is module), None)

    def model(self, candidate: object, right_call: str) -> PreparedModel:
        if model := self.live_model(candidate):
            return model
        raise ConfigError(
            f"This {type(candidate).__name__} is not a model that this strategy prepared. Call {right_call} "
            "with what prepare or prepare_eval returned."
        )

    def targets(self, model: Models, right_call: str) -> list[StepState]:
        """In the order of their preparation, which is the same on all ranks."""
        if model is None:
            return list(self.updates)
        listed = model if isinstance(model, list | tuple) else [model]
        named = [self.find_update(self.model(one, right_call).module) for one in listed]
        if None in named:
            raise ConfigError(
                f"This model came from prepare_eval and is frozen. Call {right_call} with a trained one."
            )
        return [update for update in self.updates if update in named]

    def update_of(self, optimizer: object, right_call: str, *, needs_all: bool = False) -> StepState:
        if not isinstance(optimizer, nn.Module) and (update := self.find_update(optimizer)):
            if needs_all and self.live_optimizer(optimizer) is not update.optimizer:
                raise ConfigError(
                    f"This model has {len(update.given)} optimizers, which are clipped and stepped together. Call "
                    f"{right_call} once, with the list that prepare returned."
                )
            return update
        raise ConfigError(
            f"This {type(optimizer).__name__} is not an optimizer that this strategy prepared. Call "
            f"{right_call} with the one that prepare returned. {ONE_OPTIMIZER}"
        )

    def find_param(self, tensor: object) -> ParamInfo | None:
        return next(filter(None, (model.find_param(tensor) for model in self.models)), None)  # type: ignore[arg-type]

    def locate(self, parameter: object) -> tuple[StepState | None, ParamInfo]:
        for model in self.models if isinstance(parameter, torch.Tensor) else []:
            update = self.find_update(model.module)
            members = update.optimizer.members if update else ()
            shards = [pair for member in members for pair in member.tensors.items()]
            if info := model.find_param(parameter) or next((s for s, t in shards if t is parameter), None):  # type: ignore[arg-type]
                return update, info
        raise ConfigError(
            f"This {type(parameter).__name__} is not a parameter of a prepared model. Call it as "
            "full_gradient(model.layer.weight)."
        )

    def _parameter_ids(self) -> set[int]:
        params = [info for model in self.models for info in model.params]
        return {id(tensor) for info in params for tensor in (info.given, info.parameter, info.current())}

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
            "weighting": [each and dataclasses.asdict(each) for each in predictions],
        }

    def load_run_state(self, state: dict[str, Any] | None, step: int) -> None:
        self.seeding.load_state_dict(state and state["seeding"], step)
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
