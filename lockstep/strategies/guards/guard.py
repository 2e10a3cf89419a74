"""The one guard of a model's parameters, which makes them behave like plain ones on every backend."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch

from lockstep.errors import LockstepError
from lockstep.internals import tensor_data
from lockstep.internals.tensor_data import Intercepted, watch_data
from lockstep.internals.torch import as_subclass, outside_torch_functions
from lockstep.models.parameters import ParamInfo
from lockstep.models.records import Holding
from lockstep.patches import Patches, do_nothing, patched
from lockstep.pytree import tensors_in
from lockstep.ranks.requests import RequestServer
from lockstep.shards import box_shape
from lockstep.strategies.backends.base import BlockUse, Engine, ModelPlan
from lockstep.strategies.guards import access
from lockstep.strategies.guards.audit import WriteAudit
from lockstep.strategies.guards.interceptor import (
    MEMORY,
    ParamInterceptor,
    Use,
    intercepting_subclass,
)
from lockstep.strategies.guards.methods import guard_conversion
from lockstep.strategies.guards.sharded_tensor import TensorRequests
from lockstep.strategies.guards.state_dicts import ModelStateDicts
from lockstep.strategies.guards.weights import ModelStatus, ShardedWeight
from lockstep.strategies.guards.writes import FormerMemory, WriteWatch


class Gradients(Protocol):
    """`parameter.grad`, where the engine holds it sharded or scaled."""

    def get(self, info: ParamInfo) -> torch.Tensor | None: ...

    def set(self, info: ParamInfo, value: torch.Tensor | None, values_of: Callable[[Any], Any]) -> None: ...


class ParameterGuard:
    """It is built before the engine, which needs its callback, and gets the engine through `attach`."""

    def __init__(self, plan: ModelPlan, server: RequestServer) -> None:
        self.status = ModelStatus()
        self.requests = TensorRequests(plan.comm, server, plan.patches, is_served=plan.is_bridged)
        # Inside `strategy.edit`, the full master weights.
        self.editing: dict[ParamInfo, torch.Tensor] = {}
        # The values of sharded parameters that were given another shape, until the model is prepared again.
        self.resized: dict[ParamInfo, torch.Tensor] = {}
        self.gradients: Gradients | None = None
        self._plan = plan
        self._former = FormerMemory(plan.params, plan.comm.device)
        # What the user has put on parameters. An engine may add its own.
        self.attributes = {info: set(vars(info.given)) for info in plan.params}
        self._engine_attributes: dict[ParamInfo, set[str]] | None = None
        self._blocks: list[_BlockUse] = []
        self._depth = 0
        self._subclass: Callable[[type], type] = functools.cache(self._make_subclass)

    def block_use(self, params: list[ParamInfo]) -> BlockUse:
        self._blocks.append(block := _BlockUse(self, params))
        return block

    def attach(self, engine: Engine, *, shards_optimizer: bool) -> None:
        params, patches = self._plan.params, self._plan.patches
        self.records = records = engine.records()
        self._former.note_values({info.name: info.parameter for info in params})
        self.audit = WriteAudit(
            engine, records, self._former, may_move=not shards_optimizer, on_host=self.status.on_host
        )
        self.weights = {
            info: ShardedWeight(self.requests, index, records[info], engine, self.audit, self.status)
            for index, info in enumerate(params)
        }
        self.requests.finders["weight"] = list(self.weights.values()).__getitem__
        self._links = {
            id(info.parameter): _ParameterLink(self, weight) for info, weight in self.weights.items()
        }
        self.hides_gradients = shards_optimizer or self._plan.config.mixed_precision == "fp16"
        in_blocks = {info for block in self._blocks for info in block.params}
        self._outside_blocks = self.interceptor(
            info
            for info in params
            if info not in in_blocks
            and (not records[info].is_master or (self.hides_gradients and info.is_trained))
        )
        for block in self._blocks:
            block.interceptor = self.interceptor(block.params)
        for interceptor in [self._outside_blocks, *(block.interceptor for block in self._blocks)]:
            interceptor.set()
            patches.on_undo(interceptor.lift)
        self._engine_attributes = {
            info: vars(info.parameter).keys() - self.attributes[info] for info in params
        }
        after_new_layout = engine.compute_weights.choose_params if engine.compute_weights else do_nothing
        guard_conversion(self._plan.module, patches, self._plan.comm.device, params, after_new_layout)
        if shards_optimizer or not all(record.is_master for record in records.values()):
            is_whole = not any(record.is_part for record in records.values())
            # Under a bridge, the other ranks serve the master weights also to one that is sampling.
            is_local = is_whole and not self._plan.is_bridged
            ModelStateDicts(
                self._plan.module,
                self.requests,
                patches,
                self.pass_on_writes,
                lambda: is_local and engine.is_gathered,
            )
        patches.on_undo(watch_data())
        patches.on_undo(self.audit.at_rest.close)
        tensor_data.listeners.append(self.status)
        patches.on_undo(tensor_data.listeners.remove, self.status)
        patches.on_undo(self.requests.finders.clear)

    def take_over_aliases(self, earlier: "ParameterGuard") -> None:
        """The model has been prepared again, and the aliases that the user has kept go on standing for its weights."""
        by_id = {id(info.parameter): info for info in self.weights}
        pairs = {
            old: new
            for old in earlier.weights
            if (new := by_id.get(id(old.parameter))) and new.shape == old.shape
        }
        for old, new in pairs.items():
            before, weight = earlier.weights[old], self.weights[new]
            before.successor = weight
            access.move_aliases(before, weight)
            if before.handed_out:
                weight.handed_out, self.status.handed_out[weight] = before.handed_out, None
        self.status.copies_by_storage = earlier.status.copies_by_storage
        self.audit.take_over_aliases(earlier.audit, pairs)

    def remove_engine_attributes(self) -> None:
        """After a failure to start, that is all but the user's."""
        for info, own in self.attributes.items():
            added = vars(info.parameter).keys() - own
            if self._engine_attributes is not None:
                added &= self._engine_attributes[info]
            for name in added:
                del vars(info.parameter)[name]

    def interceptor(self, params: Iterable[ParamInfo]) -> ParamInterceptor:
        """For those of `params` that have none set."""
        tensors = [info.parameter for info in params if not isinstance(info.parameter, Intercepted)]
        return ParamInterceptor((tensor, self._subclass(type(tensor))) for tensor in tensors)

    def hold_on_host(self, values: dict[ParamInfo, torch.Tensor], patches: Patches) -> None:
        """Until `patches` are undone, all parameters are read from these `values`, and none can be written to."""
        patches.set(self.status, "is_offloaded", True)
        self.status.on_host.update(values)
        patches.on_undo(self.status.on_host.clear)
        interceptor = self.interceptor(values)
        interceptor.set()
        patches.on_undo(interceptor.lift)

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """For passes and steps, in which the parameters outside sharded blocks are ordinary ones."""
        self._depth += 1
        if self._depth == 1:
            self._outside_blocks.lift()
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                self._outside_blocks.set()

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """For the user's own code in the midst of a step."""
        self._outside_blocks.set()
        try:
            with patched(self, "_depth", 0):
                yield
        finally:
            if self._depth:
                self._outside_blocks.lift()

    @property
    def is_lifted(self) -> bool:
        return self._depth > 0

    def pass_on_writes(self) -> None:
        """Those to state dicts, before the weights are used. Collective where there was one."""
        for weight in list(self.status.handed_out):
            weight.pass_on_writes()
            for each in weight.handed_out:
                each.full = None
            weight.handed_out = [each for each in weight.handed_out if each.storage() is not None]
            if not weight.handed_out:
                del self.status.handed_out[weight]

    def note_new_values(self, params: list[ParamInfo]) -> None:
        """Lockstep has written the trained weights, and replaced those of `params` whatever they were."""
        self.requests.generation += 1
        self.audit.after_update()
        self.audit.note_new_values(params)
        for info in params:
            self.weights[info].handed_out = []

    def _make_subclass(self, kind: type) -> type:
        def plain_copy(parameter: Any, memo: Any = None) -> torch.Tensor:
            """Without what an engine has put on it."""
            own = self.attributes[self._links[id(parameter)].info]
            values = parameter.detach().clone()
            result = as_subclass(kind, values, parameter.requires_grad)
            vars(result).update(copy.deepcopy({k: v for k, v in vars(parameter).items() if k in own}, memo))
            return result

        def set_memory(parameter: Any, source: torch.Tensor) -> torch.Tensor:
            parameter.data = source
            return parameter

        return intercepting_subclass(
            kind,
            access.handle,
            link_for=staticmethod(lambda tensor: self._links[id(tensor)]),
            # PyTorch calls `__torch_function__` for none of these three.
            set_=set_memory,
            __deepcopy__=plain_copy,
            __reduce_ex__=lambda parameter, protocol: plain_copy(parameter).__reduce_ex__(protocol),
        )


