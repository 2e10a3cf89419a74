"""Routing every call into a prepared model through its engine, with no wrapper around the model."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from lockstep.internals.torch import is_in_backward_pass
from lockstep.overrides import Override, override
from lockstep.strategies.backends.base import Engine
from lockstep.strategies.models.blocks import HOLDERS
from lockstep.strategies.models.precision import autocast, widen


class Entry:
    """Takes the outermost call, be it of the model or of a part such as `model.encoder`."""

    def __init__(self, engine: Engine, compute: torch.dtype, *, shards_weights: bool) -> None:
        self._engine = engine
        self._compute = compute
        self._shards_weights = shards_weights
        self._is_inside = False
        self._called_from_outside: set[Callable[..., Any]] = set()
        self.changes: list[Override] = []
        plan = engine.plan
        blocks = {unit.block for unit in plan.units}
        for module in dict.fromkeys(_down_to_blocks(plan.module, blocks)):
            self.changes.append(override(module, "forward", functools.partial(self._call, module.forward)))
            if inspect.ismethod(generate := getattr(module, "generate", None)):
                self.changes.append(override(module, "generate", functools.partial(self._generate, generate)))

    def add_method(self, module: nn.Module, name: str) -> Override:
        return override(module, name, functools.partial(self._call, getattr(module, name)))

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        was_inside, self._is_inside = self._is_inside, True
        try:
            yield
        finally:
            self._is_inside = was_inside

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return self._call_within(function, args, kwargs)
        self._called_from_outside.add(function)
        team = self._engine.team
        if self._compute == torch.float32:
            args, kwargs = widen((args, kwargs))
        watch = team.inside("a forward pass") if self._shards_weights else contextlib.nullcontext()
        with self.inside(), watch:
            output = self._engine.call(functools.partial(self._compute_with, function), *args, **kwargs)
        return output if self._compute == torch.float32 else widen(output)

    def _call_within(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        is_recomputed = (
            self._compute != torch.float32 and is_in_backward_pass() and function in self._called_from_outside
        )
        if is_recomputed and not torch.is_autocast_enabled(self._engine.team.device.type):
            # The user checkpointed a stretch of code that calls the model.
            return widen(self._compute_with(function, *args, **kwargs))
        return function(*args, **kwargs)

    def _compute_with(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with autocast(self._engine.team.device, self._compute):
            return function(*args, **kwargs)

    def _generate(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Ranks stop after different numbers of tokens, so the passes in between must not communicate."""
        if self._is_inside or not self._shards_weights:
            return self._call(generate, *args, **kwargs)
        team = self._engine.team
        if hasattr(getattr(generate, "__self__", None), "generation_config"):
            # Without room for all weights, transformers keeps finished ranks running until the last is done.
            kwargs.setdefault("synced_gpus", not self._engine.can_gather and team.size > 1)
        if kwargs.get("synced_gpus"):
            team.roll_call("generate")
            return generate(*args, **kwargs)
        with self._engine.gathered():
            return self._call(generate, *args, **kwargs)


def _down_to_blocks(module: nn.Module, blocks: set[Any], is_root: bool = True) -> Iterator[nn.Module]:
    if is_root or any(True for _ in module.parameters()):
        if not isinstance(module, HOLDERS) or type(module).forward is not nn.Module.forward:
            yield module
        for child in () if module in blocks else module.children():
            yield from _down_to_blocks(child, blocks, is_root=False)
