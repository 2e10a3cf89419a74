"""The models that one strategy has prepared: adding them, preparing them again after a change, and releasing them."""

import dataclasses
import functools
import gc
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep.data.context import DataContext
from lockstep.errors import ConfigError, LockstepError, abridge
from lockstep.internals import bitsandbytes
from lockstep.internals.torch import is_in_backward_pass, uncompiled
from lockstep.models.buffers import Place
from lockstep.models.parameters import ParamInfo
from lockstep.parallel.sequence.group import SequenceGroup
from lockstep.ranks.communicator import Communicator
from lockstep.ranks.requests import RequestServer
from lockstep.ranks.watchdog import pointing_to_plan
from lockstep.strategies.backends.base import Backend
from lockstep.strategies.guards import released
from lockstep.strategies.training import planning
from lockstep.strategies.training.average import ExponentialAverage
from lockstep.strategies.training.buffer_sync import places_in
from lockstep.strategies.training.gradients import GuardedGradients
from lockstep.strategies.training.loss_scaler import LossScaler
from lockstep.strategies.training.model import PreparedModel
from lockstep.strategies.training.optimizers import state_dicts
from lockstep.strategies.training.optimizers.file_schedule import FileSchedules
from lockstep.strategies.training.optimizers.optimizer_list import agree_on_couplings, prepare_optimizers
from lockstep.strategies.training.planning import PrepareOptions, agree_on_plan
from lockstep.strategies.training.step import StepState
from lockstep.transforms.float8 import require_fp8

Models = nn.Module | Sequence[nn.Module] | None

Optimizers = Optimizer | Sequence[Optimizer]

ONE_OPTIMIZER = "A model is prepared once, with one optimizer or a list of them."