class _BlockUse:
    """In its own calls, a sharded block's parameters are ordinary ones."""

    def __init__(self, guard: ParameterGuard, params: list[ParamInfo]) -> None:
        self.params = params
        self.interceptor = ParamInterceptor()
        self._guard = guard
        self._watch: WriteWatch

    def enter(self) -> None:
        self.interceptor.lift()
        self._watch = self._guard.audit.watch(self.params)

    def leave(self) -> None:
        self._guard.audit.finish(self._watch)
        self.interceptor.set()


class _ParameterLink(access.Link):
    source: ShardedWeight

    def __init__(self, guard: ParameterGuard, weight: ShardedWeight) -> None:
        super().__init__(weight)
        self.info, self._record, self._guard = weight.info, weight.record, guard

    def answer(self, tensor: torch.Tensor, use: Use) -> Any:
        guard = self._guard
        is_hidden = (
            self.info.is_trained
            and guard.hides_gradients
            and not (guard.is_lifted or self._record.is_in_pass())
        )
        if use.is_attribute and use.name == "grad" and is_hidden and guard.gradients:
            if not use.is_setter:
                return guard.gradients.get(self.info)
            return guard.gradients.set(self.info, use.args[1] if len(use.args) > 1 else None, use.values_of)
        if use.is_setter and use.name == "data":
            return self._assign(tensor, use)
        return super().answer(tensor, use)

    def _assign(self, tensor: torch.Tensor, use: Use) -> None:
        guard, info, value = self._guard, self.info, use.args[1]
        link = access.link_of(value)
        if value is tensor or (
            link and link.source is self.source and not link.geometry and not link.is_loose
        ):
            return
        values = use.values_of(value)
        if (target := self.as_it_is(tensor, use)) is not None:
            target.data = values
            return
        access.cut_aliases_loose(self.source)
        if values.shape == info.shape:
            self.source.ranks.write(self.source, self._without_rounding(values))
        else:
            guard.resized[info] = values

    def _without_rounding(self, values: torch.Tensor) -> torch.Tensor:
        """They may have been computed from a read of the rounded copy. What that left unchanged keeps its precision."""
        info = self.info
        if (
            self._record.holding is not Holding.COPY
            or self._record.is_part
            or info.compute_dtype == info.master_dtype
        ):
            return values
        exact = access.read(self.source, is_exact=True)
        values = values.to(exact)
        return torch.where(values == exact.to(info.compute_dtype), exact, values)

    def as_it_is(self, tensor: torch.Tensor, use: Use) -> torch.Tensor | None:
        guard, info, record = self._guard, self.info, self._record
        if use.concerns_object or use.name == "grad":
            return tensor
        if info in guard.editing or info in guard.resized:
            return guard.editing[info] if info in guard.editing else guard.resized[info]
        is_offloaded = guard.status.is_offloaded
        if record.is_master and (not is_offloaded or use.describes):
            return tensor
        # As for a state dict, which so takes no memory on the device.
        if record.is_master and use.name in ("data", "detach") and not use.is_setter:
            return guard.status.on_host[info]
        if (record.is_in_pass() and not is_offloaded) or (guard.is_lifted and use.describes):
            if use.describes:
                shape = box_shape(info.shape, record.box)
                return self.source.blank().new_empty((), dtype=info.compute_dtype).expand(shape)
            return record.unshard() if record.holding is Holding.SHARD else tensor
        if use.describes or use.name in MEMORY:
            return self.source.blank()
        return None

    def after_use(self, tensor: torch.Tensor, result: Any) -> None:
        # An assignment to `data` must leave these with the old values, as it does those that `data` gave.
        if self._record.is_master and self.info not in self._guard.editing:
            with outside_torch_functions():
                for each in tensors_in(result):
                    if type(each) is torch.Tensor and not each.requires_grad:
                        self._guard.audit.at_rest.on_alias(each)


def require_not_editing(guard: ParameterGuard, action: str) -> None:
    if guard.editing:
        raise LockstepError(f"A model can't be {action} inside strategy.edit. Do that before or after.")
