"""The user's own optimizer, set to work on this rank's part of the master weights."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep.data.batches import map_tensors
from lockstep.errors import ConfigError, LockstepError, abridge
from lockstep.shards import Shard
from lockstep.strategies.backends.base import Backend, Plan
from lockstep.strategies.models.prepared import PreparedModel
from lockstep.strategies.models.slots import Slot
from lockstep.strategies.optimizers import kernels
from lockstep.strategies.optimizers.elementwise import require_elementwise, require_no_closure

# A parameter with no dimensions has the shape of a counter, so only the name tells its state from one.
COUNTERS = ("step", "mu_product", "eta", "mu")
NOT_SETTINGS = ("params", "param_names", *kernels.KERNEL_KEYS)


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def check_optimizer(optimizer: Optimizer, plan: Plan, backend: Backend) -> None:
    own = {id(slot.parameter) for slot in plan.slots}
    if strangers := [tuple(p.shape) for p in parameters_of(optimizer) if id(p) not in own]:
        raise ConfigError(
            f"The optimizer holds tensors that are not parameters of this model (shapes {abridge(strangers)}). "
            "Give each model its own optimizer, or put everything that one optimizer trains into one module, "
            "such as an nn.ModuleDict, and prepare that."
        )
    if not plan.trained:
        raise ConfigError("None of the optimizer's parameters requires a gradient. Use prepare_eval(model).")
    require_no_closure(optimizer)
    if backend.shards_optimizer:
        require_elementwise(optimizer, backend.team.device)
    _host_adam(optimizer, backend)


def _host_adam(optimizer: Optimizer, backend: Backend) -> Any:
    """Raises where the kernel is needed and can't be compiled."""
    if not backend.uses_host_adam:
        return None
    from lockstep.strategies.optimizers import host_adam

    return host_adam.HostAdam() if host_adam.can_take_over(optimizer) else None


def describe_optimizer(optimizer: Optimizer) -> dict[str, str]:
    """What must be equal on all ranks."""
    facts = {"optimizer": type(optimizer).__name__}
    for index, group in enumerate(optimizer.param_groups):
        facts[f"size of optimizer group {index}"] = str(len(group["params"]))
        for key, value in group.items():
            if key not in NOT_SETTINGS and isinstance(value, int | float | str | tuple):
                facts[f"{key} of optimizer group {index}"] = repr(value)
    return facts


