"""Making an ordinary model out of a prepared one, which may be sharded and is full of hooks."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lockstep.internals.torch import is_hook_table, own_buffers
from lockstep.models.parameters import ParamInfo
from lockstep.patches import PatchedMethod


def _inventory(module: nn.Module) -> set[Any]:
    """The module's attributes, and each of its hooks as (table, key)."""
    hooks = {
        (name, key) for name, table in vars(module).items() if is_hook_table(name) for key in table or ()
    }
    return {*vars(module), *hooks}


class _DetachedCopies(TorchFunctionMode):
    """A module may keep tensors from its last forward pass, on the device and refused by `deepcopy`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return args[0].detach().to("cpu", copy=True)
        return func(*args, **kwargs or {})


class PlainModelBuilder:
    """Records what `prepare` adds to each module, so that a copy can leave it out."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.classes = {module: type(module) for module in model.modules()}
        self._added = {module: _inventory(module) for module in self.classes}

    def note_additions(self) -> None:
        self._added = {module: _inventory(module) - before for module, before in self._added.items()}

    def build(
        self, params: list[ParamInfo], weights: Mapping[str, torch.Tensor], part: nn.Module | None = None
    ) -> nn.Module:
        """The model, or a `part` of it, with `weights` by name. All else goes to where those are."""
        part = self._model if part is None else part
        modules = list(self.classes if part is self._model else part.modules())
        device = next((weight.device for weight in weights.values()), torch.device("cpu"))
        memo: dict[int, Any] = {id(module): object.__new__(self.classes[module]) for module in modules}
        for info in params:
            if name := next((name for name in info.names if name in weights), None):
                full = nn.Parameter(weights[name], requires_grad=info.is_trained)
                memo[id(info.parameter)] = full
        for module in modules:
            memo |= {
                id(buffer): buffer.detach().to(device, copy=True) for buffer in own_buffers(module).values()
            }
        # A part may refer to modules elsewhere, which are not to be copied.
        memo = {id(module): module for module in self.classes} | memo
        with _DetachedCopies():
            states = {module: copy.deepcopy(self.own_state(module), memo) for module in modules}
        for module, state in states.items():
            vars(memo[id(module)]).update(state)
            if isinstance(module, nn.RNNBase):
                # This makes it list its weights anew.
                memo[id(module)].cpu()
        return memo[id(part)]

    def own_state(self, module: nn.Module) -> dict[str, Any]:
        added = self._added[module]
        state = {name: value for name, value in vars(module).items() if name not in added}
        for name, value in state.items():
            if is_hook_table(name) and isinstance(value, dict):
                state[name] = type(value)(
                    (key, hook) for key, hook in value.items() if (name, key) not in added
                )
            elif isinstance(value, PatchedMethod):
                state[name] = copy.copy(value)
            elif isinstance(module, nn.RNNBase) and isinstance(value, list):
                # Its second list of weights may hold all-gathered ones, whose memory has been freed.
                state[name] = [None if isinstance(item, torch.Tensor) else item for item in value]
        return state
