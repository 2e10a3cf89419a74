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

from lockstep.checkpointing.foreign.layouts import is_foreign, read_values
from lockstep.errors import CheckpointError, ConfigError
from lockstep.integrations.bridge.core import as_part
from lockstep.integrations.lightning import saving, shared
from lockstep.integrations.lightning.files import FilesAndFolders
from lockstep.integrations.lightning.stored import StoredCheckpoint, read_now
from lockstep.internals.lightning import set_no_backward_sync
from lockstep.strategies.training.optimizers.prepared import parameters_of

VALUES = "values"
GIVEN = ".state_dicts"


class BridgeOptimizer(Optimizer):
    """Fabric's wrapper calls the methods of an optimizer's class, and would miss those of a prepared one."""

    def __init__(self, inner: Optimizer) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["inner"], name)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.inner.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.inner.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.inner.add_param_group(param_group)


class _Autocast(Precision):
    def __init__(self, connection: shared.Connection) -> None:
        self._connection = connection
        self.precision: Any = connection.lightning_precision

    def forward_context(self) -> Any:
        return self._connection.autocast()


class FabricStrategy(shared.SyncsFirst, FilesAndFolders, DDPStrategy):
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
            self.connection.take_precision(plugin)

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

    # Checkpoints

    def _split(self, state: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Into the parts of a handle, and plain values."""
        bridge, parts, plain = self.connection.bridge, {}, {}
        for name, value in state.items():
            group = bridge.group_of(value) if isinstance(value, nn.Module) else None
            if group or hasattr(value, "load_state_dict"):
                parts[name] = as_part(group) if group else getattr(value, "inner", value)
            else:
                plain[name] = value
        return parts, plain

    def save_checkpoint(self, path: Any, state: Any, storage_options: Any = None, filter: Any = None) -> None:
        bridge, path, filters = self.connection.bridge, self.broadcast(path), filter or {}
        bridge.prepare_pending()
        parts, plain = self._split(state)
        # These are saved as what their `state_dict()` gives, and loaded through their `load_state_dict`.
        given = [
            name for name in parts if self.writes_files or name in filters or self._has_own_keys(state[name])
        ]
        with bridge.loop.deferring_state_dicts():
            plain |= {name: state[name].state_dict() for name in given}
        for name, keep in filters.items():
            if isinstance(plain[name], dict):
                plain[name] = {key: value for key, value in plain[name].items() if keep(key, value)}
        if self.writes_files:
            return self.write_file(plain, path, storage_options)
        for name in given:
            del parts[name]
            if isinstance(state[name], nn.Module) and (group := bridge.group_of(state[name])):
                parts[name] = saving.as_part(bridge, group.module, plain.pop(name))
        parts[VALUES] = saving.as_values(bridge, plain | ({GIVEN: given} if given else {}))
        return saving.write_folder(bridge, parts, path, 0, storage_options)

    def _has_own_keys(self, value: Any) -> bool:
        """Whether it is a model whose `state_dict()` is not that of what the strategy has prepared."""
        group = self.connection.bridge.group_of(value) if isinstance(value, nn.Module) else None
        return bool(group and (len(group.members) > 1 or type(value).state_dict is not nn.Module.state_dict))

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: Any = None
    ) -> Any:
        if self.connection.is_running:
            self.connection.sync()
            if state:
                self.connection.bridge.prepare_pending()
        if not self.is_folder(path):
            return super().load_checkpoint(path, state, strict, weights_only)
        if isinstance(state, nn.Module | Optimizer):
            raise ConfigError(
                f'load_raw reads a file of one state dict, and {path} is a folder. Call fabric.load(path, {{"model": '
                "model})."
            )
        if is_foreign(path):
            return self._load_foreign(path, state or {}, strict)
        stored = StoredCheckpoint(path)
        saved = stored.read_values(VALUES, weights_only)
        given = saved.pop(GIVEN, [])
        saved |= {name: stored.read_lazily(name) for name in stored.part_names if name != VALUES}
        if not state:
            return read_now(saved)
        _require_entries(path, state if strict else {}, saved)
        parts, plain = self._split({name: value for name, value in state.items() if name in saved})
        if sharded := {name: part for name, part in parts.items() if name not in given}:
            is_all = {*stored.part_names} <= {*parts, VALUES}
            handle = self.connection.bridge.loop.handle(sharded)
            handle.load(path, only=None if is_all else list(sharded), strict=strict)
        for name in parts:
            value = saved.pop(name)
            if name in given:
                options = {"strict": strict} if isinstance(state[name], nn.Module) else {}
                state[name].load_state_dict(read_now(value), **options)
        state.update({name: saved.pop(name) for name in plain})
        return saved

    def _load_foreign(self, path: Any, state: dict[str, Any], strict: bool) -> dict[str, Any]:
        """The folder of another of Lightning's strategies."""
        if not state:
            raise ConfigError(f'To read {path}, call fabric.load(path, {{"model": model}}).')
        (parts, plain), saved = self._split(state), read_values(path)
        _require_entries(path, plain if strict else {}, saved)
        if parts:
            self.connection.bridge.load(parts, path, list(parts), () if strict else parts)
        state.update({name: saved.pop(name) for name in plain if name in saved})
        return saved


def _require_entries(path: Any, names: Any, saved: dict[str, Any]) -> None:
    if missing := [name for name in names if name not in saved]:
        raise CheckpointError(
            f"{path} has no {missing}, so nothing was changed. Pass strict=False to go on without."
        )
