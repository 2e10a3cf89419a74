"""An optimizer that needs whole tensors, on a backend that shards them: each tensor is stepped by its owner."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep.data.batches import to_device
from lockstep.errors import warn
from lockstep.internals.torch import count_as_stepped
from lockstep.models.parameters import ParamInfo
from lockstep.ranks.requests import RequestKind
from lockstep.rng import CPU
from lockstep.shards import Shard
from lockstep.strategies.backends.base import Backend
from lockstep.strategies.guards.state_dicts import host_values
from lockstep.strategies.training.model import PreparedModel
from lockstep.strategies.training.optimizers.coupling import Coupling
from lockstep.strategies.training.optimizers.elementwise import wrapped_optimizers
from lockstep.strategies.training.optimizers.owners import Owners, choose_owners
from lockstep.strategies.training.optimizers.prepared import NOT_SETTINGS, PreparedOptimizer, parameters_of
from lockstep.strategies.training.optimizers.rebinding import blank_state, placeholder, rebind
from lockstep.strategies.training.optimizers.state_view import Elementwise

# Methods beside `step` that change the weights, as those of schedule-free optimizers do.
MODES = {"train": True, "eval": False, "sync_lookahead": None, "swap_swa_sgd": None}


class FullTensorOptimizer(PreparedOptimizer):
    scales_in_place = False

    def __init__(
        self, optimizer: Optimizer, model: PreparedModel, backend: Backend, index: int, coupling: Coupling
    ) -> None:
        self._comm = comm = model.mesh.comm
        self._coupling = coupling
        given = set(map(id, parameters_of(optimizer)))
        trained = [info for info in model.trained if id(info.given) in given]
        owner_of = choose_owners(trained, 1 if self._coupling == Coupling.ALL else comm.size)
        self._owners = Owners(comm, model.engine.masters, owner_of)
        self._are_full = False
        # Whether any rank may have state, and all parameters' outlines, which their owners send once after a change.
        self._has_state = any(each.state for each in wrapped_optimizers(optimizer))
        self._outlines: dict[tuple[str, str], dict[str, Any]] | None = None
        self._share_outlines = model.requests.register(
            RequestKind.READ, self._gather_outlines, model.patches, is_served=model.guard.requests.is_served
        )
        super().__init__(optimizer, model, backend, index)
        for name in MODES:
            if hasattr(optimizer, name):
                model.patches.wrap(optimizer, name, self._change_mode, name)
        if self._coupling == Coupling.ALL and comm.rank == 0:
            warn(
                f"{type(optimizer).__name__} couples its parameters, or could not be shown not to, so rank 0 steps "
                "them all and holds their whole state. The result is right, but that memory is not sharded."
            )

    def _layout_of(self, info: ParamInfo) -> Shard:
        """Between steps it has no memory, and NaN for whatever reads it."""
        master = self.model.engine.masters[info].data
        return Shard(
            shape=info.shape, data=master.new_full((), math.nan if info.is_trained else 0).expand(info.shape)
        )

    def _tensor_for(self, info: ParamInfo) -> torch.Tensor:
        blank = self._layouts[info].data
        tensor = (
            nn.Parameter(blank)
            if self.holds(info.name)
            else placeholder(blank.ndim, blank.new_empty(0).float())
        )
        # An optimizer may go by marks that the user has put on parameters.
        vars(tensor).update(self.model.marks[info])
        return tensor

    def _take_over(self, earlier: dict[ParamInfo, dict[str, Any]]) -> None:
        # Its own tables keep the tensors. Only `param_groups` has the model's parameters between steps.
        rebind(self.optimizer, {id(info.given): tensor for info, tensor in self.tensors.items()})
        back = {id(tensor): info.parameter for info, tensor in self.tensors.items()}
        self.model.patches.on_undo(rebind, self.optimizer, back)
        self.idle_state = {info: state for info, state in earlier.items() if self.is_idle(info)}
        super()._take_over(earlier)
        for info, state in earlier.items():
            self._put_state(info, blank_state(state, info.shape, self.tensors[info]))

    def cut(self, info: ParamInfo, key: str, value: Any) -> Any:
        if self.holds(info.name) or not self._is_elementwise(key, host_values(value), info.shape):
            return super().cut(info, key, value)
        return Shard(shape=info.shape, data=torch.zeros_like(self.tensors[info], dtype=value.dtype))

    def outline(self, info: ParamInfo, prefix: str, local: dict[str, Any]) -> dict[str, Any]:
        """Collective, when it is first asked after a step."""
        if self._outlines is None:
            self._share_outlines("a read of optimizer.state, which is sharded, so do that on all ranks")
        if self.holds(info.name):
            return super().outline(info, prefix, local)
        assert self._outlines is not None
        return self._outlines.setdefault((info.name, prefix), {})

    def _gather_outlines(self, *_: object) -> None:
        assert self.view is not None
        own = {
            (info.name, prefix): super(FullTensorOptimizer, self).outline(info, prefix, dict(local))
            for prefix in self.state_owners
            for info in self._owners.mine
            if (local := self.view.local_state(prefix, info))
        }
        self._outlines = {
            key: each for theirs in self._comm.allgather_object(own) for key, each in theirs.items()
        }

    def shard_of(self, info: ParamInfo, value: Any, dtype: torch.dtype) -> Shard:
        own = value if self.holds(info.name) else self._layouts[info].data.new_empty(0, dtype=dtype)
        return Shard(shape=info.shape, data=own)

    def put_value(self, info: ParamInfo, prefix: str, local: dict[str, Any], key: str, value: Any) -> None:
        self._has_state = True
        if self.holds(info.name):
            super().put_value(info, prefix, local, key, value)
        elif self._outlines is not None:
            is_elementwise = isinstance(value, Shard) or self._is_elementwise(key, value, info.shape)
            known = Elementwise(value.data.dtype) if is_elementwise else value
            self._outlines.setdefault((info.name, prefix), {})[key] = known

    def drop_value(self, info: ParamInfo, prefix: str, local: dict[str, Any], key: str) -> None:
        self.outline(info, prefix, local).pop(key)
        local.pop(key, None)

    def may_have_state_elsewhere(self, info: ParamInfo) -> bool:
        return self._has_state and info.is_trained

    @contextlib.contextmanager
    def on_shards(self) -> Iterator[None]:
        with super().on_shards():
            yield
        self._outlines = None

    def install(self, groups: list[dict[str, Any]], state: dict[str, dict[str, Any]]) -> None:
        self._has_state = True
        super().install(groups, state)

    def is_idle(self, info: ParamInfo) -> bool:
        return not info.is_trained

    def holds(self, parameter: str) -> bool:
        return self._owners.owner_of.get(self._params_by_name[parameter]) == self._comm.rank

    def owners(self) -> dict[str, int]:
        return {info.name: rank for info, rank in self._owners.owner_of.items()}

    def step(self, gradients: list[torch.Tensor | None], factor: float) -> None:
        shards = {info: gradients[index] for info, index in self._places.items()}
        used = {info: shard for info, shard in shards.items() if shard is not None}
        with self._full_weights("step") as takes_part:
            full_tensors = self._owners.gather(used)
            if self._coupling == Coupling.GRADIENT_NORMS:
                full_tensors = self._norms(list(used), full_tensors) | full_tensors
            if takes_part:
                self._step_on([full_tensors.get(info) for info in self._places], factor)
            count_as_stepped(self.optimizer)

    def _norms(self, used: list[ParamInfo], mine: dict[ParamInfo, torch.Tensor]) -> dict[ParamInfo, Any]:
        """As gradients of the stand-ins, they add up to the norm of all gradients."""
        norms = torch.zeros(len(used), dtype=torch.float32, device=self._comm.device)
        for index, info in enumerate(used):
            if info in mine:
                norms[index] = torch.linalg.vector_norm(mine[info])
        self._comm.allreduce_(norms)
        return {
            info: norm.to(self.tensors[info].device).view(self.tensors[info].shape)
            for info, norm in zip(used, norms, strict=True)
            if info not in mine
        }

    @contextlib.contextmanager
    def _full_weights(self, call: str) -> Iterator[bool]:
        """Yields whether this rank is to call the optimizer."""
        comm, masters, owners = self._comm, self.model.engine.masters, self._owners
        self._has_state = True
        with comm.inside(call), self.on_shards():
            for info, full in owners.gather({info: masters[info].data for info in owners.owner_of}).items():
                self.tensors[info].data = full
            self._are_full = True
            try:
                yield self._coupling != Coupling.ALL or comm.rank == 0
                owners.scatter({info: self.tensors[info].data for info in owners.mine})
            finally:
                self._are_full = False
                for info in owners.mine:
                    self.tensors[info].data = self._layouts[info].data
        if self._coupling == Coupling.ALL:
            self._follow_rank_0()

    def _follow_rank_0(self) -> None:
        """Such an optimizer keeps its statistics among its settings."""
        groups = self.optimizer.param_groups
        own = [{key: value for key, value in group.items() if key not in NOT_SETTINGS} for group in groups]
        for group, settings in zip(groups, self._comm.broadcast_object(to_device(own, CPU)), strict=True):
            group.update(settings if self._comm.rank else {})

    def _change_mode(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_in_mode = all(group.get("train_mode", ...) == MODES[name] for group in self.optimizer.param_groups)
        if self._are_full or (is_in_mode and not args and not kwargs):
            return method(*args, **kwargs)
        self.model.require_writable()
        self._comm.roll_call(f"optimizer.{name}")
        with self.model.unguarded(), self._full_weights(f"optimizer.{name}") as takes_part:
            result = method(*args, **kwargs) if takes_part else None
        self.model.publish_update()
        return result
