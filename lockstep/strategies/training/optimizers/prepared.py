"""The user's own optimizer, set to work on this rank's shard of the master weights."""

import contextlib
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lockstep.errors import LockstepError, abridge
from lockstep.models.parameters import ParamInfo
from lockstep.pytree import map_tensors, tensors_in
from lockstep.shards import Shard
from lockstep.strategies.backends.base import Backend
from lockstep.strategies.guards.state_dicts import host_values
from lockstep.strategies.training.model import PreparedModel
from lockstep.strategies.training.optimizers import kernels
from lockstep.strategies.training.optimizers.elementwise import class_label, wrapped_optimizers
from lockstep.strategies.training.optimizers.state_view import Elementwise, ParamState, StateView
from lockstep.strategies.training.optimizers.subclass_state import flatten_subclass, unflatten_subclass

# A parameter with no dimensions has the shape of a counter, so only the name tells its state from one.
COUNTERS = ("step", "mu_product", "eta", "mu")
NOT_SETTINGS = ("params", "param_names", *kernels.KERNEL_KEYS)


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def host_adam_for(optimizer: Optimizer, backend: Backend) -> Any:
    """Raises where the kernel is needed and can't be compiled."""
    if not backend.uses_host_adam:
        return None
    from lockstep.strategies.training.optimizers import host_adam

    return host_adam.HostAdam() if host_adam.can_take_over(optimizer) else None


