"""A model after `prepare` or `prepare_eval`."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from lockstep.deferred import not_deferring
from lockstep.errors import LockstepError
from lockstep.internals.torch import is_in_backward_pass, plain_name, version
from lockstep.overrides import Override, override
from lockstep.shards import Shard
from lockstep.strategies.backends.base import Backend, BackwardMode, Engine, ModelPlan
from lockstep.strategies.models import guards
from lockstep.strategies.models.blocks import HOLDERS, repeated_blocks
from lockstep.strategies.models.buffers import Buffers
from lockstep.strategies.models.language_models import tune_language_models
from lockstep.strategies.models.offloaded import ComputeDeviceLabel
from lockstep.strategies.models.parameters import COMPUTE_TYPES, HALF_TYPES, ParamInfo
from lockstep.strategies.models.plain_copy import Blueprint
from lockstep.strategies.models.precision import adapt_layers, autocast, widen
from lockstep.strategies.models.transforms import checkpoint_activations, compile_blocks
from lockstep.transfers import wait_for_stream


class PreparedModel:
    """Joins the user's module, which stays the same object, to its engine."""

    def __init__(self, plan: ModelPlan, backend: Backend) -> None:
        self.module = module = plan.module
        self.params = plan.params
        self.trained = plan.trained
        self.mesh = plan.mesh
        self._comm = comm = plan.comm
        self._shards_weights = backend.shards_weights
        config = plan.config
        compute = COMPUTE_TYPES[config.mixed_precision]
        self.blueprint = Blueprint(module)
        self.buffers = Buffers(module, comm)
        self.buffers.materialize()

        blocks = repeated_blocks(module)
        self._inner_changes = adapt_layers(module, comm.device) if compute in HALF_TYPES else []
        if backend.shards_optimizer:
            self._inner_changes += guards.keep_recurrent_weights_in_place(module)
        for adapter in backend.adapters:
            self._inner_changes += adapter.apply(module)
        self._inner_changes += tune_language_models(module, compiles=config.compile)
        if config.compile:
            self._inner_changes += compile_blocks(module, blocks)
        if config.activation_checkpointing and self.trained:
            self._inner_changes += checkpoint_activations(module, blocks)
        try:
            with comm.inside("prepare"), torch.inference_mode(False), not_deferring():
                self.engine = backend.create_engine(plan)
        except Exception:
            for info in self.params:
                info.restore()
            for change in reversed(self._inner_changes):
                change.remove()
            raise
        self._router = ForwardRouter(self.engine, compute, shards_weights=backend.shards_weights)
        sharded_blocks = [unit.block for unit in plan.units if unit.block and backend.shards_weights]
        self._outer_changes: list[Any] = [*self._router.changes, *self.engine.order.watch(sharded_blocks)]
        self._outer_changes.append(guards.guard_conversion(module, comm.device))
        self._outer_changes += [
            ComputeDeviceLabel(info.current(), comm.device)
            for info in self.params
            if info.current().device != comm.device
        ]
        if not self.engine.parameters_are_masters:
            self._outer_changes += guards.guard_loading(module)
        if backend.shards_weights or any(info.parameter.dtype != info.master_dtype for info in self.trained):
            self._outer_changes += guards.guard_partial_weights(module)
        # A change to these would not reach the master weights.
        copies = [] if self.engine.parameters_are_masters else self.trained
        copies = self.params if backend.shards_weights else copies
        self._watched = [c.parameter for c in copies if self.engine.masters[c].data is not c.parameter]
        self._versions = self._read_versions()
        self._list_buffers()

    def mark_forward_method(self, name: str) -> None:
        self._outer_changes.append(self._router.add_method(self.module, name))

    def _list_buffers(self) -> None:
        """A module may have gained a buffer since the last time."""
        self.buffers.find_owners()
        self.aliases = {
            alias: info.name for info in self.params for alias in info.names if alias != info.name
        }
        first_keys: dict[int, str] = {}
        buffers = self.buffers.persistent()
        for key, buffer in buffers.items():
            if first_keys.setdefault(id(buffer), key) != key:
                self.aliases[key] = first_keys[id(buffer)]
        self.buffer_names = frozenset(first_keys.values())
        self.arrival_dtypes = {info.name: info.arrival_dtype for info in self.params}
        self.arrival_dtypes |= {
            key: self.buffers.arrival_dtypes.get(key, buffers[key].dtype) for key in self.buffer_names
        }

    def find_param(self, tensor: torch.Tensor) -> ParamInfo | None:
        """By any of the objects that stand for a parameter."""
        leaves = dict(zip(self.trained, self.engine.grad_hooks.leaves, strict=True))
        for info in self.params:
            if id(tensor) in map(id, (info.given, info.parameter, info.current(), leaves.get(info))):
                return info
        return None

    @contextlib.contextmanager
    def backward_pass(self, mode: BackwardMode, factor: float) -> Iterator[None]:
        routing = self._router.inside() if self.trained else contextlib.nullcontext()
        with self.engine.backward_pass(mode), self.engine.grad_hooks.open(factor), routing:
            yield

    def require_untouched(self) -> None:
        if self._read_versions() != self._versions:
            raise LockstepError(
                "A parameter was changed in place, but on this backend the model only holds a copy of the "
                "master weights, so the change would be lost. Use strategy.load_full_state_dict."
            )

    def publish_update(self, *, everything: bool = False) -> None:
        with self._comm.inside("all-gathering the new weights"):
            self.engine.publish(everything=everything)
        # As in plain PyTorch, a graph built on the old weights can no longer be differentiated.
        torch.autograd.graph.increment_version(self.engine.grad_hooks.leaves)
        self._versions = self._read_versions()

    def plain_copy(self) -> nn.Module | None:
        """With whole master weights on the coordinator's CPU, and None elsewhere. Collective."""
        self._comm.roll_call("extract_model_for_serialization")
        wholes: Any = {info: self._comm.assemble(self.engine.masters[info]) for info in self.params}
        if self._comm.rank:
            return None
        weights = {info.name: whole.to(info.master_dtype) for info, whole in wholes.items()}
        return self.blueprint.build(self.params, weights)

    def release(self) -> None:
        """Leave a whole model plain again. A sharded one is of no more use, and says so."""
        for change in reversed(self._outer_changes):
            change.remove()
        self.engine.release()
        for change in reversed(self._inner_changes):
            change.remove()
        if self._shards_weights:
            override(self.module, "forward", _refuse_released)

    def _read_versions(self) -> list[int]:
        return [version(parameter) for parameter in self._watched]

    # What a checkpoint needs: see `LiveModel`.

    def shards(self) -> dict[str, Shard]:
        guards.require_same_parameters(self.module, self.params)
        self._list_buffers()
        # The caller may write to offloaded weights, which an earlier pass may still be uploading.
        wait_for_stream(self._comm.device)
        masters = self.engine.masters
        shards = {info.name: masters[info].like(masters[info].data.data) for info in self.params}
        for key, buffer in self.buffers.persistent().items():
            if key not in self.aliases:
                shards[key] = self.mesh.replicated(buffer.data)
        return shards

    def extra_state(self) -> dict[str, Any]:
        return {key: module.get_extra_state() for key, module in self._with_extra_state().items()}

    def load_extra_state(self, state: dict[str, Any]) -> None:
        for key, module in self._with_extra_state().items():
            module.set_extra_state(state[key])

    def publish(self) -> None:
        self.publish_update(everything=True)

    def _with_extra_state(self) -> dict[str, nn.Module]:
        return {
            plain_name(f"{path}._extra_state"): module
            for path, module in self.module.named_modules(remove_duplicate=False)
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }


def _refuse_released(*_: Any, **__: Any) -> NoReturn:
    raise LockstepError(
        "This model was sharded by a strategy that has released it or shut down. Take its weights before "
        "that, with strategy.full_state_dict, strategy.export or a checkpoint."
    )


class ForwardRouter:
    """Routes calls through the engine, with no wrapper around the model.

    It takes the outermost call, be it of the model or of a part such as `model.encoder`.
    """

    def __init__(self, engine: Engine, compute: torch.dtype, *, shards_weights: bool) -> None:
        self._engine = engine
        self._comm = engine.plan.comm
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
        before, self._is_inside = self._is_inside, True
        try:
            yield
        finally:
            self._is_inside = before

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return self._call_within(function, args, kwargs)
        self._called_from_outside.add(function)
        if self._compute == torch.float32:
            args, kwargs = widen((args, kwargs))
        watch = self._comm.inside("a forward pass") if self._shards_weights else contextlib.nullcontext()
        with self.inside(), watch:
            output = self._engine.call(functools.partial(self._compute_with, function), *args, **kwargs)
        return output if self._compute == torch.float32 else widen(output)

    def _call_within(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        is_recomputed = (
            self._compute != torch.float32 and is_in_backward_pass() and function in self._called_from_outside
        )
        if is_recomputed and not torch.is_autocast_enabled(self._comm.device.type):
            # The user checkpointed a stretch of code that calls the model.
            return widen(self._compute_with(function, *args, **kwargs))
        return function(*args, **kwargs)

    def _compute_with(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with autocast(self._comm.device, self._compute):
            return function(*args, **kwargs)

    def _generate(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Ranks stop after different numbers of tokens, so the passes in between must not communicate."""
        if self._is_inside or not self._shards_weights:
            return self._call(generate, *args, **kwargs)
        if hasattr(getattr(generate, "__self__", None), "generation_config"):
            # Without room for all weights, transformers keeps finished ranks running until the last is done.
            kwargs.setdefault("synced_gpus", not self._engine.can_gather and self._comm.size > 1)
        if kwargs.get("synced_gpus"):
            self._comm.roll_call("generate")
            return generate(*args, **kwargs)
        with self._engine.gathered():
            return self._call(generate, *args, **kwargs)


def _down_to_blocks(module: nn.Module, blocks: set[Any], is_root: bool = True) -> Iterator[nn.Module]:
    if is_root or any(True for _ in module.parameters()):
        if not isinstance(module, HOLDERS) or type(module).forward is not nn.Module.forward:
            yield module
        for child in () if module in blocks else module.children():
            yield from _down_to_blocks(child, blocks, is_root=False)
