"""A model after `prepare` or `prepare_eval`."""

import contextlib
import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from lockstep.data.batches import to_device
from lockstep.data.context import DataContext
from lockstep.deferred import not_deferring
from lockstep.errors import CheckpointError, LockstepError
from lockstep.internals import bitsandbytes
from lockstep.internals.tensor_data import raw_data
from lockstep.internals.torch import (
    node_number,
    outside_subclasses,
    plain_name,
    plain_prefix,
)
from lockstep.models.buffers import Buffers
from lockstep.models.hooks import forget_accumulation_node
from lockstep.models.host_mirror import HostMirror
from lockstep.models.kinds import is_four_bit
from lockstep.models.offloaded import label_device
from lockstep.models.parameters import COMPUTE_TYPES, ParamInfo
from lockstep.models.plain_copy import PlainModelBuilder
from lockstep.models.records import Holding
from lockstep.models.structure import Structure
from lockstep.patches import Patches, do_nothing
from lockstep.ranks.requests import RequestServer
from lockstep.ranks.shared_tensors import gather_to_host
from lockstep.rng import CPU
from lockstep.shards import Shard
from lockstep.strategies.backends.base import Backend, BackwardMode, EngineCallbacks, ModelPlan
from lockstep.strategies.guards import released
from lockstep.strategies.guards.audit import blank_weights_error
from lockstep.strategies.guards.guard import ParameterGuard, require_not_editing
from lockstep.strategies.training.buffer_sync import BufferSync
from lockstep.strategies.training.drift import require_same_weights
from lockstep.strategies.training.hooked_state import HookedState
from lockstep.strategies.training.router import ForwardRouter
from lockstep.strategies.training.transforms import transforms_for
from lockstep.transfers import wait_for_stream
from lockstep.transforms.padding_trial import sees_padding


