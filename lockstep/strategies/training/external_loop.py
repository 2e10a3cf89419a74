"""All that a bridge uses of a strategy's training state, to let another library's loop drive it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep.checkpointing import CheckpointHandle
from lockstep.models.parameters import ParamInfo
from lockstep.patches import Patches, patched
from lockstep.strategies.training.model import PreparedModel
from lockstep.strategies.training.norms import norm_term
from lockstep.strategies.training.optimizers.prepared import parameters_of
from lockstep.strategies.training.state import TrainingState
from lockstep.strategies.training.step import StepResult, StepState


class ExternalLoop:
    def __init__(self, state: TrainingState) -> None:
        self.mesh = state.mesh
        self.requests = state.requests
        self.steps_in_its_own_way = state.backend.keeps_own_weights
        self.on_shutdown = state.on_shutdown
        self.is_mid_update = state.is_mid_update
        self._state = state

    @property
    def is_over(self) -> bool:
        return self._state.is_over

    @property
    def trains(self) -> bool:
        return bool(self._state.updates)

    # Models

    def preparing(self) -> contextlib.AbstractContextManager[None]:
        """What is prepared inside keeps the other library's seeding and buffers, and serves calls of single ranks."""
        return patched(self._state, "is_bridged", True)

    def extend(self, module: nn.Module, change: Callable[[Patches], None]) -> None:
        """Change a prepared model until it is released, also where it is prepared again meanwhile."""
        self._model(module).extend(lambda model: change(model.patches))

    def before_calls(self, module: nn.Module, callback: Callable[[str], None]) -> None:
        """`callback` gets the name of each outermost call of the model or of a part."""
        self._model(module).extend(lambda model: setattr(model.router, "before_call", callback))

    def holds_master_weights(self, module: nn.Module) -> bool:
        return all(record.is_master for record in self._model(module).guard.records.values())

    def is_gathered(self, module: nn.Module) -> bool:
        return self._model(module).engine.is_gathered

    def dissolve(self, module: nn.Module) -> None:
        """Release a model as a plain one, with its full weights and optimizer state. Collective."""
        self._state.dissolve(self._model(module))

    def _model(self, module: nn.Module) -> PreparedModel:
        return self._state.model(module, "prepare(model)")

    # Updates

    def step(self, optimizer: Optimizer, max_grad_norm: float | None) -> StepResult:
        """Of a model's several optimizers, this one alone. Collective."""
        update = self._state.update_of(optimizer, "prepare(model, optimizer), and then step()")
        only = self._state.live_optimizer(optimizer) if len(update.given) > 1 else None
        return self._state.step(update, max_grad_norm, only)

    def zero_grad(self, owner: nn.Module | Optimizer, set_to_none: bool = True) -> None:
        """Of the parameters of `owner` alone. Collective, unless they are all of a model's."""
        update = self._state.find_update(owner)
        if update and len(update.given) == 1:
            return update.zero_grad()
        tensors = owner.parameters() if isinstance(owner, nn.Module) else parameters_of(owner)
        for update, params in self._choose(tensors).items():
            update.zero_some(params)
        return None

    def clip_by_norm(self, tensors: Any, limit: float, order: float) -> torch.Tensor:
        """Returns the norm before clipping. Collective."""
        comm, gradients = self._state.comm, []
        total = torch.zeros((), dtype=torch.float64, device=comm.device)
        for update, params in self._choose(tensors).items():
            shards, unscale = update.reduced("clip_grad_norm_", params)
            gradients += [gradient for gradient, _ in shards]
            term = norm_term(shards, comm.device, order)
            total = (
                torch.maximum(total, term * unscale) if order == math.inf else total + term * unscale**order
            )
        comm.allreduce_(total, "max" if order == math.inf else "sum")
        norm = total if order == math.inf else total ** (1 / order)
        # A gradient that is not finite stays so, and the step is skipped.
        if (factor := limit / (float(norm) + 1e-6)) < 1 and factor:
            for gradient in gradients:
                gradient.mul_(factor)
        return norm.float()

    def clip_by_value(self, tensors: Any, limit: float) -> None:
        """Collective."""
        for update, params in self._choose(tensors).items():
            shards, unscale = update.reduced("clip_grad_value_", params)
            for gradient, _ in shards:
                # An overflow must still be seen by the step.
                clipped = gradient.clamp(-limit / unscale, limit / unscale)
                gradient.copy_(torch.where(gradient.isfinite(), clipped, gradient))

    def _choose(self, tensors: Any) -> dict[StepState, set[ParamInfo]]:
        """Frozen and foreign ones have no gradient here."""
        given = set(map(id, [tensors] if isinstance(tensors, torch.Tensor) else tensors))
        chosen = {
            update: {info for key, info in update.model.params_by_id.items() if key in given}
            for update in self._state.updates
        }
        return {update: params for update, params in chosen.items() if params}

    # Checkpoints

    def handle(self, parts: Mapping[str, Any]) -> CheckpointHandle:
        return CheckpointHandle(self._state, dict(parts))

    @contextlib.contextmanager
    def ignoring_gradients(self) -> Iterator[None]:
        """The other libraries save at any moment, and no gradients."""
        with patched(self._state, "is_mid_update", bool):
            yield