class PreparedModels:
    """With a `StepState` for each trained one."""

    def __init__(self, backend: Backend, data: DataContext) -> None:
        config = data.config
        if config.mixed_precision == "fp8":
            require_fp8(data.mesh.comm.device)
        self.backend = backend
        self.mesh = data.mesh
        self.seeding = data.seeding
        self.requests = RequestServer(self.mesh.comm)
        self.loss_scaler = LossScaler(config.loss_scaling, enabled=config.mixed_precision == "fp16")
        self.schedules = FileSchedules(config, self.mesh.comm)
        self.sequence_group = SequenceGroup(self.mesh.sequence) if self.mesh.sequence.size > 1 else None
        self.models: list[PreparedModel] = []
        self.updates: list[StepState] = []
        self.is_over = False
        # Whether the models that are prepared now are for another library's loop.
        self.is_bridged = False
        self.data = data
        self._options: dict[nn.Module, PrepareOptions] = {}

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
            raise ConfigError(
                f"This model is already prepared. {ONE_OPTIMIZER} To go on with another optimizer, take its "
                "state_dict(), call strategy.release(model), load that state, and prepare it again."
            )
        planning.require_plain_model(module, self._parameter_ids(), right_call)

    def add(self, module: nn.Module, optimizers: Sequence[Optimizer], options: PrepareOptions) -> None:
        options = dataclasses.replace(options, is_bridged=self.is_bridged)
        call = f"step of trained model {len(self.updates) + 1}" if self.updates else "step"
        model, update = self._prepare(module, optimizers, options, call)
        self.models.append(model)
        if update:
            self.updates.append(update)
            self.schedules.add(optimizers)
        elif not options.is_bridged:
            model.extend(PreparedModel.freeze)
        self.seeding.survey()

    def _prepare(
        self,
        module: nn.Module,
        optimizers: Sequence[Optimizer],
        options: PrepareOptions,
        call: str,
        earlier: PreparedModel | None = None,
    ) -> tuple[PreparedModel, StepState | None]:
        blanks = released.take_blanks(module)
        try:
            bitsandbytes.quantize(module, self.mesh.comm.device)
            plan = agree_on_plan(module, optimizers, self.backend, self.mesh, self.sequence_group, options)
            couplings = agree_on_couplings(optimizers, self.backend)
            with pointing_to_plan():
                model = PreparedModel(plan, self.backend, self.data, self.requests, earlier)
        except Exception:
            for parameter in blanks:
                released.mark_as_blank(parameter)
            raise
        # The weights are the coordinator's.
        names = self.mesh.comm.broadcast_object([info.name for info in map(model.find_param, blanks) if info])
        model.guard.audit.blank = {info for info in model.params if info.name in names}
        model.loss_factor = lambda: self.loss_scaler.scale * self.data.usual_share()
        model.refresh = functools.partial(self.refresh, module)
        model.router.refresh = functools.partial(self._refresh_for_call, model)
        update = None
        if optimizers:
            with model.unguarded():
                update = self.backend.adopt_optimizer(optimizers[0], model, self.loss_scaler, call)
                update = update or StepState(
                    prepare_optimizers(optimizers, couplings, model, self.backend), self.loss_scaler, call
                )
            update.all_models = self.models
            GuardedGradients(update)
            for member in update.optimizer.members:
                state_dicts.hook_state_dicts(member)
        model.plain_builder.note_additions()
        self._options[module] = options
        return model, update

    def _changes(self, model: PreparedModel) -> list[str]:
        """Why it must be prepared again."""
        changes = model.structure.changes()
        changes += [info.name for info in (*model.guard.resized, *model.guard.audit.at_rest.reshaped)]
        if update := self.find_update(model.module):
            members, thawed = update.optimizer.members, model.wanting_gradients()
            changes += [info.name for info in thawed if any(info in each.tensors for each in members)]
            changes += ["the optimizer's groups"] if any(each.has_new_groups() for each in members) else []
        return changes

    def _refresh_for_call(self, model: PreparedModel) -> bool:
        status = model.guard.status
        if model.guard.editing or is_in_backward_pass() or model.structure.has_guests():
            return False
        if torch.is_grad_enabled() and self.find_update(model.module):
            return self.refresh(model.module)
        # Other calls may be one rank's alone, or switch adapters for a moment. They can do without, unless sharded.
        is_collective = self.backend.shards_weights and not model.engine.is_gathered
        is_due = model.guard.resized or (is_collective and model.structure.changes())
        return (
            bool(is_due) and not (status.is_mid_update or status.is_averaged) and self.refresh(model.module)
        )

    def refresh(self, module: nn.Module, also_trained: Collection[str] = ()) -> bool:
        """Prepare a model again if its parameters, or the trained ones, have changed. Collective if they have."""
        model = self.live_model(module)
        if model is None or model.guard.editing or model.guard.is_lifted:
            return False
        update = self.find_update(module)
        held = (
            {info for member in update.optimizer.members for info in member.tensors}
            if update and also_trained
            else ()
        )
        promoted = [info for info in held if info.name in also_trained and not info.is_trained]
        if not (changes := self._changes(model) + sorted(info.name for info in promoted)):
            return False
        self._require_room_to_refresh(model, changes)
        options, optimizers = self._options[module], update.given if update else []
        options = dataclasses.replace(
            options,
            # One that is frozen for a while, as in a GAN, stays ready.
            also_trained=frozenset(id(info.parameter) for info in (*model.trained, *promoted)),
            former=options.former | {id(info.parameter) for info in model.params},
        )
        if options.is_bridged:
            self.requests.sync()
        self.comm.require_equal(
            "preparing a changed model again", "changes", dict.fromkeys(changes, "changed")
        )
        place, step_place = self.models.index(model), self.updates.index(update) if update else 0
        self._dissolve(model, update)
        # Engines are full of cycles, and the device may have no room for two.
        gc.collect()
        try:
            with (
                torch.inference_mode(False),
                torch.enable_grad(),
                torch.autocast(self.comm.device.type, enabled=False),
            ):
                again, new = self._prepare(module, optimizers, options, update.call if update else "", model)
        except Exception as error:
            self.schedules.remove(optimizers)
            error.add_note(
                "The model had changed, and was to be prepared again. It is now a plain one, with its weights."
            )
            raise
        self.models.insert(place, again)
        if new and update:
            new.weighting.prediction = update.weighting.prediction
            new.no_sync_depth, new.defers_next_sync = update.no_sync_depth, update.defers_next_sync
            self.updates.insert(step_place, new)
            self.schedules.follow_groups(optimizers)
        for change in again.extensions:
            change(again)
        return True

    def _require_room_to_refresh(self, model: PreparedModel, changes: list[str]) -> None:
        model.require_writable()
        if self.backend.keeps_own_weights:
            raise LockstepError(
                f"The model's parameters, or the trained ones, have changed ({abridge(changes)}), and ZenFlow can't "
                "carry its state across that. Make the change before prepare, or use another backend."
            )
        if model.guard.status.is_mid_update or model.engine.is_gathered:
            raise LockstepError(
                f"The model's parameters, or the trained ones, have changed ({abridge(changes)}) between backward and "
                "step, or inside strategy.gathered. Make the change between step and the next forward pass."
            )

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
            model.extend(functools.partial(_set_buffer_rule, places, rule))

    def release(self, model: PreparedModel) -> None:
        update = self.find_update(model.module)
        self._remove(model, update)
        self.schedules.remove(update.given if update else [])
        model.release()

    def dissolve(self, model: PreparedModel) -> None:
        """Release a model as a plain one with its full master weights and optimizer state. Collective."""
        self.comm.roll_call("making a model plain again")
        update = self.find_update(model.module)
        self._dissolve(model, update)
        self.schedules.remove(update.given if update else [])

    def _dissolve(self, model: PreparedModel, update: StepState | None) -> None:
        model.require_agreed_weights("making a model plain again", allows_blanks=True)
        with self.requests.all_here():
            if update:
                update.zero_grad()
                for member in update.optimizer.members:
                    state_dicts.make_plain(member)
            model.dissolve()
        self._remove(model, update)

    def _remove(self, model: PreparedModel, update: StepState | None) -> None:
        self.models.remove(model)
        del self._options[model.module]
        if update:
            self.updates.remove(update)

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
        module = prepared.model.module if prepared else uncompiled(candidate)
        return next((update for update in self.updates if update.model.module is module), None)

    def model(self, candidate: object, right_call: str) -> PreparedModel:
        if model := self.live_model(candidate):
            return model
        raise ConfigError(
            f"This {type(candidate).__name__} is not a model that this strategy prepared. Call {right_call} "
            "with what prepare or prepare_eval returned."
        )

    def current(self, candidate: object, right_call: str) -> PreparedModel:
        """`model`, prepared again if it has changed. Collective if it has."""
        self.refresh(self.model(candidate, right_call).module)
        return self.model(candidate, right_call)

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
        return next(filter(None, (model.find_param(tensor) for model in self.models)), None)

    def locate(self, parameter: object) -> tuple[StepState | None, ParamInfo]:
        for model in self.models:
            if info := model.find_param(parameter):
                return self.find_update(model.module), info
        raise ConfigError(
            f"This {type(parameter).__name__} is not a parameter of a prepared model. Call it as "
            "full_gradient(model.layer.weight)."
        )

    def _parameter_ids(self) -> set[int]:
        return {key for model in self.models for key in model.params_by_id}


def _set_buffer_rule(places: Sequence[Place], rule: str, model: PreparedModel) -> None:
    if model.buffer_sync:
        model.buffer_sync.set_rule(places, rule)
