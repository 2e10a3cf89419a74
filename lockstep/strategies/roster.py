"""The models and optimizers that one strategy has prepared."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lockstep.errors import ConfigError, LockstepError, RankMismatchError
from lockstep.ranks.team import name_ranks
from lockstep.strategies.backends.base import Backend, Plan
from lockstep.strategies.models.prepared import PreparedModel, describe_model, plan_model
from lockstep.strategies.models.slots import Slot
from lockstep.strategies.optimizers.prepared import (
    PreparedOptimizer,
    check_optimizer,
    describe_optimizer,
    parameters_of,
)
from lockstep.strategies.scaler import LossScaler
from lockstep.strategies.update import Update

ONE_OPTIMIZER = (
    "A model is prepared once, with one optimizer; parameter groups can give its parts their own settings."
)


class Roster:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.scaler = LossScaler(
            backend.config.loss_scaling, enabled=backend.config.mixed_precision == "fp16"
        )
        self.models: list[PreparedModel] = []
        self.updates: list[Update] = []
        self._taken: set[int] = set()
        self._step_guard = register_optimizer_step_pre_hook(self._refuse_direct_step)

    def require_new(self, module: Any, right_call: str) -> None:
        if not isinstance(module, nn.Module):
            raise ConfigError(
                f"The model must be a torch.nn.Module, not a {type(module).__name__}. Call {right_call}."
            )
        if self.find_model(module):
            raise ConfigError(f"This model is already prepared. {ONE_OPTIMIZER}")
        wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel)
        if isinstance(module, wrappers) or type(module).__name__ in ("OptimizedModule", "DeepSpeedEngine"):
            raise ConfigError(
                f"The model is wrapped in {type(module).__name__}. Pass the plain model: the strategy "
                "distributes it, and compiles it with compile=True."
            )
        known = {id(slot.current()) for model in self.models for slot in model.slots} | self._taken
        for name, parameter in module.named_parameters():
            if id(parameter) in known:
                raise ConfigError(
                    f"The parameter {name} also belongs to a model that is already prepared. Use a "
                    "copy.deepcopy made before prepare, or put both models in one module and prepare that."
                )
            if hasattr(parameter, "ds_id") or hasattr(parameter, "device_mesh"):
                raise ConfigError(
                    f"The parameter {name} is already sharded. Pass a newly built, plain model."
                )

    def add(self, module: nn.Module, optimizer: Optimizer | None, *, offload: bool = False) -> None:
        plan = self._agreed_plan(module, optimizer, offload)
        model = PreparedModel(plan, self.backend)
        self.models.append(model)
        self._taken.update(id(p) for slot in model.slots for p in (slot.given, slot.parameter))
        if optimizer is not None:
            call = f"step of trained model {len(self.updates) + 1}" if self.updates else "step"
            update = self.backend.adopt_optimizer(optimizer, model, self.scaler, call)
            self.updates.append(
                update or Update(PreparedOptimizer(optimizer, model, self.backend), self.scaler, call)
            )
        model.blueprint.note_additions()

    def find_model(self, candidate: object) -> PreparedModel | None:
        return next((model for model in self.models if model.module is candidate), None)

    def find_update(self, candidate: object) -> Update | None:
        """By its model or its optimizer."""
        return next(
            (u for u in self.updates if candidate is u.model.module or candidate is u.optimizer.optimizer),
            None,
        )

    def model(self, candidate: object, right_call: str) -> PreparedModel:
        if model := self.find_model(candidate):
            return model
        raise ConfigError(
            f"This {type(candidate).__name__} is not a model that this strategy prepared. Call {right_call} "
            "with what prepare or prepare_eval returned."
        )

    def update_of_model(self, candidate: object, right_call: str) -> Update:
        if update := self.find_update(self.model(candidate, right_call).module):
            return update
        raise ConfigError(
            f"This model came from prepare_eval and is frozen. Call {right_call} with a trained one."
        )

    def update_of_optimizer(self, candidate: object, right_call: str) -> Update:
        if isinstance(candidate, Optimizer) and (update := self.find_update(candidate)):
            return update
        raise ConfigError(
            f"This {type(candidate).__name__} is not an optimizer that this strategy prepared. Call "
            f"{right_call} with the one that prepare returned. {ONE_OPTIMIZER}"
        )

    def locate(self, parameter: object) -> tuple[Update | None, Slot]:
        for model in self.models if isinstance(parameter, torch.Tensor) else []:
            update = self.find_update(model.module)
            pieces = update.optimizer.tensors.items() if update else ()
            if slot := model.find_slot(parameter) or next((s for s, t in pieces if t is parameter), None):  # type: ignore[arg-type]
                return update, slot
        raise ConfigError(
            f"This {type(parameter).__name__} is not a parameter of a prepared model. Call it as "
            "full_gradient(model.layer.weight)."
        )

    def release(self, model: PreparedModel) -> None:
        if update := self.find_update(model.module):
            self.updates.remove(update)
            update.release()
        self.models.remove(model)
        self._taken.difference_update(id(p) for slot in model.slots for p in (slot.given, slot.parameter))
        model.release()

    def close(self) -> None:
        self._step_guard.remove()
        while self.models:
            self.release(self.models[-1])

    def _agreed_plan(self, module: nn.Module, optimizer: Optimizer | None, offload: bool) -> Plan:
        """A refusal on one rank reaches all of them."""
        team, call = self.backend.team, "prepare_eval" if optimizer is None else "prepare"
        try:
            plan = plan_model(module, optimizer, self.backend, offload=offload)
            if optimizer is not None:
                check_optimizer(optimizer, plan, self.backend)
        except ConfigError as error:
            team.exchange(call, str(error))
            raise
        refusals = {rank: refusal for rank, refusal in enumerate(team.exchange(call, "")) if refusal}
        if refusals:
            raise RankMismatchError(
                f"{call} failed on {name_ranks(list(refusals))}: {refusals[min(refusals)]}"
            )
        team.require_equal(call, "models", describe_model(plan))
        if optimizer is not None:
            team.require_equal(call, "optimizers", describe_optimizer(optimizer))
        return plan

    def _refuse_direct_step(self, optimizer: Optimizer, *_: Any) -> None:
        if any(update.is_stepping for update in self.updates):
            return
        if self.find_update(optimizer):
            raise LockstepError(
                "optimizer.step() alone would neither finish reducing the gradients nor share the new "
                "weights. Call strategy.step(optimizer)."
            )
        known = {id(slot.current()) for model in self.models for slot in model.slots} | self._taken
        if any(id(parameter) in known for parameter in parameters_of(optimizer)):
            raise LockstepError(
                f"This {type(optimizer).__name__} holds parameters of a prepared model, but was not given to "
                f"prepare. {ONE_OPTIMIZER}"
            )
