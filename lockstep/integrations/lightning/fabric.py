"""What a `LockstepStrategy` becomes when it is given to `Fabric`."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.fabric.plugins import Precision
from lightning.fabric.strategies import DDPStrategy
from torch import nn
from torch.optim import Optimizer

from lockstep.checkpointing import inspect_checkpoint, read_state_dict
from lockstep.checkpointing.foreign.layouts import is_foreign, read_values
from lockstep.errors import CheckpointError, ConfigError
from lockstep.integrations.bridge.core import as_part
from lockstep.integrations.lightning import shared
from lockstep.internals.lightning import set_no_backward_sync
from lockstep.strategies.training.optimizers.prepared import parameters_of

VALUES = "values"


class BridgeOptimizer(Optimizer):
    """Fabric's wrapper calls the methods of an optimizer's class, and would miss those of a prepared one."""

    def __init__(self, inner: Optimizer) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["inner"], name)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.inner.zero_grad()


class _Autocast(Precision):
    def __init__(self, connection: shared.Connection) -> None:
        self._connection = connection
        self.precision: Any = connection.lightning_precision

    def forward_context(self) -> Any:
        return self._connection.autocast()


class FabricStrategy(shared.SyncsFirst, DDPStrategy):
    def __init__(self, connection: shared.Connection) -> None:
        self.connection = connection
        super().__init__(**connection.ddp_arguments)
        set_no_backward_sync(self, self._no_sync)

    @property
    def precision(self) -> Precision:
        return _Autocast(self.connection)

    @precision.setter
    def precision(self, plugin: Precision | None) -> None:
        if plugin is not None and not isinstance(plugin, _Autocast):
            self.connection.take_precision(plugin.precision)

    def setup_environment(self) -> None:
        super().setup_environment()
        self.connection.start(self.root_device)

    def module_init_context(self, empty_init: bool | None = None) -> Any:
        return self.connection.bridge.strategy.init_context()

    def module_to_device(self, module: nn.Module) -> None:
        pass

    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None
    ) -> Any:
        self.setup_module(module)
        wrapped = [self.setup_optimizer(optimizer) for optimizer in optimizers]
        self.connection.bridge.prepare_pending(only_complete=True)
        return module, wrapped, scheduler

    def setup_module(self, module: nn.Module) -> Any:
        self.connection.bridge.add_model(module)
        return module

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self.connection.bridge.add_optimizer(optimizer)
        return BridgeOptimizer(optimizer)

    def _no_sync(self, module: nn.Module, enabled: bool) -> contextlib.AbstractContextManager[None]:
        return self.connection.bridge.no_sync(module) if enabled else contextlib.nullcontext()

    def backward(self, tensor: torch.Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        shared.backward(self.connection.bridge, tensor, *args, **kwargs)

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any] | None = None, **_: Any) -> Any:
        result = closure() if closure else None
        self.connection.bridge.step(optimizer.inner)
        return result

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Any,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> torch.Tensor:
        norm = self.connection.bridge.clip_by_norm(parameters_of(optimizer), max_norm, norm_type)
        # Under fp16 an overflow is usual, and the step is skipped.
        if error_if_nonfinite and self.connection.precision != "fp16" and not math.isfinite(norm):
            raise RuntimeError("The gradients' norm is not finite. To go on, pass error_if_nonfinite=False.")
        return norm

    def clip_gradients_value(self, module: nn.Module, optimizer: Any, clip_val: float) -> None:
        self.connection.bridge.clip_by_value(parameters_of(optimizer), clip_val)

    def get_optimizer_state(self, optimizer: Any) -> Any:
        return optimizer.inner.state_dict()

    # Checkpoints

    def _split(self, state: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Into the parts of a handle, and plain values."""
        bridge, parts, plain = self.connection.bridge, {}, {}
        bridge.prepare_pending()
        for name, value in state.items():
            group = bridge.group_of(value) if isinstance(value, nn.Module) else None
            if group or hasattr(value, "load_state_dict"):
                parts[name] = as_part(group) if group else getattr(value, "inner", value)
            else:
                plain[name] = value
        return parts, plain

    def save_checkpoint(self, path: Any, state: Any, storage_options: Any = None, filter: Any = None) -> None:
        if filter:
            raise ConfigError(
                "A Lockstep checkpoint holds whole parts, so fabric.save has no filter. Leave it out."
            )
        bridge = self.connection.bridge
        bridge.requests.sync()
        parts, plain = self._split(state)
        bridge.save(parts | {VALUES: shared.Values.of_coordinator(bridge, plain)}, self.broadcast(path))

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: Any = None
    ) -> Any:
        if not isinstance(state, dict):
            raise ConfigError(
                'Under Lockstep, call fabric.load(path, {"model": model}), or lockstep.read_state_dict(path).'
            )
        parts, plain = self._split(state)
        if is_foreign(path):
            saved, is_all = read_values(path), False
        else:
            names = {name for name in inspect_checkpoint(path)["parts"] if not name.startswith(".")}
            saved, is_all = read_state_dict(path, VALUES), names == {*parts, VALUES}
            parts = parts if strict else {name: part for name, part in parts.items() if name in names}
        if strict and (missing := [name for name in plain if name not in saved]):
            raise CheckpointError(
                f"{path} has no {missing}, so nothing was changed. Pass strict=False to go on without."
            )
        if parts:
            self.connection.bridge.load(parts, path, None if is_all else list(parts), () if strict else parts)
        state.update({name: saved.pop(name) for name in plain if name in saved})
        return saved
