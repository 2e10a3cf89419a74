"""Knowing when this rank needs a sharded block's weights, and when its gradients are done.

`UnshardTracker` follows the calls of blocks, forward and backward, and tells the `CollectiveSchedule`.
"""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import nn

from lockstep.config import StrategyConfig
from lockstep.errors import LockstepError
from lockstep.internals import torch as internals
from lockstep.models.parameters import ParamInfo, laid_out
from lockstep.patches import PatchedMethod
from lockstep.pytree import replace_tensors, tensors_in
from lockstep.ranks.communicator import Communicator
from lockstep.strategies.backends.base import EntryPoint, ModelPlan
from lockstep.strategies.backends.schedule import Collective, CollectiveSchedule, Unit


class BlockUnit(Unit):
    """A block, or the rest of the model. Outside its own calls, any use of its parts is caught."""

    def __init__(
        self, block: nn.Module | None, params: list[ParamInfo], plan: ModelPlan, *, stays_unsharded: bool
    ) -> None:
        super().__init__(
            sum(info.numel for info in params), plan.comm.device, stays_unsharded=stays_unsharded
        )
        assert plan.callbacks is not None
        self.block = block
        # They have values only while the unit is unsharded.
        self.params = params
        self.is_trained = any(info.is_trained for info in params)
        self.modules = list(block.modules() if block else {m: 0 for info in params for m, _ in info.places})
        # What catches a call of one of its modules from outside the block.
        self.entry_points: list[tuple[nn.Module, PatchedMethod]] = []
        self.open_calls = 0
        # Counts changes of the weights.
        self.generation = 0
        self._use = plan.callbacks.block_use(params)

    def enter(self) -> None:
        self.users += 1
        self.open_calls += 1
        if self.open_calls == 1:
            for module, _ in self.entry_points:
                vars(module).pop(internals.CALL_METHOD, None)
            for info in self.params:
                if info.strides:
                    with internals.outside_subclasses():
                        info.swap(info.parameter, laid_out(info.parameter, info.strides))
            self._use.enter()

    def leave(self) -> None:
        self.users -= 1
        self.open_calls -= 1
        if not self.open_calls:
            self._use.leave()
            for module, entry_point in self.entry_points:
                vars(module)[internals.CALL_METHOD] = entry_point
            for info in self.params:
                if info.strides:
                    info.swap(info.current(), info.parameter)

    def after_write(self, info: ParamInfo) -> None:
        """This rank's shard of its master weights has changed. Not collective."""

    def copy_views(self, output: Any) -> Any:
        """Views of the weights that are returned, or stored on a module, would outlive their memory."""
        storages = {internals.storage_id(info.parameter) for info in self.params}

        def own(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.clone() if internals.storage_id(tensor) in storages else tensor

        for module in self.modules:
            for name, value in vars(module).items():
                if type(value) is torch.Tensor:
                    vars(module)[name] = own(value)
        return replace_tensors(own, output)


class TrackedEngine(Protocol):
    """What the tracker needs of a sharded engine."""

    root: BlockUnit
    units: list[BlockUnit]
    # Whether a backward pass may reach it, going by the calls since its last update.
    may_be_differentiated: bool

    def units_within(self, module: nn.Module) -> list[BlockUnit]: ...

    def units_to_reduce(self) -> list[BlockUnit]: ...

    def reshard(self, units: list[BlockUnit]) -> None: ...

    def before_all_gathers(self) -> None: ...

    def after_forward_pass(self) -> None: ...


@dataclasses.dataclass(kw_only=True, eq=False)
class Call:
    """One call of a block or of a model, with the units that it used."""

    units: dict[BlockUnit, int]
    parent: "Call | None"
    # On the tracker's clock, and as the numbers of the autograd nodes that it made.
    began: int
    first_node: int
    ended: int = 0
    end_node: int = 0
    is_reached: bool = False

    @property
    def has_nodes(self) -> bool:
        """False inside reentrant checkpointing, which builds the graph in the backward pass."""
        return self.end_node > self.first_node


class UnshardTracker:
    """Autograd runs later nodes first. So once it reaches a call, all calls that began after it are done."""

    def __init__(self, comm: Communicator, config: StrategyConfig) -> None:
        self.schedule = CollectiveSchedule(comm, replays=not config.dynamic_graph)
        self.engines: list[TrackedEngine] = []
        self._clock = itertools.count()
        self._stack: list[Call] = []
        self._awaiting_backward: list[Call] = []
        # Units that nodes outside any call will need, as those of a double backward.
        self._pinned: set[BlockUnit] = set()
        self._forward_kinds, self._are_regular, self._has_skipped = 0, True, False
        self._last_backward = next(self._clock)
        self._used: set[BlockUnit] = set()
        self._has_unsharded_for_read = False
        # Of the running backward pass.
        self._is_following = self._is_strategys = False
        self._open: list[Call] = []
        self._recomputed: dict[BlockUnit, int] = {}
        self._unreduced: list[Unit] = []

    @property
    def is_computing(self) -> bool:
        return bool(self._stack) or internals.is_in_backward_pass()

    # Forward

    @contextlib.contextmanager
    def forward_pass(self, engine: TrackedEngine, entry: EntryPoint) -> Iterator[None]:
        self._stop_following()
        is_differentiated = internals.will_be_differentiated()
        missing = [unit for unit in engine.units if not unit.is_held]
        gathers_all = all(unit.stays_unsharded for unit in missing) and (
            is_differentiated or entry.is_whole_model
        )
        kind = f"{engine.root.number} {is_differentiated} {entry.module.training} {len(missing)}"
        fixed = [Collective(unit) for unit in missing] if gathers_all or not missing else None
        self._begin(f"a call of {entry.name}", kind, is_backward=False, fixed=fixed)
        self._used, self._has_unsharded_for_read = set(), False
        try:
            yield
            is_complete = not self._has_unsharded_for_read and self._used.issuperset(
                engine.units_within(entry.module)
            )
            # Ranks that call different parts must find out, so those calls are always negotiated.
            is_regular = self.schedule.end(is_complete=is_complete, may_replay=entry.is_whole_model)
        finally:
            self.schedule.abandon()
        for each in self.engines:
            each.after_forward_pass()
        if not is_differentiated:
            engine.reshard(missing)
        elif fixed is None:
            self.note_forward_pass(f"{entry.name} {kind} {is_regular}", is_regular)
            self._has_skipped |= self.schedule.has_skipped

    def _begin(self, call: str, kind: str, *, is_backward: bool, fixed: list[Collective] | None) -> None:
        # A pass may all-gather any model's weights, since one model may call another.
        for engine in self.engines:
            engine.before_all_gathers()
        self.schedule.begin(call, kind, is_backward=is_backward, fixed=fixed)

    def note_forward_pass(self, kind: str, is_regular: bool) -> None:
        """The kind of a backward pass follows from the forward passes before it."""
        self._forward_kinds = zlib.crc32(kind.encode(), self._forward_kinds)
        self._are_regular &= is_regular

    def _forget_forward_passes(self) -> None:
        self._forward_kinds, self._are_regular, self._has_skipped = 0, True, False
        self._last_backward = next(self._clock)

    def run(self, unit: BlockUnit, function: Callable[[], Any]) -> Any:
        """Call `function` with the whole weights of `unit`."""
        parent = self._stack[-1] if self._stack else None
        call = Call(units={}, parent=parent, began=next(self._clock), first_node=internals.next_node_number())
        self._stack.append(call)
        try:
            self._use(unit)
            output = function()
            for used in call.units:
                output = used.copy_views(output)
        finally:
            self._stack.pop()
            for used in call.units:
                used.leave()
        if internals.is_in_backward_pass() or not internals.will_be_differentiated():
            return output
        call.end_node = call.first_node
        if torch.is_grad_enabled():
            output = replace_tensors(internals.untie_from_base, output)
            call.end_node = internals.next_node_number()
            for tensor in tensors_in(output):
                if tensor.grad_fn and internals.node_number(tensor.grad_fn) >= call.first_node:
                    tensor.register_hook(functools.partial(self._reach, call))
        call.ended = next(self._clock)
        if call.has_nodes or not torch.is_grad_enabled():
            self._awaiting_backward.append(call)
        return output

    def unshard_for_read(self, unit: BlockUnit) -> None:
        """A weight is read outside its block's call. It stays whole for the rest of the call that reads it."""
        self._has_unsharded_for_read = True
        self._use(unit)

    def pin(self, unit: BlockUnit) -> None:
        if unit not in self._pinned:
            self._pinned.add(unit)
            unit.users += 1

    def _use(self, unit: BlockUnit) -> None:
        if internals.is_in_backward_pass():
            self._recompute(unit)
        else:
            self.schedule.gather(unit)
        self._used.add(unit)
        if self._stack and unit not in self._stack[-1].units:
            self._stack[-1].units[unit] = unit.generation
            unit.enter()

    def forget(self, units: list[BlockUnit]) -> None:
        """Their weights are about to change, so no earlier call of them can be differentiated."""
        self._stop_following()
        for unit in units:
            unit.generation += 1
            unit.users -= unit in self._pinned
        self._pinned.difference_update(units)
        gone = set(units)
        self._awaiting_backward = [call for call in self._awaiting_backward if gone.isdisjoint(call.units)]

    # Backward

    @contextlib.contextmanager
    def backward_pass(self, loss: torch.Tensor, retain_graph: bool) -> Iterator[None]:
        """Around the strategy's own backward pass, inside the engines' contexts."""
        self._stop_following()
        involved = [engine for engine in self.engines if engine.may_be_differentiated]
        self._unreduced = [unit for engine in reversed(involved) for unit in engine.units_to_reduce()]
        are_held = all(unit.is_held for engine in involved for unit in engine.units)
        fixed = [Collective(unit, is_gather=False) for unit in self._unreduced] if are_held else None
        self._begin_pass("backward", fixed)
        calls = self._awaiting_backward
        # A graph that is older than the last backward pass doesn't show in the kind.
        is_complete = not self._has_skipped and any(call.began > self._last_backward for call in calls)
        try:
            with contextlib.ExitStack() as hooks:
                if not are_held:
                    reached = self._hook_side_exits(loss, hooks)
                    is_complete &= all(
                        call in reached
                        for call in calls
                        if call.has_nodes and call.began > self._last_backward
                    )
                    calls = [call for call in calls if call in reached or not call.has_nodes]
                self._follow(calls, is_strategys=True)
                yield
            self._close_all()
            self._unpin()
            self.schedule.reduce_ready(self._unreduced, lambda _: True)
            self.schedule.end(is_complete=is_complete, may_replay=self._are_regular)
        finally:
            self._stop_following()
        self._forget_forward_passes()
        if not retain_graph:
            self._awaiting_backward = [c for c in self._awaiting_backward if c.has_nodes and not c.is_reached]

    def _begin_pass(self, call: str, fixed: list[Collective] | None) -> None:
        held = [sum(unit.is_held for unit in engine.units) for engine in self.engines]
        kind = f"{self._forward_kinds} {held} {[unit.number for unit in self._unreduced]}"
        self._begin(call, kind, is_backward=True, fixed=fixed)
        self._owns_pass = True

    def _hook_side_exits(self, loss: torch.Tensor, hooks: contextlib.ExitStack) -> set[Call]:
        """A value may leave a call by other ways than its result, as a stored loss term does. Only the graph tells."""
        calls = sorted(
            (call for call in self._awaiting_backward if call.has_nodes), key=lambda call: call.began
        )
        starts = [call.first_node for call in calls]
        owners: dict[Any, Call | None] = {}
        pending: list[tuple[Any, Call | None]] = [(loss.grad_fn, None)] if loss.grad_fn and calls else []
        while pending:
            node, caller = pending.pop()
            if node not in owners:
                number = internals.node_number(node)
                index = bisect.bisect_right(starts, number)
                owner = calls[index - 1] if index else None
                while owner and number >= owner.end_node:
                    owner = owner.parent
                owners[node] = owner
                pending += [(child, owner) for child, _ in node.next_functions if child is not None]
            if (owner := owners[node]) and owner is not caller and not (caller and owner is caller.parent):
                hooks.enter_context(node.register_prehook(functools.partial(self._reach, owner)))
        return {outer for call in set(owners.values()) for outer in _with_parents(call)}

    def _follow(self, calls: list[Call], *, is_strategys: bool) -> None:
        self._is_following, self._is_strategys = True, is_strategys
        self._done_from: float = math.inf
        self._task: int | None = None
        self._recomputing_node: int | None = None
        self._first_calls: dict[Unit, Call] = {}
        for call in sorted(calls, key=lambda call: -call.began):
            self._first_calls |= dict.fromkeys(call.units, call)

    def _follow_callers_pass(self) -> None:
        """`torch.autograd.grad` needs whole weights too, and reduces nothing."""
        if not self._is_following:
            self._follow([], is_strategys=False)
            self._owns_pass = False
            internals.after_backward_pass(self._end_callers_pass)
        if self._task is None:
            self._task = internals.backward_pass_id()

    def _end_callers_pass(self) -> None:
        self._close_all()
        if self._owns_pass:
            self.schedule.end(is_complete=False, may_replay=False)
        self._stop_following()

    def _reach(self, call: Call, _: object) -> None:
        self._follow_callers_pass()
        if any(unit.generation != generation for unit, generation in call.units.items()):
            raise LockstepError(
                "This loss was computed before the model's last update, or before it changed. "
                "Run the forward pass again."
            )
        if call in self._open:
            return
        # The nodes of a double backward are in no known order.
        if not self._pinned:
            self._done_from = min(self._done_from, call.ended)
            self._advance(call.end_node)
        for outer in reversed(list(_with_parents(call))):
            if outer not in self._open:
                self._open.append(outer)
                outer.is_reached = self._is_strategys
                for unit in outer.units:
                    unit.users += 1
                for unit in outer.units:
                    self._gather_in_backward(unit)
                    if torch.is_grad_enabled():
                        self.pin(unit)

    def _recompute(self, unit: BlockUnit) -> None:
        """Activation checkpointing runs blocks again, and needs their weights until its node is done."""
        self._follow_callers_pass()
        node = self._recomputing_node
        if internals.backward_pass_id() == self._task and node != internals.running_node_number():
            # The last recomputation is over, and with it the calls that it stood for.
            if node is not None:
                for call in self._first_calls.values():
                    if call.first_node > node:
                        self._done_from = min(self._done_from, call.began - 1)
            self._recomputing_node = node = internals.running_node_number()
            self._advance(node + 1)
        if unit not in self._recomputed:
            self._recomputed[unit] = node or 0
            unit.users += 1
        self._gather_in_backward(unit)

    def _gather_in_backward(self, unit: BlockUnit) -> None:
        if not unit.is_unsharded and not self.schedule.is_in_pass:
            self._begin_pass("torch.autograd.grad", None)
        self.schedule.gather(unit)

    def _advance(self, done_node: float) -> None:
        """All nodes from the number `done_node` up have run."""
        for call in [call for call in self._open if call.first_node >= done_node]:
            self._open.remove(call)
            for unit in call.units:
                unit.users -= 1
        for unit in [unit for unit, node in self._recomputed.items() if node >= done_node]:
            del self._recomputed[unit]
            unit.users -= 1
        if self._unreduced and done_node >= 0:
            self.schedule.reduce_ready(self._unreduced, self._is_ready)

    def _is_ready(self, unit: Unit) -> bool:
        first = self._first_calls.get(unit)
        return not unit.users and (first is None or first.began > self._done_from)

    def _close_all(self) -> None:
        self._advance(-1)

    def _unpin(self) -> None:
        while self._pinned:
            self._pinned.pop().users -= 1

    def _stop_following(self) -> None:
        """Also after an exception, which skips autograd's callbacks."""
        if self._is_following or self._unreduced:
            self._close_all()
            self._is_following, self._unreduced = False, []
            if self._owns_pass:
                self.schedule.abandon()


def _with_parents(call: Call | None) -> Iterator[Call]:
    while call:
        yield call
        call = call.parent