class PreparedOptimizer:
    # Whether a step leaves the engine's gradients unscaled and clipped.
    scales_in_place = True

    def __init__(self, optimizer: Optimizer, model: PreparedModel, backend: Backend, index: int = 0) -> None:
        self.optimizer = optimizer
        self.model = model
        self.members = [self]
        self.algorithm = kernels.algorithm_name(optimizer)
        self.is_sharded = backend.shards_optimizer
        # In a checkpoint, it stands for a parameter's name where state belongs to none.
        self.global_key = f".optimizer{index}"
        self._params_by_name = {info.name: info for info in model.params}
        self._grouped = [
            list(filter(None, map(model.find_param, g["params"]))) for g in optimizer.param_groups
        ]
        self._group_number = {info: number for number, infos in enumerate(self._grouped) for info in infos}
        # Where each of its parameters is among the model's trained ones.
        self._places = {info: place for place, info in enumerate(model.trained) if info in self._group_number}
        self.chain = wrapped_optimizers(optimizer)
        # By the prefix of its keys in a checkpoint: each optimizer of a wrapper that has a state of its own.
        distinct = {id(each.state): each for each in reversed(self.chain)}
        owners = [each for each in self.chain if each in distinct.values()]
        self.state_owners = {f"inner{depth}." if depth else "": owner for depth, owner in enumerate(owners)}
        earlier = {info: state for info in self._group_number if (state := self._state_of(info.given))}
        for owner in owners:
            for info in self._group_number:
                owner.state.pop(info.given, None)
        for group in optimizer.param_groups:
            # A deferred parameter has been replaced by a real one.
            group["params"][:] = [
                found.parameter if (found := model.find_param(p)) else p for p in group["params"]
            ]
        self._members = self._current_members()
        # The full state of frozen parameters that no rank steps or owns, until they are unfrozen.
        self.idle_state: dict[ParamInfo, dict[str, Any]] = {}
        # State that the user has put in with another shape than its parameter's, which is no shard whatever its shape.
        self._uncut = WeakIdKeyDictionary()
        self._layouts = {info: self._layout_of(info) for info in self._group_number}
        self.tensors = {info: self._tensor_for(info) for info in self._group_number}
        self._trained = [self.tensors[info] for info in self._places]
        self._can_fuse = class_label(optimizer) in kernels.FUSED_ON
        self._host_adam = host_adam_for(optimizer, backend)
        is_dense = not any(info.is_sparse for info in self._places)
        self.has_chosen_kernel = (
            self._host_adam is None and is_dense and kernels.choose_kernel(optimizer, self._trained)
        )
        self.view = StateView(self, model.guard.requests, index) if self.is_sharded else None
        with self.on_shards():
            self._take_over(earlier)
        model.patches.on_undo(self._drop_shards)

    def _drop_shards(self) -> None:
        """A checkpoint handle may keep this object alive for a while."""
        self._layouts, self._trained, self.view = {}, [], None
        self.tensors = {info: info.parameter for info in self.tensors}

    def is_idle(self, info: ParamInfo) -> bool:
        """Whether its state belongs in `idle_state`."""
        return False

    def on_shards(self) -> contextlib.AbstractContextManager[None]:
        """Inside, the optimizer holds what it steps in place of the model's parameters."""
        return self.view.on_shards() if self.view else contextlib.nullcontext()

    def _layout_of(self, info: ParamInfo) -> Shard:
        """The elements of a parameter that this rank steps, if it `holds` any."""
        return self.model.engine.masters[info]

    def _tensor_for(self, info: ParamInfo) -> torch.Tensor:
        """What the optimizer steps: the parameter itself, or this rank's shard of its master weights."""
        return (
            nn.Parameter(self._layouts[info].data.detach(), info.is_trained)
            if self.is_sharded
            else info.parameter
        )

    def _take_over(self, earlier: dict[ParamInfo, dict[str, Any]]) -> None:
        # One at a time, so that the device never holds all of it twice.
        for info in [info for info in earlier if self.holds(info.name)]:
            self._put_state(info, earlier.pop(info))

    def _current_members(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self.optimizer.param_groups]

    def has_new_groups(self) -> bool:
        return self._current_members() != self._members

    def require_gradients_were_computed(self) -> None:
        if self.has_new_groups():
            held = set(map(id, parameters_of(self.optimizer)))
            if late := sorted(
                info.name for info in self.model.denied_gradients if id(info.parameter) in held
            ):
                raise LockstepError(
                    f"Parameters were added to the optimizer in the middle of an update ({abridge(late)}), which has "
                    "computed no gradients for them. Add them between step and the next forward pass."
                )

    def settings(self) -> dict[str, Any]:
        """The numbers that steer a step, such as each group's learning rate."""
        return {
            f"{key} of optimizer group {index}": value
            for index, group in enumerate(self.optimizer.param_groups)
            for key, value in group.items()
            if isinstance(value, int | float)
            or (isinstance(value, torch.Tensor) and value.numel() == 1)
            or (key == "betas" and not torch.is_tensor(value[0]))
        }

    def step(self, gradients: list[torch.Tensor | None], factor: float) -> None:
        """Step on `gradients` times `factor`. A parameter whose gradient is None is left alone."""
        with self.on_shards():
            self._step_on([gradients[place] for place in self._places.values()], factor)

    def _step_on(self, gradients: list[torch.Tensor | None], factor: float) -> None:
        for tensor, gradient in zip(self._trained, gradients, strict=True):
            if tensor.grad is not gradient:
                tensor.grad = gradient
        if self._host_adam is None:
            kernels.run_kernel(
                self.optimizer, [g for g in gradients if g is not None], factor, self._can_fuse
            )
        else:
            self._host_adam.step(self.optimizer, factor)
        if self.is_sharded:
            for tensor in self._trained:
                tensor.grad = None

    def state_tensors(self) -> list[torch.Tensor]:
        """The live tensors of this rank's state."""
        states = [state for owner in self.state_owners.values() for state in owner.state.values()]
        local = [state.local if isinstance(state, ParamState) else state for state in states]
        return list(tensors_in([local, self.idle_state]))

    def _state_of(self, tensor: torch.Tensor) -> dict[str, Any]:
        return {
            f"{prefix}{key}" if prefix else key: value
            for prefix, owner in self.state_owners.items()
            for key, value in owner.state.get(tensor, {}).items()
        }

    def _global_state(self) -> dict[str, Any]:
        return {
            f"{prefix}{key}": value
            for prefix, owner in self.state_owners.items()
            for key, value in owner.state.items()
            if isinstance(key, str)
        }

    def _state_owner_of(self, key: str) -> tuple[Any, str]:
        prefix = next(prefix for prefix in reversed(self.state_owners) if str(key).startswith(prefix))
        return self.state_owners[prefix], key.removeprefix(prefix) if prefix else key

    def _is_elementwise(self, key: str, value: Any, shape: tuple[int, ...]) -> bool:
        is_counter = not shape and self._state_owner_of(key)[1] in COUNTERS
        is_shaped = type(value) in (torch.Tensor, nn.Parameter) and value.shape == shape
        return is_shaped and not is_counter and value not in self._uncut

    def cut(self, info: ParamInfo, key: str, value: Any) -> Any:
        """This rank's shard of state that has the parameter's shape. Other values are returned as they are."""
        value = host_values(value)
        if not self._is_elementwise(key, value, info.shape):
            return value
        layout = self._layouts[info]
        dtype = info.master_dtype if value.is_floating_point() else value.dtype
        shard = layout.like(torch.empty_like(layout.data, dtype=dtype))
        shard.fill_from(value.to_dense())
        return shard

    def _put_state(self, info: ParamInfo, state: dict[str, Any]) -> None:
        tensor = self.tensors[info]
        for owner in self.state_owners.values():
            owner.state.pop(tensor, None)
        for saved_key, value in state.items():
            owner, key = self._state_owner_of(saved_key)
            owner.state[tensor][key] = self._as_kept(info, owner, key, self.cut(info, saved_key, value))

    def _as_kept(self, info: ParamInfo, owner: Optimizer, key: str, value: Any) -> Any:
        tensor, group = self.tensors[info], self.optimizer.param_groups[self._group_number[info]]
        if isinstance(value, Shard):
            return value.data
        if key == "step":
            return kernels.step_counter(owner, group, tensor, value)
        if key == "mu_product" and not group.get("capturable"):
            return value
        return unflatten_subclass(map_tensors(lambda part: part.to(tensor.device), value))

    # What the user sees of sharded state: see `LocalState`.

    def outline(self, info: ParamInfo, prefix: str, local: dict[str, Any]) -> dict[str, Any]:
        shape = self.tensors[info].shape
        return {
            key: Elementwise(value.dtype) if self._is_elementwise(key, value, shape) else value
            for key, value in local.items()
        }

    def shard_of(self, info: ParamInfo, value: Any, dtype: torch.dtype) -> Shard:
        return self._layouts[info].like(value)

    def put_value(self, info: ParamInfo, prefix: str, local: dict[str, Any], key: str, value: Any) -> None:
        own = self.cut(info, key, value)
        local[key] = self._as_kept(info, self.state_owners[prefix], key, own)
        if torch.is_tensor(own) and own.ndim:
            self._uncut[local[key]] = True

    def drop_value(self, info: ParamInfo, prefix: str, local: dict[str, Any], key: str) -> None:
        del local[key]

    def may_have_state_elsewhere(self, info: ParamInfo) -> bool:
        return False

    # What a checkpoint needs: see `LiveOptimizer`.

    def groups(self) -> list[dict[str, Any]]:
        return [
            {key: value for key, value in group.items() if key not in NOT_SETTINGS}
            | {"params": [info.name for info in members]}
            for group, members in zip(self.optimizer.param_groups, self._grouped, strict=True)
        ]

    def state(self) -> dict[str, dict[str, Any]]:
        with self.on_shards():
            return self._state()

    def _state(self) -> dict[str, dict[str, Any]]:
        states = {
            info.name: {
                # SGD's momentum of a sparse gradient is sparse, and works as well when it is dense.
                key: self._layouts[info].like(value.to_dense())
                if self._is_elementwise(key, value, tensor.shape)
                else flatten_subclass(value)
                for key, value in self._state_of(tensor).items()
            }
            for info, tensor in self.tensors.items()
            if self.holds(info.name)
        }
        return {
            name: state for name, state in (states | {self.global_key: self._global_state()}).items() if state
        }

    def holds(self, parameter: str) -> bool:
        return True

    def owners(self) -> dict[str, int]:
        return {}

    def allocate(self, parameter: str, key: str, dtype: torch.dtype) -> Shard:
        """State that is already on the GPU is replaced by way of the host, so that it is never there twice."""
        info = self._params_by_name[parameter]
        layout = self._layouts[info]
        device = "cpu" if self._state_on_gpu(info, key, dtype) is not None else layout.data.device
        return layout.like(torch.empty_like(layout.data, dtype=dtype, device=device))

    def install(self, groups: list[dict[str, Any]], state: dict[str, dict[str, Any]]) -> None:
        with self.on_shards():
            self._install(groups, state)

    def _install(self, groups: list[dict[str, Any]], state: dict[str, dict[str, Any]]) -> None:
        for group, settings in zip(self.optimizer.param_groups, groups, strict=True):
            group.update({key: value for key, value in settings.items() if key not in NOT_SETTINGS})
        for info in (info for info in self.tensors if self.holds(info.name)):
            values = dict(state.get(info.name, {}))
            for key, value in values.items():
                live = self._state_on_gpu(info, key, value.data.dtype) if isinstance(value, Shard) else None
                if live is not None:
                    values[key] = value.like(live.copy_(value.data))
            self._put_state(info, values)
        for saved_key, value in state.get(self.global_key, {}).items():
            owner, key = self._state_owner_of(saved_key)
            owner.state[key] = value

    def _state_on_gpu(self, info: ParamInfo, key: str, dtype: torch.dtype) -> torch.Tensor | None:
        owner, own_key = self._state_owner_of(key)
        prefix = str(key).removesuffix(str(own_key))
        own = self.view.local_state(prefix, info) if self.view else owner.state.get(info.parameter, {})
        live: Any = own.get(own_key)
        fits = self._is_elementwise(key, live, self.tensors[info].shape) and live.dtype == dtype
        return live if fits and live.is_cuda and not live.is_sparse else None
