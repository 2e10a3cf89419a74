"""Routing calls of a model through its engine, with no wrapper around the model."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from lockstep.internals.torch import (
    CALL_METHOD,
    forward_pre_hooks,
    is_in_backward_pass,
    next_node_number,
    swap_compiler,
)
from lockstep.models.blocks import HOLDERS
from lockstep.models.parameters import COMPUTE_TYPES
from lockstep.patches import PatchedMethod, do_nothing
from lockstep.pytree import tensors_in
from lockstep.ranks.watchdog import point_to_plan
from lockstep.strategies.backends.base import Engine, EntryPoint, ModelPlan
from lockstep.transforms.precision import autocast, widen

# timm and others name the halves of a forward pass so, as in `forward_features`.
FORWARD_PREFIX = "forward_"


class ForwardRouter:
    """It takes the outermost call, be it of the model or of a part such as `model.encoder`."""

    _engine: Engine

    def __init__(
        self,
        plan: ModelPlan,
        *,
        shards_weights: bool,
        around_pass: Callable[[], contextlib.AbstractContextManager[Any]],
        around_compute: Callable[[], contextlib.AbstractContextManager[Any]],
        leaves_autocast: bool,
    ) -> None:
        """`around_pass` is outside the engine's call, and `around_compute` inside it."""
        self.is_inside = False
        # Whether the last call could have reached a trained parameter, and didn't.
        self.used_nothing_trained = False
        # Autograd's nodes of all calls so far have lower numbers.
        self.end_of_nodes = 0
        # Called before each outermost call. The second says whether it has prepared the model again.
        self.before_call: Callable[[str], None] = do_nothing
        self.refresh: Callable[[], bool] = bool
        # Told of each outermost call and its arguments. It gives a context for the call.
        self.around_call: Callable[..., Any] = lambda *_: contextlib.nullcontext()
        self._plan = plan
        self._comm = plan.comm
        self._compute = COMPUTE_TYPES[plan.config.mixed_precision]
        self._shards_weights = shards_weights
        self._around_pass, self._around_compute = around_pass, around_compute
        self._leaves_autocast = leaves_autocast
        self._called_from_outside: set[nn.Module] = set()
        # Under `torch.compile(model)`, what compiles the user's own code. The engine's must stay out of its sight.
        self._compiler: Any = None
        self._enter_untraced = torch.compiler.disable(self._enter, recursive=False)
        self._compiles_blocks = shards_weights and len(plan.units) > 1
        self._names = {module: name or "the model" for name, module in plan.module.named_modules()}

    def attach(self, engine: Engine) -> None:
        self._engine, plan = engine, self._plan
        blocks = {unit.block for unit in plan.units}
        for module in dict.fromkeys(_down_to_blocks(plan.module, blocks)):
            names = ["forward", *_forward_methods(module)]
            # A hook such as `weight_norm`'s reads the weights before `forward` is called.
            if (
                forward_pre_hooks(module)
                and module not in blocks
                and any(True for _ in module.parameters(False))
            ):
                names.append(CALL_METHOD)
            for name in names:
                self.add_method(module, name)
            if inspect.ismethod(generate := getattr(module, "generate", None)):
                entry = self._entry(module, "generate", generate)
                plan.patches.replace(module, "generate", functools.partial(self._generate, entry))

    def add_method(self, module: nn.Module, name: str) -> None:
        entry = self._entry(module, name, getattr(module, name))
        self._plan.patches.replace(module, name, functools.partial(self._call, entry))

    def follow_replaced_forward(self, module: nn.Module) -> None:
        entry = self._entry(module, CALL_METHOD, getattr(module, CALL_METHOD))

        def call(*args: Any, **kwargs: Any) -> Any:
            if isinstance(module.forward, PatchedMethod):
                return entry.function(*args, **kwargs)
            return self._call(entry, *args, **kwargs)

        self._plan.patches.replace(module, CALL_METHOD, call)

    def _entry(self, module: nn.Module, name: str, method: Callable[..., Any]) -> EntryPoint:
        label = self._names[module] + ("" if name in ("forward", CALL_METHOD) else f" ({name})")
        return EntryPoint(method, module, name, label, is_whole_model=module is self._plan.module)

    def _call(self, entry: EntryPoint, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_inside:
            return self._enter_untraced(entry, args, kwargs)
        is_recomputed = (
            self._compute != torch.float32
            and is_in_backward_pass()
            and entry.module in self._called_from_outside
        )
        if is_recomputed and not torch.is_autocast_enabled(self._comm.device.type):
            # The user checkpointed a stretch of code that calls the model.
            return widen(self._compute_with(entry.function, *args, **kwargs))
        return entry.function(*args, **kwargs)

    def call_part(self, entry: EntryPoint, /, *args: Any, **kwargs: Any) -> Any:
        if is_in_backward_pass() and entry.module not in self._called_from_outside:
            return entry.function(*args, **kwargs)
        return self._call(entry, *args, **kwargs)

    def _enter(self, entry: EntryPoint, args: Any, kwargs: dict[str, Any]) -> Any:
        compiler = self._compiler = swap_compiler(None)
        try:
            self.before_call(entry.name)
            if self.refresh():
                swap_compiler(compiler)
                return getattr(entry.module, entry.method)(*args, **kwargs)
            self.is_inside = True
            self._called_from_outside.add(entry.module)
            if self._compute == torch.float32:
                args, kwargs = widen((args, kwargs))
            function = entry.function
            if compiler and not self._compiles_blocks:
                function = functools.partial(self.compile_region, function)
            function = functools.partial(self._compute_watched, function)
            watch = self._comm.inside("a forward pass") if self._shards_weights else contextlib.nullcontext()
            with self._around_pass(), watch, self.around_call(entry, args, kwargs):
                output = self._engine.call(dataclasses.replace(entry, function=function), *args, **kwargs)
            if torch.is_grad_enabled():
                self.used_nothing_trained = not any(tensor.requires_grad for tensor in tensors_in(output))
                if not self.used_nothing_trained:
                    self.end_of_nodes = next_node_number()
            return output if self._compute == torch.float32 else widen(output)
        except RuntimeError as error:
            point_to_plan(error)
            raise
        finally:
            self.is_inside = False
            swap_compiler(compiler)

    def compile_region(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._compiler:
            return function(*args, **kwargs)
        before = swap_compiler(self._compiler)
        try:
            return function(*args, **kwargs)
        finally:
            swap_compiler(before)

    def _compute_watched(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._around_compute():
            return self._compute_with(function, *args, **kwargs)

    def _compute_with(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        device = self._comm.device
        with (
            torch.autocast(device.type, enabled=False)
            if self._leaves_autocast
            else autocast(device, self._compute)
        ):
            return function(*args, **kwargs)

    def _generate(self, generate: EntryPoint, /, *args: Any, **kwargs: Any) -> Any:
        """Ranks stop after different numbers of tokens, so the passes in between must not communicate."""
        if self.is_inside or not self._shards_weights:
            return self._call(generate, *args, **kwargs)
        with torch.no_grad():
            self.before_call(generate.name)
            is_replaced = self.refresh()
        if is_replaced:
            return generate.module.generate(*args, **kwargs)  # type: ignore[operator]
        if self._engine.is_gathered:
            return self._call(
                generate, *args, **kwargs | ({"synced_gpus": False} if "synced_gpus" in kwargs else {})
            )
        if hasattr(generate.module, "generation_config"):
            # Without room for all weights, transformers keeps finished ranks running until the last is done.
            kwargs.setdefault("synced_gpus", not self._engine.can_gather and self._comm.size > 1)
            if not all(split.allows_cache(generate.module) for split in self._plan.splits):
                kwargs["use_cache"] = False
        if kwargs.get("synced_gpus"):
            self._comm.roll_call("generate")
            return generate(*args, **kwargs)
        with self._engine.gathered():
            return self._call(generate, *args, **kwargs)


def _forward_methods(module: nn.Module) -> list[str]:
    names = [name for name in dir(type(module)) if name.startswith(FORWARD_PREFIX)]
    return [name for name in names if inspect.isfunction(inspect.getattr_static(module, name))]


def _down_to_blocks(module: nn.Module, blocks: set[Any], is_root: bool = True) -> Iterator[nn.Module]:
    if is_root or any(True for _ in module.parameters()):
        if not isinstance(module, HOLDERS) or type(module).forward is not nn.Module.forward:
            yield module
        if module not in blocks:
            for child in module.children():
                yield from _down_to_blocks(child, blocks, is_root=False)
