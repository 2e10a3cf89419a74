"""State that modules keep through state-dict hooks, or their own `state_dict` or `_save_to_state_dict`.

Their code runs with meta tensors in place of the parameters, which may be shards. So whatever it makes of the weights
is a meta tensor too, and the rest is its own state.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from lockstep.checkpointing.format import values
from lockstep.errors import warn
from lockstep.internals.bitsandbytes import is_four_bit
from lockstep.internals.state_dicts import builds_own_state_dict, persistent_buffers, without_weights
from lockstep.internals.torch import plain_name, plain_prefix
from lockstep.pytree import tensors_in


class HookedState:
    def __init__(self, model: nn.Module, blank: Callable[[torch.Tensor], nn.Parameter]) -> None:
        self._blank = blank
        self._owners = dict(_outermost_owners(model, ""))

    def covers(self, key: str) -> bool:
        return key.startswith(tuple(self._owners)) and key.rpartition(".")[2] != "_extra_state"

    def collect(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for prefix, module in self._owners.items():
            try:
                with without_weights(module, self._blank):
                    own = _own_entries(module, type(module).state_dict(module))
                values.encode(own, "its state")
            except Exception as error:
                warn(
                    f"{type(module).__name__} builds its own state dict, from the values of its weights or with what a "
                    f"checkpoint can't hold ({error}). So only its parameters, buffers and get_extra_state() are saved "
                    "and exported. Return any other state from get_extra_state()."
                )
                continue
            state |= {prefix + plain_name(key): value for key, value in own.items()}
        return state

    def load(self, state: Mapping[str, Any]) -> None:
        for prefix, module in self._owners.items():
            own = {
                k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix) and self.covers(k)
            }
            if own:
                with without_weights(module, self._blank):
                    full = type(module).state_dict(module)
                    for key in _own_entries(module, full):
                        del full[key]
                    full.update(own)
                    type(module).load_state_dict(module, full, strict=False)


def _outermost_owners(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    if builds_own_state_dict(module) and not is_four_bit(module):
        yield plain_prefix(path), module
    else:
        for name, child in module.named_children():
            yield from _outermost_owners(child, f"{path}.{name}")


def _own_entries(module: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    named = [*module.named_parameters(remove_duplicate=False), *persistent_buffers(module)]
    ordinary = {plain_name(name) for name, _ in named}
    return {
        key: value
        for key, value in state.items()
        if plain_name(key) not in ordinary
        and not key.endswith("_extra_state")
        and not any(tensor.is_meta for tensor in tensors_in(value))
    }