class PreparedModel:
    """Joins the user's module, which stays the same object, to its engine."""

    def __init__(
        self,
        plan: ModelPlan,
        backend: Backend,
        data: DataContext,
        requests: RequestServer,
        earlier: "PreparedModel | None" = None,
    ) -> None:
        """`earlier` is what the module was until it had to be prepared again."""
        self.module = module = plan.module
        self.params = plan.params
        self.trained = plan.trained
        self.mesh = plan.mesh
        self.patches = plan.patches
        self.data, self.requests = data, requests
        self._comm = comm = plan.comm
        self.is_bridged = plan.is_bridged
        self._splits = plan.splits
        # Whether `max_tokens` can pack its rows, once that has been tried.
        self.skips_padding: bool | None = None
        self.plain_builder = PlainModelBuilder(module)
        # Attributes that the user has put on parameters. An engine may add its own.
        self.marks = {
            info: {
                key: value for key, value in vars(info.given).items() if isinstance(value, int | float | str)
            }
            for info in self.params
        }
        # About what `backward` will multiply the current batch's loss by.
        self.loss_factor: Callable[[], float] = lambda: 1.0
        # Prepares the model again if its parameters have changed. Collective if it does.
        self.refresh: Callable[[], Any] = do_nothing
        # What is to be done again whenever the model is prepared again.
        self.extensions: list[Callable[[PreparedModel], None]] = earlier.extensions if earlier else []
        self.averages: weakref.WeakSet[Any] = weakref.WeakSet()
        # For `strategy.offloaded`: the host's memory, what is changed inside, and how many blocks are open.
        self.mirror = HostMirror(comm.device)
        self.offload_patches, self.offload_depth = Patches(), 0
        self.frozen_names = frozenset(info.name for info in self.params if not info.is_trained)
        self._untrained = [info for info in self.params if not info.is_trained and info.numel]
        # Those of them that asked for a gradient in a pass of this update.
        self.denied_gradients: set[ParamInfo] = set()
        self.four_bit_layers = {
            plain_prefix(path): layer for path, layer in module.named_modules() if is_four_bit(layer)
        }
        if self.four_bit_layers:
            # The packed weights will be the coordinator's, so their scales must be too.
            self._load_scales(comm.broadcast_object(to_device(self.frozen_extra_state(), CPU)))
        sources = {part: rank for split in plan.splits for part, rank in split.buffer_sources().items()}
        self.buffers = Buffers(module, comm, sources)
        self.buffers.materialize(earlier.buffers.unsaved_places() if earlier else ())
        if earlier:
            self._keep_arrival_dtypes(earlier)
        try:
            self._transform(plan, backend, requests)
        except Exception:
            for info in self.params:
                info.restore()
            self.patches.undo()
            raise
        if earlier:
            self.guard.take_over_aliases(earlier.guard)
        self.structure = Structure(module, self.params, self.patches)
        self._list_buffers()
        follows_coordinator = self.is_bridged or not self.trained
        self.buffer_sync = (
            BufferSync(self.buffers, data, follows_coordinator=follows_coordinator) if comm.size > 1 else None
        )
        if self.buffer_sync:
            self.patches.on_undo(self.buffer_sync.release)

    def _keep_arrival_dtypes(self, earlier: "PreparedModel") -> None:
        """An export has the types that the model first came with."""
        for info in self.params:
            if (before := earlier.find_param(info.given)) and before.master_dtype == info.arrival_dtype:
                info.arrival_dtype = before.arrival_dtype
        self.buffers.arrival_dtypes |= earlier.buffers.arrival_dtypes

    def _transform(self, plan: ModelPlan, backend: Backend, requests: RequestServer) -> None:
        module, patches, device = self.module, self.patches, self._comm.device
        self.guard = guard = ParameterGuard(plan, requests)
        self.router = router = ForwardRouter(
            plan,
            shards_weights=backend.shards_weights,
            around_pass=self._forward_pass,
            around_compute=lambda: guard.audit.watching_compute_copies(),
            # An fp32 model may be called from within one in the strategy's half precision.
            leaves_autocast=plan.config.mixed_precision == "no" != backend.config.mixed_precision,
        )
        callbacks = EngineCallbacks(router.call_part, router.compile_region, guard.block_use)
        transforms = transforms_for(plan, backend, lambda: self.loss_factor())
        wants_gradient = [info.given.requires_grad for info in self.params]
        patches.on_undo(guard.remove_engine_attributes)

        for transform in transforms.inside_engine:
            transform.apply(module, patches)
        with self._comm.inside("prepare"), torch.inference_mode(False), not_deferring():
            self.engine = backend.create_engine(dataclasses.replace(plan, callbacks=callbacks))
        patches.on_undo(self.engine.release)
        for transform in transforms.outside_engine:
            transform.apply(module, patches)
        router.attach(self.engine)

        for info, wants in zip(self.params, wants_gradient, strict=True):
            info.parameter.requires_grad_(wants)
            if info.parameter.device != device:
                label_device(info.parameter, device, patches)
        guard.attach(self.engine, shards_optimizer=backend.shards_optimizer)

    def freeze(self) -> None:
        """Until it is released, no parameter requires a gradient."""
        for info in self.params:
            if info.parameter.requires_grad:
                self.patches.on_undo(info.parameter.requires_grad_(False).requires_grad_, True)

    def extend(self, change: Callable[["PreparedModel"], None]) -> None:
        """Make a change to this model, and again whenever it is prepared again."""
        change(self)
        self.extensions.append(change)

    def unguarded(self) -> contextlib.AbstractContextManager[None]:
        return self.guard.lifted()

    def wanting_gradients(self) -> list[ParamInfo]:
        """The parameters that require a gradient, and are not trained."""
        with outside_subclasses():
            return [info for info in self._untrained if info.parameter.requires_grad]

    @contextlib.contextmanager
    def _computing(self, *, trains: bool) -> Iterator[None]:
        """No gradient of an untrained parameter would be reduced or used, so none is computed."""
        denied = self.wanting_gradients()
        if trains:
            self.denied_gradients.update(denied)
        with self.guard.lifted(), self._isolating_padding():
            _set_requires_grad(denied, False)
            try:
                yield
            finally:
                _set_requires_grad(denied, True)

    @contextlib.contextmanager
    def _forward_pass(self) -> Iterator[None]:
        if self.guard.editing:
            raise LockstepError("A model can't be called inside strategy.edit. Call it before or after.")
        self.guard.status.require_on_device("called")
        self.guard.pass_on_writes()
        self.guard.audit.collect(through_data_only=True)
        self.guard.audit.require_values()
        if not self.is_bridged:
            self.data.seeding.before_call()
        trains = bool(self.trained) and torch.is_grad_enabled()
        with (
            self._computing(trains=trains),
            self.buffer_sync.forward_pass(trains) if self.buffer_sync else contextlib.nullcontext(),
        ):
            yield

    def _isolating_padding(self) -> contextlib.AbstractContextManager[None]:
        if not (self.data.moves_left_padding and "transformers" in sys.modules):
            return contextlib.nullcontext()
        from lockstep.internals.transformers_attention import isolating_masked_queries

        return isolating_masked_queries()

    @functools.cached_property
    def sees_padding(self) -> bool:
        """Collective when it is first asked."""
        if not self.is_bridged:
            self.data.seeding.before_call()
        compute = COMPUTE_TYPES[self.engine.plan.config.mixed_precision]
        return sees_padding(self.module, self._comm, compute, is_trained=bool(self.trained))

    def mark_forward_method(self, name: str) -> None:
        self.extend(lambda model: model.router.add_method(model.module, name))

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

    def find_param(self, tensor: object) -> ParamInfo | None:
        """By any of the objects that stand for a parameter."""
        return self.params_by_id.get(id(tensor))

    @functools.cached_property
    def params_by_id(self) -> dict[int, ParamInfo]:
        return {id(tensor): info for info in self.params for tensor in (info.given, info.parameter)}

    @contextlib.contextmanager
    def backward_pass(
        self, loss: torch.Tensor, mode: BackwardMode, factor: float, has_weight: bool
    ) -> Iterator[None]:
        if self.is_offloaded:
            self._require_no_part_in(loss, mode)
        was_inside, self.router.is_inside = self.router.is_inside, bool(self.trained)
        try:
            with (
                self._computing(trains=False),
                self.engine.backward_pass(mode),
                self.engine.grad_hooks.open(factor, has_weight),
                # For blocks that are computed again.
                self.buffer_sync.ignoring_filler() if self.buffer_sync else contextlib.nullcontext(),
                contextlib.ExitStack() as splits,
            ):
                for split in self._splits:
                    splits.enter_context(split.backward_pass(loss, has_weight=has_weight))
                yield
        finally:
            self.router.is_inside = was_inside

    def _require_no_part_in(self, loss: torch.Tensor, mode: BackwardMode) -> None:
        """An offloaded model's nodes would read freed memory. Any that is older than its last call may be one."""
        if mode.is_target:
            self.guard.status.require_on_device(
                "trained (to train another model, call backward(loss, that_model))"
            )
        pending: list[Any] = [loss.grad_fn]
        seen = {None}
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += [child for child, _ in node.next_functions]
                if node_number(node) < self.router.end_of_nodes:
                    self.guard.status.require_on_device(
                        "differentiated, as a loss from before the block may ask"
                    )

    @property
    def is_offloaded(self) -> bool:
        return self.guard.status.is_offloaded

    def come_back(self) -> None:
        """From the host, if it is offloaded. Not collective."""
        self.mirror.come_back()
        self.offload_patches.undo()

    def publish_update(self, *, everything: bool = False) -> None:
        with self._new_weights(self.params if everything else []):
            self.engine.publish(everything=everything)

    def assign(self, values: dict[ParamInfo, torch.Tensor]) -> None:
        wait_for_stream(self._comm.device)
        with self._new_weights(list(values)):
            self.engine.assign(values)

    @contextlib.contextmanager
    def _new_weights(self, replaced: list[ParamInfo]) -> Iterator[None]:
        with self.unguarded(), self._comm.inside("all-gathering the new weights"), outside_subclasses():
            yield
            # As in plain PyTorch, a graph built on the old weights can no longer be differentiated.
            torch.autograd.graph.increment_version(self.engine.grad_hooks.leaves)
        self.guard.note_new_values(replaced)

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
        """Leave a plain model, with blank weights where it was sharded. Not collective."""
        self.come_back()
        self.patches.undo()
        for info, record in self.guard.records.items():
            if record.holding is Holding.SHARD or record.is_part:
                released.leave_blank(info)
            elif info in self.guard.audit.blank:
                released.mark_as_blank(info.parameter)
        self._drop_shards()

    def _drop_shards(self) -> None:
        """A checkpoint handle, or the call that found a change, may keep this object alive for a while."""
        self.engine.masters.clear()
        self.mirror.release()

    def dissolve(self) -> None:
        """Leave a plain model with its full master weights, on the CPU where it was sharded. Collective."""
        guard, comm = self.guard, self._comm
        self.come_back()
        guard.pass_on_writes()
        sharded = [
            i for i, record in guard.records.items() if not record.is_master and i not in guard.resized
        ]
        with self.unguarded(), outside_subclasses():
            shards = [self.engine.masters[info] for info in sharded]
            fulls = dict(zip(sharded, gather_to_host(comm, shards, range(comm.size)), strict=True))
        self.patches.undo()
        for info in self.params:
            info.parameter.grad = None
            # A graph that the user holds may end in a node of another shape, such as that of a freed weight.
            was_freed = info in fulls and not info.is_trained
            if was_freed or info in guard.resized or info in guard.audit.at_rest.reshaped:
                forget_accumulation_node(info.parameter)
        for info, full in (fulls | guard.resized).items():
            is_whole = guard.records[info].holding is Holding.COPY and not guard.records[info].is_part
            info.parameter.data = full.to(comm.device if is_whole else CPU, info.master_dtype)
        self._drop_shards()
        for info in self.params:
            if info in guard.audit.blank:
                released.mark_as_blank(info.parameter)

    # What a checkpoint needs: see `LiveModel`.

    def shards(self) -> dict[str, Shard]:
        require_not_editing(self.guard, "saved or loaded")
        self._list_buffers()
        # The caller may write to offloaded weights, which an earlier pass may still be uploading.
        wait_for_stream(self._comm.device)
        masters = self.engine.masters
        with self.unguarded():
            shards = {info.name: masters[info].like(raw_data(masters[info].data)) for info in self.params}
        for key, buffer in self.buffers.persistent().items():
            if key not in self.aliases:
                shards[key] = Shard(
                    shape=tuple(buffer.shape),
                    data=buffer.data,
                    replica=self._comm.rank,
                    replicas=self._comm.size,
                )
        return shards

    def require_agreed_weights(self, call: str, *, allows_blanks: bool = False) -> None:
        require_not_editing(self.guard, "saved or loaded")
        self.guard.pass_on_writes()
        require_same_weights(self._comm, call, self.guard.audit, self.mesh.pipeline.rank)
        if self.guard.audit.blank and not allows_blanks:
            raise CheckpointError(str(blank_weights_error(self.guard.audit.blank)))

    def require_writable(self) -> None:
        self.guard.status.require_writable()

    def extra_state(self) -> dict[str, Any]:
        own = {key: module.get_extra_state() for key, module in self._with_extra_state().items()}
        with self.unguarded():
            return own | self._hooked_state().collect() | self.frozen_extra_state()

    def without_hooked(self, keys: Iterable[str]) -> list[str]:
        hooked = self._hooked_state()
        return [key for key in keys if not hooked.covers(key) or key.startswith(tuple(self.four_bit_layers))]

    def _hooked_state(self) -> HookedState:
        def blank(parameter: torch.Tensor) -> nn.Parameter:
            shape = info.shape if (info := self.find_param(parameter)) else parameter.shape
            return nn.Parameter(torch.empty(shape, dtype=parameter.dtype, device="meta"), False)

        return HookedState(self.module, blank)

    def frozen_extra_state(self) -> dict[str, torch.Tensor]:
        return {
            prefix + name: scales
            for prefix, layer in self.four_bit_layers.items()
            for name, scales in bitsandbytes.scales_of(layer).items()
        }

    def load_extra_state(self, state: dict[str, Any]) -> None:
        for key, module in self._with_extra_state().items():
            if key in state:
                module.set_extra_state(state[key])
        if hooked := {
            key: value for key, value in state.items() if not key.startswith(tuple(self.four_bit_layers))
        }:
            with self.unguarded():
                self._hooked_state().load(hooked)
        self._load_scales(state)

    def _load_scales(self, state: dict[str, Any]) -> None:
        for prefix, layer in self.four_bit_layers.items():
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


def _set_requires_grad(params: list[ParamInfo], value: bool) -> None:
    with outside_subclasses():
        for info in params:
            info.parameter.requires_grad = value
