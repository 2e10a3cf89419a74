"""A model after `prepare` or `prepare_eval`."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import nn

from lockstep.data.batches import to_device
from lockstep.data.context import DataContext
from lockstep.deferred import not_deferring
from lockstep.errors import CheckpointError, LockstepError
from lockstep.internals import bitsandbytes
from lockstep.internals.torch import (
    outside_subclasses,
    parametrizing_without_writes,
    plain_name,
    plain_prefix,
    version,
)
from lockstep.models.buffers import Buffers
from lockstep.models.hooks import ParamInterceptor
from lockstep.models.offloaded import label_device
from lockstep.models.parameters import COMPUTE_TYPES, ParamInfo
from lockstep.models.plain_copy import PlainModelBuilder
from lockstep.patches import do_nothing
from lockstep.rng import CPU
from lockstep.shards import Shard
from lockstep.strategies.backends.base import Backend, BackwardMode, ModelPlan
from lockstep.strategies.guards import methods
from lockstep.strategies.guards.access import DataWrites, ParameterGuard
from lockstep.strategies.training.buffer_sync import BufferSync
from lockstep.strategies.training.drift import lost_write_error
from lockstep.strategies.training.hooked_state import HookedState
from lockstep.strategies.training.router import ForwardRouter
from lockstep.strategies.training.transforms import transforms_for
from lockstep.transfers import wait_for_stream
from lockstep.transforms.padding_trial import sees_padding


class PreparedModel:
    """Joins the user's module, which stays the same object, to its engine."""

    def __init__(self, plan: ModelPlan, backend: Backend, data: DataContext) -> None:
        self.module = module = plan.module
        self.params = plan.params
        self.trained = plan.trained
        self.mesh = plan.mesh
        self.patches = patches = plan.patches
        self._comm = comm = plan.comm
        self._shards_weights = backend.shards_weights
        config = plan.config
        compute = COMPUTE_TYPES[config.mixed_precision]
        self.plain_builder = PlainModelBuilder(module)
        # Attributes that the user has put on parameters. An engine may add its own.
        self.marks = {
            info: {
                key: value for key, value in vars(info.given).items() if isinstance(value, int | float | str)
            }
            for info in self.params
        }
        self._attributes = {info: set(vars(info.given)) for info in self.params}
        self._required_grad = {info: info.given.requires_grad for info in self.params}
        # Whether an average stands in for the weights.
        self.is_averaged = False
        # Whether it has had a `backward` and no `step` since.
        self.is_mid_update: Callable[[], bool] = bool
        # About what `backward` will multiply the current batch's loss by.
        self.loss_factor: Callable[[], float] = lambda: 1.0
        self.data, self._is_bridged = data, plan.is_bridged
        self.frozen_names = frozenset(info.name for info in self.params if not info.is_trained)
        self._four_bit = {
            plain_prefix(path): layer
            for path, layer in module.named_modules()
            if bitsandbytes.is_four_bit(layer)
        }
        if self._four_bit:
            # The packed weights will be the coordinator's, so their scales must be too.
            self.load_extra_state(comm.broadcast_object(to_device(self.frozen_extra_state(), CPU)))
        self._splits = plan.splits
        sources = {part: rank for split in plan.splits for part, rank in split.buffer_sources().items()}
        self.buffers = Buffers(module, comm, sources)
        self.buffers.materialize()

        transforms = transforms_for(plan, backend, lambda: self.loss_factor())
        try:
            for transform in transforms.inside_engine:
                transform.apply(module, patches)
            with comm.inside("prepare"), torch.inference_mode(False), not_deferring():
                self.engine = backend.create_engine(plan)
        except Exception:
            for info in self.params:
                info.restore()
            patches.undo()
            raise
        patches.on_undo(self.engine.release)
        for transform in transforms.outside_engine:
            transform.apply(module, patches)
        self.router = ForwardRouter(
            self.engine,
            compute,
            shards_weights=backend.shards_weights,
            around_pass=self._forward_pass,
            # An fp32 model may be called from within one in the strategy's half precision.
            leaves_autocast=config.mixed_precision == "no" != backend.config.mixed_precision,
        )
        for info in self.params:
            if info.current().device != comm.device:
                label_device(info.current(), comm.device, patches)
        self._guard_weights(backend)
        self._list_buffers()
        follows_coordinator = self._is_bridged or not self.trained
        self.buffer_sync = (
            BufferSync(self.buffers, data, follows_coordinator=follows_coordinator) if comm.size > 1 else None
        )
        if self.buffer_sync:
            patches.on_undo(self.buffer_sync.release)

    def _guard_weights(self, backend: Backend) -> None:
        engine, module, config = self.engine, self.module, self.engine.plan.config
        hides_gradients = backend.shards_optimizer or config.mixed_precision == "fp16"
        self.guard = guard = ParameterGuard(engine, hides_gradients=hides_gradients)
        choose_copies = engine.compute_weights.choose_params if engine.compute_weights else do_nothing
        patches = self.patches
        methods.guard_conversion(module, patches, self._comm.device, self.params, choose_copies)
        if not engine.parameters_are_masters:
            methods.guard_loading(module, patches, lambda: guard.editing)
        if backend.shards_weights or any(info.parameter.dtype != info.master_dtype for info in self.trained):
            methods.guard_partial_weights(module, patches, lambda: len(guard.editing) == len(self.params))
        if backend.shards_weights:
            methods.guard_saving(module, patches, lambda: engine.is_gathered or bool(guard.editing))
        self._copies = engine.copies()
        self._masters_in_view = {i: engine.parameter_at_rest(i) for i in self.params if engine.is_writable(i)}
        full = engine.trap_parameters(guard.trap)
        self.traps: list[ParamInterceptor] = [
            guard.trap({i: [i.parameter] for i in full if guard.is_needed_for(i)})
        ]
        self._unguarded_depth = 0
        # With whole master weights, there is nothing to guard between updates.
        self._is_always_guarded = self._is_guarded = backend.shards_optimizer
        self._written_in_pass: list[ParamInfo] = []
        self.audit_next_pass()
        with self.unguarded():
            self._note_versions()

    def audit_next_pass(self) -> None:
        """Watch it for writes through `data`, which is too slow for every pass."""
        self._audits_next_pass = bool(self.trained) and not self.engine.plan.config.compile

    @contextlib.contextmanager
    def unguarded(self) -> Iterator[None]:
        """For passes and steps, in which the parameters are ordinary ones."""
        self._unguarded_depth += 1
        for trap in self.traps:
            if trap.is_set:
                trap.lift()
        try:
            yield
        finally:
            self._unguarded_depth -= 1
            for trap in self.traps if self._is_guarded and not self._unguarded_depth else ():
                trap.set()

    @contextlib.contextmanager
    def _forward_pass(self) -> Iterator[None]:
        if self.guard.editing:
            raise LockstepError("A model can't be called inside strategy.edit. Call it before or after.")
        if self.guard.has_lost_write:
            raise lost_write_error(self.lost_writes())
        if not self._is_bridged:
            self.data.seeding.before_call()
        trains = bool(self.trained) and torch.is_grad_enabled()
        self._is_guarded |= trains
        copied = (
            [i for i in self.trained if self.guard.has_copy(i)] if trains and self._audits_next_pass else []
        )
        self._audits_next_pass &= not trains
        with (
            self.unguarded(),
            parametrizing_without_writes(),
            DataWrites(copied) if copied else contextlib.nullcontext() as writes,
            self.buffer_sync.forward_pass(trains) if self.buffer_sync else contextlib.nullcontext(),
            self._isolating_padding(),
        ):
            yield
        if writes:
            self._written_in_pass += writes.written()

    def _isolating_padding(self) -> contextlib.AbstractContextManager[None]:
        if not (self.data.moves_left_padding and "transformers" in sys.modules):
            return contextlib.nullcontext()
        from lockstep.internals.transformers_attention import isolating_masked_queries

        return isolating_masked_queries()

    @functools.cached_property
    def sees_padding(self) -> bool:
        """Collective when it is first asked."""
        if not self._is_bridged:
            self.data.seeding.before_call()
        return sees_padding(self.module, self._comm, COMPUTE_TYPES[self.engine.plan.config.mixed_precision])

    def mark_forward_method(self, name: str) -> None:
        self.router.add_method(self.module, name)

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
        return self.params_by_id.get(id(tensor))

    @functools.cached_property
    def params_by_id(self) -> dict[int, ParamInfo]:
        at_rest = self.engine.parameter_at_rest
        return {
            id(t): i
            for i in self.params
            for t in (i.given, i.parameter, at_rest(i), self._copies.get(i, i.given))
        }

    @contextlib.contextmanager
    def backward_pass(
        self, loss: torch.Tensor, mode: BackwardMode, factor: float, has_weight: bool
    ) -> Iterator[None]:
        was_inside, self.router.is_inside = self.router.is_inside, bool(self.trained)
        try:
            with (
                self.unguarded(),
                parametrizing_without_writes(),
                self.engine.backward_pass(mode),
                self.engine.grad_hooks.open(factor, has_weight),
                # These two are for blocks that are computed again.
                self.buffer_sync.ignoring_filler() if self.buffer_sync else contextlib.nullcontext(),
                self._isolating_padding(),
                contextlib.ExitStack() as splits,
            ):
                for split in self._splits:
                    splits.enter_context(split.backward_pass(loss, has_weight=has_weight))
                yield
        finally:
            self.router.is_inside = was_inside

    def lost_writes(self) -> list[str]:
        """The parameters that were changed since the last update in a way that missed their master weights."""
        weights = self.engine.compute_weights
        written = self._changed(self._copies, self._copy_versions) + (weights.written() if weights else [])
        return [info.name for info in written + self._written_in_pass]

    def written_masters(self) -> dict[ParamInfo, torch.Tensor]:
        """Those that the user has changed in place since the last update."""
        changed = self._changed(self._masters_in_view, self._master_versions)
        return {info: self._masters_in_view[info] for info in changed}

    def whole_masters(self) -> dict[ParamInfo, torch.Tensor]:
        return {
            i: tensor for i, tensor in self._masters_in_view.items() if i.is_trained and i not in self._copies
        }

    def _changed(self, tensors: dict[ParamInfo, torch.Tensor], versions: list[int]) -> list[ParamInfo]:
        with outside_subclasses():
            return [
                info for (info, t), old in zip(tensors.items(), versions, strict=True) if version(t) != old
            ]

    def _note_versions(self) -> None:
        with outside_subclasses():
            self._copy_versions = [version(tensor) for tensor in self._copies.values()]
            self._master_versions = [version(tensor) for tensor in self._masters_in_view.values()]

    def publish_update(self, *, everything: bool = False) -> None:
        with self._new_weights():
            self.engine.publish(everything=everything)

    def assign(self, values: dict[ParamInfo, torch.Tensor]) -> None:
        wait_for_stream(self._comm.device)
        with self._new_weights():
            self.engine.assign(values)

    @contextlib.contextmanager
    def _new_weights(self) -> Iterator[None]:
        self._is_guarded = self._is_always_guarded
        with self.unguarded(), self._comm.inside("all-gathering the new weights"):
            yield
            # As in plain PyTorch, a graph built on the old weights can no longer be differentiated.
            torch.autograd.graph.increment_version(self.engine.grad_hooks.leaves)
            self._note_versions()
        self._written_in_pass = []
        self.guard.has_lost_write = False

    def plain_copy(self) -> nn.Module | None:
        """With whole master weights on the coordinator's CPU, and None elsewhere. Collective."""
        self._comm.roll_call("extract_model_for_serialization")
        with self.unguarded():
            full_tensors: Any = {
                info: self._comm.gather_full(self.engine.masters[info], dst=0) for info in self.params
            }
        if self._comm.rank:
            return None
        weights = {info.name: full.to(info.master_dtype) for info, full in full_tensors.items()}
        return self.plain_builder.build(self.params, weights)

    def release(self) -> None:
        """Leave a whole model plain again. A sharded one is of no more use, and says so."""
        for trap in [*self.traps, *self.engine.traps]:
            trap.lift()
        self.patches.undo()
        if self._shards_weights:
            self.patches.replace(self.module, "forward", _refuse_released)

    def make_plain(self, full_tensors: Mapping[ParamInfo, torch.Tensor]) -> None:
        """After `release`, give the model these weights in the parameters that it came with."""
        if self._shards_weights:
            self.patches.undo()
        self.plain_builder.strip()
        for info in self.params:
            parameter = info.parameter
            if info in full_tensors:
                parameter.data = full_tensors[info].to(info.master_dtype)
                for name in vars(parameter).keys() - self._attributes[info]:
                    del vars(parameter)[name]
            parameter.grad = None
            info.put(parameter.requires_grad_(self._required_grad[info]))

    # What a checkpoint needs: see `LiveModel`.

    def shards(self) -> dict[str, Shard]:
        if self.guard.editing:
            raise LockstepError(
                "A model can't be saved or loaded inside strategy.edit. Do that before or after."
            )
        methods.require_same_parameters(self.module, self.params)
        self._list_buffers()
        # The caller may write to offloaded weights, which an earlier pass may still be uploading.
        wait_for_stream(self._comm.device)
        masters = self.engine.masters
        with self.unguarded():
            shards = {info.name: masters[info].like(masters[info].data.data) for info in self.params}
        for key, buffer in self.buffers.persistent().items():
            if key not in self.aliases:
                shards[key] = Shard(
                    shape=tuple(buffer.shape),
                    data=buffer.data,
                    replica=self._comm.rank,
                    replicas=self._comm.size,
                )
        return shards

    def require_current_masters(self) -> None:
        if lost := self.lost_writes():
            raise CheckpointError(str(lost_write_error(lost)))

    def require_writable(self) -> None:
        if self.is_averaged:
            raise LockstepError(
                "Inside `with ema.applied():` the model holds the average, so it can't be trained, edited or loaded, "
                "and the average can't be updated or saved. Do that before or after."
            )

    def extra_state(self) -> dict[str, Any]:
        own = {key: module.get_extra_state() for key, module in self._with_extra_state().items()}
        with self.unguarded():
            return own | self._hooked_state().collect() | self.frozen_extra_state()

    def without_hooked(self, keys: Iterable[str]) -> list[str]:
        hooked = self._hooked_state()
        return [key for key in keys if not hooked.covers(key) or key.startswith(tuple(self._four_bit))]

    def _hooked_state(self) -> HookedState:
        def blank(parameter: torch.Tensor) -> nn.Parameter:
            shape = info.shape if (info := self.find_param(parameter)) else parameter.shape
            return nn.Parameter(torch.empty(shape, dtype=parameter.dtype, device="meta"), False)

        return HookedState(self.module, blank)

    def frozen_extra_state(self) -> dict[str, torch.Tensor]:
        return {
            prefix + name: scales
            for prefix, layer in self._four_bit.items()
            for name, scales in bitsandbytes.scales_of(layer).items()
        }

    def load_extra_state(self, state: dict[str, Any]) -> None:
        for key, module in self._with_extra_state().items():
            if key in state:
                module.set_extra_state(state[key])
        if hooked := {
            key: value for key, value in state.items() if not key.startswith(tuple(self._four_bit))
        }:
            with self.unguarded():
                self._hooked_state().load(hooked)
        for prefix, layer in self._four_bit.items():
            names = [name for name in bitsandbytes.scales_of(layer) if prefix + name in state]
            if names:
                bitsandbytes.load_scales(
                    layer, {name: state[prefix + name] for name in names}, self._comm.device
                )

    def copy_of(self, part: nn.Module, tensors: Mapping[str, torch.Tensor]) -> nn.Module:
        return self.plain_builder.build(self.params, tensors, part)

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
