"""A model and its optimizer under the names that they would have with no wrapper around any block."""

import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from lockstep.checkpointing.live import LiveModel, LiveOptimizer
from lockstep.errors import LockstepWarning, abridge
from lockstep.internals.dcp import WRAPPER_ATTRIBUTES, writes_own_state_dict
from lockstep.shards import Shard

T = TypeVar("T")


def plain_name(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in WRAPPER_ATTRIBUTES)


def with_plain_keys(mapping: Mapping[str, T]) -> dict[str, T]:
    return {plain_name(key): value for key, value in mapping.items()}


def plain_model(model: LiveModel) -> LiveModel:
    if custom := {type(each).__name__ for each in model.module.modules() if writes_own_state_dict(each)}:
        warnings.warn(
            f"{abridge(sorted(custom))} builds its own state dict, but only its parameters, buffers and "
            "get_extra_state() are saved and exported. Return any other state from get_extra_state().",
            LockstepWarning,
            stacklevel=4,
        )
    return _PlainModel(model) if _has_wrappers(model) else model


def plain_optimizer(optimizer: LiveOptimizer) -> LiveOptimizer:
    return _PlainOptimizer(optimizer) if _has_wrappers(optimizer.model) else optimizer


def _has_wrappers(model: LiveModel) -> bool:
    return any(plain_name(key) != key for key in model.arrival_dtypes)


class _PlainModel:
    def __init__(self, inner: LiveModel) -> None:
        self._inner = inner
        self.module = inner.module
        aliases = {plain_name(alias): plain_name(key) for alias, key in inner.aliases.items()}
        self.aliases = {alias: key for alias, key in aliases.items() if alias != key}
        self.arrival_dtypes = with_plain_keys(inner.arrival_dtypes)
        self.buffer_names = frozenset(map(plain_name, inner.buffer_names))

    def shards(self) -> dict[str, Shard]:
        return with_plain_keys(self._inner.shards())

    def extra_state(self) -> dict[str, Any]:
        return with_plain_keys(self._inner.extra_state())

    def load_extra_state(self, state: dict[str, Any]) -> None:
        self._inner.load_extra_state({key: state[plain_name(key)] for key in self._inner.extra_state()})

    def publish(self) -> None:
        self._inner.publish()


class _PlainOptimizer:
    def __init__(self, inner: LiveOptimizer) -> None:
        self._inner = inner
        self.algorithm = inner.algorithm
        self.model: LiveModel = _PlainModel(inner.model)
        self._names = {plain_name(name): name for name in inner.model.arrival_dtypes}

    def groups(self) -> list[dict[str, Any]]:
        return [group | {"params": list(map(plain_name, group["params"]))} for group in self._inner.groups()]

    def state(self) -> dict[str, dict[str, Any]]:
        return with_plain_keys(self._inner.state())

    def allocate(self, parameter: str, key: str, dtype: torch.dtype) -> Shard:
        return self._inner.allocate(self._names[parameter], key, dtype)

    def install(self, groups: list[dict[str, Any]], state: dict[str, dict[str, Any]]) -> None:
        self._inner.install(
            [group | {"params": [self._names[name] for name in group["params"]]} for group in groups],
            {self._names[name]: values for name, values in state.items()},
        )
