"""The user's own optimizer, set to work on this rank's shard of the master weights."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep.errors import LockstepError, abridge
from lockstep.internals.torch import outside_subclasses, scale_all
from lockstep.models.parameters import ParamInfo
from lockstep.pytree import map_tensors
from lockstep.shards import Shard
from lockstep.strategies.backends.base import Backend
from lockstep.strategies.training.model import PreparedModel
from lockstep.strategies.training.optimizers import kernels
from lockstep.strategies.training.optimizers.elementwise import class_label, wrapped_optimizers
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
    def __init__(self, optimizer: Optimizer, model: PreparedModel, backend: Backend, index: int = 0) -> None:
        self.optimizer = optimizer
        self.model = model
        self.members = [self]
        self.algorithm = kernels.algorithm_name(optimizer)
        self.is_sharded = is_sharded = backend.shards_optimizer
        # In a checkpoint, it stands for a parameter's name where state belongs to none.
        self.global_key = f".optimizer{index}"
        self._params_by_name = {info.name: info for info in model.params}
        params = {id(info.given): info for info in model.params}
        self._grouped = [[params[id(p)] for p in group["params"]] for group in optimizer.param_groups]
        self._group_number = {info: number for number, infos in enumerate(self._grouped) for info in infos}
        self._frozen = [info for info in self._group_number if not info.is_trained]
        # Where each of its parameters is among the model's trained ones.
        self._places = {info: place for place, info in enumerate(model.trained) if info in self._group_number}
        self.chain = wrapped_optimizers(optimizer)
        # By the prefix of its keys in a checkpoint: each optimizer of a wrapper that has a state of its own.
        distinct = {id(each.state): each for each in reversed(self.chain)}
        state_owners = [each for each in self.chain if each in distinct.values()]
        self._state_owners = {
            f"inner{depth}." if depth else "": owner for depth, owner in enumerate(state_owners)
        }
        earlier = {info: state for info in self._group_number if (state := self._state_of(info.given))}
        self._layouts = {info: self._layout_of(info) for info in self._group_number}
        self.tensors = {info: self._tensor_for(info) for info in self._group_number}
        for group, infos in zip(optimizer.param_groups, self._grouped, strict=True):
            group["params"][:] = [self.tensors[info] for info in infos]
        self._trained = [self.tensors[info] for info in self._places]
        self._can_fuse = class_label(optimizer) in kernels.FUSED_ON
        self._host_adam = host_adam_for(optimizer, backend)
        if self._host_adam is None and not any(info.is_sparse for info in self._places):
            kernels.choose_kernel(optimizer, self._trained)
        self._take_over(earlier)
        model.patches.add_hook(self.chain[-1].register_load_state_dict_pre_hook(self._check_loaded_shapes))
        if is_sharded:
            # These never have a `.grad` that the user could clip.
            shards = {info: [tensor] for info, tensor in self.tensors.items()}
            model.traps.append(model.guard.trap(shards, are_optimizers=True))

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
        for owner in self._state_owners.values():
            for info in self.tensors:
                owner.state.pop(info.given, None)
        for info, state in earlier.items():
            if self.holds(info.name):
                self._put_state(info, self._cut_state(info, state))

    def require_unchanged(self) -> None:
        sizes = [len(group["params"]) for group in self.optimizer.param_groups]
        with outside_subclasses():
            thawed = [info.name for info in self._frozen if info.current().requires_grad]
        if thawed or sizes != [len(members) for members in self._grouped]:
            raise LockstepError(
                f"Parameters were {f'unfrozen ({abridge(thawed)})' if thawed else 'added to the optimizer'} "
                "after prepare, and have no master weights. Prepare the model with all that will ever be "
                "trained, and then freeze what should wait with requires_grad_(False)."
            )

    def switched_off(self) -> set[int]:
        """Of the trained parameters, those whose tensor in `param_groups` has been told to require no gradient."""
        with outside_subclasses():
            return {place for info, place in self._places.items() if not self.tensors[info].requires_grad}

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
        self._step_on([gradients[place] for place in self._places.values()], factor)

    def _step_on(self, gradients: list[torch.Tensor | None], factor: float) -> None:
        for tensor, gradient in zip(self._trained, gradients, strict=True):
            if tensor.grad is not gradient:
                tensor.grad = gradient
        if self._host_adam is None:
            _run_kernel(self.optimizer, [g for g in gradients if g is not None], factor, self._can_fuse)
        else:
            self._host_adam.step(self.optimizer, factor)
        for tensor in self._trained if self.is_sharded else []:
            tensor.grad = None

    def _state_of(self, tensor: torch.Tensor) -> dict[str, Any]:
        return {
            f"{prefix}{key}" if prefix else key: value
            for prefix, owner in self._state_owners.items()
            for key, value in owner.state.get(tensor, {}).items()
        }

    def _global_state(self) -> dict[str, Any]:
        return {
            f"{prefix}{key}": value
            for prefix, owner in self._state_owners.items()
            for key, value in owner.state.items()
            if isinstance(key, str)
        }

    def _state_owner_of(self, key: str) -> tuple[Any, str]:
        prefix = next(prefix for prefix in reversed(self._state_owners) if str(key).startswith(prefix))
        return self._state_owners[prefix], key.removeprefix(prefix) if prefix else key

    def _is_elementwise(self, key: str, value: Any, shape: tuple[int, ...]) -> bool:
        is_counter = not shape and self._state_owner_of(key)[1] in COUNTERS
        return type(value) in (torch.Tensor, nn.Parameter) and value.shape == shape and not is_counter

    def _cut_state(self, info: ParamInfo, state: dict[str, Any]) -> dict[str, Any]:
        """The state that an optimizer had for a whole parameter, for this rank's shard of it."""
        state = dict(state)
        for key, value in state.items():
            if self._is_elementwise(key, value, info.shape):
                layout = self._layouts[info]
                dtype = info.master_dtype if value.is_floating_point() else value.dtype
                state[key] = layout.like(torch.empty_like(layout.data, dtype=dtype))
                state[key].fill_from(value.to_dense())
        return state

    def _put_state(self, info: ParamInfo, state: dict[str, Any]) -> None:
        tensor, group = self.tensors[info], self.optimizer.param_groups[self._group_number[info]]
        for owner in self._state_owners.values():
            owner.state.pop(tensor, None)
        for saved_key, value in state.items():
            owner, key = self._state_owner_of(saved_key)
            if isinstance(value, Shard):
                value = value.data
            elif key == "step":
                value = kernels.step_counter(owner, group, tensor, value)
            elif key != "mu_product" or group.get("capturable"):
                value = unflatten_subclass(map_tensors(lambda part: part.to(tensor.device), value))
            owner.state[tensor][key] = value

    def _check_loaded_shapes(self, optimizer: Optimizer, loaded: dict[str, Any]) -> None:
        indices = [index for group in loaded["param_groups"] for index in group["params"]]
        for index, (info, tensor) in zip(indices, self.tensors.items(), strict=False):
            for value in loaded["state"].get(index, {}).values() if tensor.shape != info.shape else ():
                if isinstance(value, torch.Tensor) and value.ndim and value.shape != tensor.shape:
                    raise LockstepError(
                        "This optimizer holds only this rank's part of the state, so it can't load a whole "
                        "one. Load it before prepare, or use a checkpoint handle."
                    )

    # What a checkpoint needs: see `LiveOptimizer`.

    def groups(self) -> list[dict[str, Any]]:
        self.require_unchanged()
        return [
            {key: value for key, value in group.items() if key not in NOT_SETTINGS}
            | {"params": [info.name for info in members]}
            for group, members in zip(self.optimizer.param_groups, self._grouped, strict=True)
        ]

    def state(self) -> dict[str, dict[str, Any]]:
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
        live: Any = self._state_of(self.tensors[info]).get(key)
        fits = self._is_elementwise(key, live, self.tensors[info].shape) and live.dtype == dtype
        return live if fits and live.is_cuda and not live.is_sparse else None


def _run_kernel(optimizer: Optimizer, gradients: list[torch.Tensor], factor: float, can_fuse: bool) -> None:
    """Step on `gradients` times `factor`, which a fused kernel applies in the same pass over memory."""
    is_fused = can_fuse and all(g.get("fused") for g in optimizer.param_groups)
    if is_fused and isinstance(optimizer, torch.optim.SGD):
        _even_out_momentum(optimizer)
    # The kernel would copy its scale to a second device without waiting for it.
    if factor != 1 and is_fused and factor > 1e-30 and len({gradient.device for gradient in gradients}) == 1:
        vars(optimizer)["grad_scale"] = torch.full(
            (), 1 / factor, dtype=torch.float32, device=gradients[0].device
        )
    elif factor != 1:
        scale_all(gradients, factor)
    try:
        optimizer.step()
    finally:
        vars(optimizer).pop("grad_scale", None)


def _even_out_momentum(optimizer: Optimizer) -> None:
    """Fused SGD can't take a parameter's first step together with another's later one."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group["momentum"] and not group["dampening"] else []:
            if parameter.grad is not None and optimizer.state[parameter].get("momentum_buffer") is None:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