class PreparedOptimizer:
    def __init__(self, optimizer: Optimizer, model: PreparedModel, backend: Backend) -> None:
        self.optimizer = optimizer
        self.model = model
        self.algorithm = kernels.algorithm_name(optimizer)
        self.is_sharded = is_sharded = backend.shards_optimizer
        self._masters = model.engine.masters
        self._slots_by_name = {slot.name: slot for slot in model.slots}
        slots = {id(slot.given): slot for slot in model.slots}
        self._members = [[slots[id(p)] for p in group["params"]] for group in optimizer.param_groups]
        self._frozen = [slot for members in self._members for slot in members if not slot.is_trained]
        earlier = {slots[id(parameter)]: state for parameter, state in optimizer.state.items()}
        # What the optimizer steps: the parameter itself, or this rank's piece of its master.
        self.tensors: dict[Slot, torch.Tensor] = {}
        for group, members in zip(optimizer.param_groups, self._members, strict=True):
            for slot in members:
                piece = self._masters[slot].data
                self.tensors[slot] = nn.Parameter(piece, slot.is_trained) if is_sharded else slot.parameter
            group["params"][:] = [self.tensors[slot] for slot in members]
        self._trained = [self.tensors[slot] for slot in model.trained]
        self._host_adam = _host_adam(optimizer, backend)
        if self._host_adam is None:
            kernels.choose_kernel(optimizer, self._trained)
        self._set_state({slot: self._cut_state(slot, state) for slot, state in earlier.items()})
        self._guard = optimizer.register_load_state_dict_pre_hook(self._check_loaded_shapes)

    def require_unchanged(self) -> None:
        sizes = [len(group["params"]) for group in self.optimizer.param_groups]
        thawed = [slot.name for slot in self._frozen if slot.current().requires_grad]
        if thawed or sizes != [len(members) for members in self._members]:
            raise LockstepError(
                f"Parameters were {f'unfrozen ({abridge(thawed)})' if thawed else 'added to the optimizer'} "
                "after prepare, and have no master weights. Prepare the model with all that will ever be "
                "trained, and then freeze what should wait with requires_grad_(False)."
            )

    def step(self, gradients: list[torch.Tensor | None], factor: float) -> None:
        """Step on `gradients` times `factor`. A parameter whose gradient is None is left alone."""
        for tensor, gradient in zip(self._trained, gradients, strict=True):
            if tensor.grad is not gradient:
                tensor.grad = gradient
        if self._host_adam is None:
            kernels.run_step(self.optimizer, [g for g in gradients if g is not None], factor)
        else:
            self._host_adam.step(self.optimizer, factor)
        for tensor in self._trained if self.is_sharded else []:
            tensor.grad = None

    def release(self) -> None:
        self._guard.remove()

    def _is_elementwise(self, key: str, value: Any, shape: tuple[int, ...]) -> bool:
        return (
            isinstance(value, torch.Tensor) and value.shape == shape and (bool(shape) or key not in COUNTERS)
        )

    def _cut_state(self, slot: Slot, state: dict[str, Any]) -> dict[str, Any]:
        """The state that an optimizer had for a whole parameter, for this rank's piece of it."""
        state = dict(state)
        for key, value in state.items():
            if self._is_elementwise(key, value, slot.shape):
                master = self._masters[slot]
                dtype = slot.master_dtype if value.is_floating_point() else value.dtype
                state[key] = master.like(torch.empty_like(master.data, dtype=dtype))
                state[key].fill_from(value)
        return state

    def _set_state(self, state: dict[Slot, dict[str, Any]]) -> None:
        self.optimizer.state.clear()
        for group, members in zip(self.optimizer.param_groups, self._members, strict=True):
            for slot in members:
                tensor = self.tensors[slot]
                for key, value in state.get(slot, {}).items():
                    if isinstance(value, Shard):
                        value = value.data
                    elif key == "step":
                        value = kernels.step_counter(self.optimizer, group, tensor, value)
                    elif key != "mu_product" or group.get("capturable"):
                        value = map_tensors(lambda part: part.to(tensor.device), value)  # noqa: B023
                    self.optimizer.state[tensor][key] = value

    def _check_loaded_shapes(self, optimizer: Optimizer, loaded: dict[str, Any]) -> None:
        indices = [index for group in loaded["param_groups"] for index in group["params"]]
        for index, tensor in zip(indices, parameters_of(optimizer) if self.is_sharded else [], strict=False):
            for value in loaded["state"].get(index, {}).values():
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
            | {"params": [slot.name for slot in members]}
            for group, members in zip(self.optimizer.param_groups, self._members, strict=True)
        ]

    def state(self) -> dict[str, dict[str, Any]]:
        return {
            slot.name: {
                key: self._masters[slot].like(value)
                if self._is_elementwise(key, value, tensor.shape)
                else value
                for key, value in self.optimizer.state[tensor].items()
            }
            for slot, tensor in self.tensors.items()
            if self.optimizer.state.get(tensor)
        }

    def allocate(self, parameter: str, key: str, dtype: torch.dtype) -> Shard:
        """State that is already on the GPU is replaced by way of the host, so that it is never there twice."""
        slot = self._slots_by_name[parameter]
        master = self._masters[slot]
        device = "cpu" if self._state_on_gpu(slot, key, dtype) is not None else master.data.device
        return master.like(torch.empty_like(master.data, dtype=dtype, device=device))

    def install(self, groups: list[dict[str, Any]], state: dict[str, dict[str, Any]]) -> None:
        for group, settings in zip(self.optimizer.param_groups, groups, strict=True):
            group.update({key: value for key, value in settings.items() if key not in NOT_SETTINGS})
        by_slot = {self._slots_by_name[name]: dict(values) for name, values in state.items()}
        for slot, values in by_slot.items():
            for key, value in values.items():
                live = self._state_on_gpu(slot, key, value.data.dtype) if isinstance(value, Shard) else None
                if live is not None:
                    values[key] = value.like(live.copy_(value.data))
        self._set_state(by_slot)

    def _state_on_gpu(self, slot: Slot, key: str, dtype: torch.dtype) -> torch.Tensor | None:
        live = self.optimizer.state.get(self.tensors[slot], {}).get(key)
        fits = self._is_elementwise(key, live, self.tensors[slot].shape) and live.dtype == dtype
        return live if fits and live.is_cuda else None
