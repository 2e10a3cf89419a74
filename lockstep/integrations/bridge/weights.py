"""`state_dict`, `load_state_dict` and `save_pretrained` of a model whose parameters are not its master weights."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lockstep.internals.torch import incompatible_keys
from lockstep.patches import Patches

SAVERS = ("save_pretrained", "save_lora_adapter")


def with_own_storage(state: dict[str, Any]) -> dict[str, Any]:
    """Under ZeRO, weights are views of one buffer. A writer would take them for tied, and keep only the first."""
    copies: dict[Any, torch.Tensor] = {}
    for key, value in state.items():
        if type(value) is torch.Tensor and value.untyped_storage().nbytes() > value.nbytes:
            place = (value.data_ptr(), value.shape, value.stride())
            if place not in copies:
                copies[place] = value.to("cpu", copy=True)
            state[key] = copies[place]
    return state


class FullStateDict:
    """`fetch` returns the model's whole state dict on the coordinator, and `store` takes one from there."""

    def __init__(
        self,
        module: nn.Module,
        patches: Patches,
        fetch: Callable[[], dict[str, Any]],
        store: Callable[[Any, bool], list[str]],
    ) -> None:
        self._fetch, self._store = fetch, store
        self._fetched: dict[str, Any] | None = None
        patches.replace(module, "state_dict", self._state_dict)
        patches.replace(module, "load_state_dict", self._load_state_dict)
        for name in SAVERS:
            if hasattr(type(module), name):
                patches.replace(
                    module, name, functools.partial(self._save, getattr(type(module), name), module)
                )

    def _state_dict(self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        weights = self._fetch() if self._fetched is None else self._fetched
        destination = collections.OrderedDict() if destination is None else destination
        destination.update({prefix + key: value for key, value in weights.items()})
        return destination

    def _load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        keys = self._store(state_dict, strict)
        return incompatible_keys(
            [key for key in keys if key not in state_dict], [key for key in state_dict if key not in keys]
        )

    def _save(self, method: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._fetched = self._fetch() if kwargs.get("state_dict") is None else kwargs["state_dict"]
        try:
            return method(module, *args, **kwargs) if self._fetched else None
        finally:
            self._fetched = None
