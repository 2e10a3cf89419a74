"""All that a bridge uses of a strategy's training state, to let another library's loop drive it."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep.checkpointing import CheckpointHandle
from lockstep.checkpointing.parts.export_recipe import export_metadata
from lockstep.checkpointing.parts.state_dict import memory_of
from lockstep.checkpointing.parts.weights import state_dict_keys
from lockstep.data.mapping import restore
from lockstep.data.regrouping import Regrouped
from lockstep.errors import ConfigError
from lockstep.internals.torch import will_be_differentiated
from lockstep.models.parameters import ParamInfo
from lockstep.patches import Patches, patched
from lockstep.strategies.guards.access import link_of
from lockstep.strategies.guards.state_dicts import host_values
from lockstep.strategies.training.model import PreparedModel
from lockstep.strategies.training.norms import norm_term
from lockstep.strategies.training.optimizers.prepared import parameters_of
from lockstep.strategies.training.regrouping import create_regrouper, skip_padding
from lockstep.strategies.training.state import TrainingState
from lockstep.strategies.training.step import StepResult, StepState
from lockstep.strategies.training.sync import sync_optimizer
from lockstep.strategies.training.trl_head import serve_fused_heads


class ExternalLoop:
    def __init__(self, state: TrainingState) -> None:
        self.mesh = state.mesh
        self.requests = state.requests
        self.loss_scaler = state.loss_scaler
        self.steps_in_its_own_way = state.backend.keeps_own_weights
        self.monitor = state.monitor
        self.on_shutdown = state.on_shutdown
        self.is_mid_update = state.is_mid_update
        self._state, self._data = state, state.data

    @property
    def is_over(self) -> bool:
        return self._state.is_over

    @property
    def trains(self) -> bool:
        return bool(self._state.updates)

    # Models

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """What is prepared inside keeps the other library's seeding and buffers, and serves calls of single ranks."""
        earlier = [model.module for model in self._state.models]
        with patched(self._state, "is_bridged", True):
            yield
        for model in self._state.models:
            if model.module not in earlier and (self._data.config.max_tokens or self._data.config.fused_loss):
                model.extend(serve_fused_heads)
        self._skip_padding()

    def extend(self, module: nn.Module, change: Callable[[Patches], None]) -> None:
        """Change a prepared model until it is released, also where it is prepared again meanwhile."""
        self._model(module).extend(lambda model: change(model.patches))

    def before_calls(self, module: nn.Module, callback: Callable[[str], None]) -> None:
        """`callback` gets the name of each outermost call of the model or of a part."""
        self._model(module).extend(lambda model: setattr(model.router, "before_call", callback))

    def holds_master_weights(self, module: nn.Module) -> bool:
        return all(record.is_master for record in self._model(module).guard.records.values())

    def can_export(self, module: nn.Module) -> bool:
        model = self._model(module)
        shards = model.shards()
        keys = state_dict_keys(model, [*shards, *model.aliases, *model.extra_state()])
        return "refusal" not in export_metadata(model, shards, keys)

    def follow_replaced_forward(self, module: nn.Module) -> None:
        """A call of the model stays one pass while other code stands in for its `forward`, as under DDP's wrapper."""
        self._model(module).extend(lambda model: model.router.follow_replaced_forward(module))

    def is_in_collective_pass(self) -> bool:
        """Whether a call of some model is under way that all ranks have entered."""
        return any(model.router.is_inside and not model.engine.is_gathered for model in self._state.models)

    def is_gathered(self, module: nn.Module) -> bool:
        return self._model(module).engine.is_gathered

    def refresh(self, module: nn.Module) -> None:
        """Prepare a model again if its parameters, or the optimizer's groups, have changed. Collective if they have."""
        self._state.refresh(module)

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
        self.requests.go_on()
        result = self._state.step(update, max_grad_norm, only)
        self.requests.is_amid_update = self.is_mid_update() or only is not None
        if not self.requests.is_amid_update:
            # A model may have been prepared again.
            self._skip_padding()
        return result

    def is_local(self, optimizer: Optimizer) -> bool:
        """Whether DDP would step it on each rank's own gradients, as for local SGD."""
        update = self._state.find_update(optimizer)
        return update is not None and self._is_local(update)

    def _is_local(self, update: StepState) -> bool:
        return self.mesh.data.size > 1 and update.is_unreduced and bool(update.no_sync_depth)

    def step_locally(self, optimizer: Optimizer, max_grad_norm: float | None) -> None:
        update = self._state.update_of(optimizer, "prepare(model, optimizer), and then step()")
        if not update.can_step_locally:
            raise ConfigError(
                "A step inside no_sync, as LocalSGD takes, gives each rank weights of its own. That needs "
                "strategy='ddp', without fp16 or model parallelism. Use that, or step outside no_sync."
            )
        if max_grad_norm is not None:
            self.clip_by_norm(parameters_of(optimizer), max_grad_norm, 2.0)
        only = self._state.live_optimizer(optimizer) if len(update.given) > 1 else None
        self._state.step_locally(update, only)

    def _gradients(
        self, call: str, tensors: Any
    ) -> tuple[list[tuple[list[tuple[torch.Tensor, int]], float]], bool]:
        """For each model what `StepState.reduced` gives, and whether they are this rank's own, as inside `no_sync`."""
        chosen = self._choose(tensors)
        if chosen and all(self._is_local(update) and update.can_step_locally for update in chosen):
            own = [
                g for u, params in chosen.items() for info, g in u.local_gradients().items() if info in params
            ]
            return [([(g, 1) for g in own], self.mesh.data.size)], True
        self.requests.go_on()
        return [update.reduced(call, params) for update, params in chosen.items()], False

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
        found, is_local = self._gradients("clip_grad_norm_", tensors)
        for shards, unscale in found:
            gradients += [gradient for gradient, _ in shards]
            term = norm_term(shards, comm.device, order)
            total = (
                torch.maximum(total, term * unscale) if order == math.inf else total + term * unscale**order
            )
        if not is_local:
            comm.allreduce_(total, "max" if order == math.inf else "sum")
        norm = total if order == math.inf else total ** (1 / order)
        # A gradient that is not finite stays so, and the step is skipped.
        if (factor := limit / (float(norm) + 1e-6)) < 1 and factor:
            for gradient in gradients:
                gradient.mul_(factor)
        return norm.float()

    def clip_by_value(self, tensors: Any, limit: float) -> None:
        """Collective."""
        for shards, unscale in self._gradients("clip_grad_value_", tensors)[0]:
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

    # Less work

    def _skip_padding(self) -> None:
        if limit := self._data.config.max_tokens:
            for model in list(self._state.models):
                skip_padding(
                    model, functools.partial(_is_training, model.module), self._data.warn_once, limit
                )

    def regroup(self, batches: list[Any]) -> Regrouped:
        """All of this rank's batches for one update. Collective."""
        self.requests.sync()
        regrouper = create_regrouper(self._state.models, self._data.config.max_tokens or 0, None, self._data)
        return regrouper(batches, None, batches[0])

    def restore(self, results: list[dict[str, Any]], regrouped: Regrouped) -> list[dict[str, Any]]:
        """From values for each position of this rank's rounds, to those of the batches that it gave. Collective."""
        kinds: dict[Any, int | None] = {(name,): 0 for name in results[0]}
        return restore(results[: len(regrouped.batches)], regrouped, kinds, results[0], self._data)

    # Checkpoints

    def pass_on_writes(self) -> None:
        """Those that this rank has made to state dicts. Other ranks serve them."""
        for model in self._state.models:
            model.guard.pass_on_writes()

    @contextlib.contextmanager
    def coordinators_optimizers(self) -> Iterator[None]:
        """After local steps the ranks' optimizers differ, and a save would mix their state. Collective."""
        with contextlib.ExitStack() as stack:
            for update in self._state.updates:
                if update.has_stepped_locally:
                    for optimizer in update.given:
                        stack.callback(optimizer.load_state_dict, copy.deepcopy(optimizer.state_dict()))
                        sync_optimizer(self._state, optimizer)
            yield

    def handle(self, parts: Mapping[str, Any]) -> CheckpointHandle:
        return CheckpointHandle(self._state, dict(parts))

    @contextlib.contextmanager
    def deferring_state_dicts(self) -> Iterator[None]:
        """Inside, `state_dict()` gathers nothing. Each sharded value is an alias that is read when it is used."""
        with contextlib.ExitStack() as stack:
            for model in self._state.models:
                stack.enter_context(patched(model.guard.requests, "defers_state_dicts", True))
            yield

    @staticmethod
    def identity_of(tensor: torch.Tensor) -> Hashable:
        """The same for a weight, or an optimizer's moment, and for each alias of the whole of it."""
        if type(tensor) is not torch.Tensor and link_of(tensor) is None:
            tensor = host_values(tensor.detach())
        if link := link_of(tensor):
            return id(tensor) if link.geometry or link.is_loose else link.source
        is_ordinary = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        return memory_of(tensor) if is_ordinary else id(tensor)

    @contextlib.contextmanager
    def ignoring_gradients(self) -> Iterator[None]:
        """The other libraries save at any moment, and no gradients."""
        with patched(self._state, "is_mid_update", bool):
            yield


def _is_training(module: nn.Module) -> bool:
    """Only a gradient shows whether the loop reads padding, so an evaluation keeps it.

    A pass without gradients in training mode may be repeated with them, and must then draw the same dropout.
    """
    return module.training or will_be_differentiated()
