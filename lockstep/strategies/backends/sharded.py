"""What the engines of FSDP and ZeRO-3 share. The tracker decides when they communicate, and they move the bytes."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from lockstep.internals import torch as internals
from lockstep.models.compute_weights import ComputeWeights
from lockstep.models.parameters import ParamInfo
from lockstep.models.records import Holding, ParamRecord
from lockstep.strategies.backends.base import PASS_THROUGH, BackwardMode, Engine, EntryPoint, ModelPlan
from lockstep.strategies.backends.tracker import BlockUnit, UnshardTracker


class ShardedEngine(Engine):
    """A subclass shards the parameters, sets `masters` and `grad_hooks`, and then calls `adopt`."""

    parameters_are_masters = False
    shards_weights = True
    compute_weights: ComputeWeights

    def __init__(self, plan: ModelPlan, tracker: UnshardTracker) -> None:
        super().__init__(plan)
        self.can_gather = plan.fits_whole(plan.weight_bytes, part=0.4)
        self.order = tracker.schedule.order
        self.may_be_differentiated = False
        self._tracker = tracker
        self._schedule = tracker.schedule
        self._mode = PASS_THROUGH
        # Whether whole gradients wait for the last backward pass of an update.
        self._keeps_gradients = False
        self._owes_reduction = False
        self._gathered_depth = 0

    def adopt(self, blocks: list[BlockUnit], root: BlockUnit) -> None:
        self.root, self.units = root, [root, *blocks]
        self._unit_of = {info: unit for unit in self.units for info in unit.params}
        self._tracker.engines.append(self)
        self._within: dict[nn.Module, list[BlockUnit]] = {}
        for unit in self.units:
            self._schedule.add(unit)
        names = {module: name for name, module in self.plan.module.named_modules()}
        patches = self.plan.patches
        for unit in blocks:
            assert unit.block is not None
            patches.wrap(
                unit.block, "forward", self._call_part, unit, unit.block, "forward", names[unit.block]
            )
            for module in unit.modules:
                if any(True for _ in module.parameters()):
                    call = patches.wrap(
                        module,
                        internals.CALL_METHOD,
                        self._call_part,
                        unit,
                        module,
                        internals.CALL_METHOD,
                        names[module],
                    )
                    unit.entry_points.append((module, call))
        self._units_by_leaf = [self._unit_of.get(info) for info in self.trained]
        self.grad_hooks.after_each(self._on_gradient)

    def units_within(self, module: nn.Module) -> list[BlockUnit]:
        if module not in self._within:
            inner = set(module.modules())
            self._within[module] = [unit for unit in self.units if unit.block in inner]
        return self._within[module]

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(self.compute_weights.call, function, *args, **kwargs)
        if self._gathered_depth:
            return self._tracker.run(self.root, run)
        self.may_be_differentiated |= internals.will_be_differentiated()
        if self._tracker.is_computing and (self._schedule.is_in_pass or internals.is_in_backward_pass()):
            return self._tracker.run(self.root, run)
        assert isinstance(function, EntryPoint)
        with self._tracker.forward_pass(self, function):
            return self._tracker.run(self.root, run)

    def _call_part(
        self,
        unit: BlockUnit,
        module: nn.Module,
        method: str,
        name: str,
        call: Any,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if unit.open_calls:
            return call(*args, **kwargs)
        callbacks: Any = self.plan.callbacks

        def run(*args: Any, **kwargs: Any) -> Any:
            return self._tracker.run(unit, functools.partial(callbacks.compile_region, call, *args, **kwargs))

        return callbacks.route(EntryPoint(run, module, method, name), *args, **kwargs)

    def records(self) -> dict[ParamInfo, ParamRecord]:
        replicated = ParamRecord(holding=Holding.MASTER, after_write=self.compute_weights.drop)
        return dict.fromkeys(self.plan.params, replicated) | {
            info: self._record_of(info, unit) for info, unit in self._unit_of.items()
        }

    def _record_of(self, info: ParamInfo, unit: BlockUnit) -> ParamRecord:
        tracker = self._tracker

        def unshard() -> torch.Tensor | None:
            if not tracker.is_computing:
                return None
            tracker.unshard_for_read(unit)
            return info.current() if unit.open_calls else info.parameter

        return ParamRecord(
            holding=Holding.SHARD,
            has_values=lambda: unit.is_unsharded,
            has_values_everywhere=lambda: unit.is_held,
            is_in_pass=lambda: tracker.is_computing,
            unshard=unshard,
            after_write=functools.partial(unit.after_write, info),
        )

    @property
    def is_gathered(self) -> bool:  # type: ignore[override]
        return self._gathered_depth > 0

    @contextlib.contextmanager
    def backward_pass(self, mode: BackwardMode) -> Iterator[None]:
        self._mode = mode
        try:
            with self.compute_weights.in_place_if_kept():
                yield
            if mode.is_target and self.may_be_differentiated:
                self._owes_reduction = not self._reduces()
            with self.root.moving():
                self._finish_reductions()
            self.reshard(self._spent_by_backward())
        finally:
            self._mode = PASS_THROUGH

    def _reduces(self) -> bool:
        return self._mode.is_target and (self._mode.is_last or not self._keeps_gradients)

    def units_to_reduce(self) -> list[BlockUnit]:
        """In this backward pass, the last block first."""
        return [unit for unit in reversed(self.units) if unit.is_trained] if self._reduces() else []

    def _on_gradient(self, index: int) -> None:
        if self._mode.is_target and (unit := self._units_by_leaf[index]):
            unit.has_gradient = True

    def gradients(self) -> list[torch.Tensor | None]:
        with self.root.moving():
            if self._owes_reduction:
                for unit in reversed(self.units):
                    if unit.is_trained:
                        self._schedule.reduce(unit)
                self._finish_reductions()
                self._owes_reduction = False
            return self._gradient_shards()

    def has_late_gradients(self) -> bool:
        return any(unit.has_gradient for unit in self.units)

    def expect_late_gradients(self) -> None:
        self._owes_reduction = True
        self._schedule.distrust_last_pass()

    def clear_gradients(self) -> None:
        self._owes_reduction = False
        for unit in self.units:
            unit.has_gradient = False
        with self.root.moving():
            self._clear_gradients()

    def publish(self, *, everything: bool) -> None:
        self.compute_weights.drop()
        self._tracker.forget(self.units)
        self._schedule.reshard(list(self.units))
        with self.root.moving():
            self._publish_shards()
        self.may_be_differentiated &= bool(self._gathered_depth)
        if self._gathered_depth:
            self.before_all_gathers()
            self._schedule.hold(list(self.units))

    def reshard(self, units: list[BlockUnit]) -> None:
        if not self._gathered_depth:
            self._schedule.reshard(list(units))

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """Whatever a rank does inside changes nothing that the ranks must agree on."""
        missing = [unit for unit in self.units if not unit.is_held]
        if not self._gathered_depth:
            self.comm.roll_call("generate, or gathered")
            with self.comm.inside("all-gathering weights"):
                self.before_all_gathers()
                self._schedule.hold(list(self.units))
            self.after_forward_pass()
            self.may_be_differentiated = True
            self._tracker.note_forward_pass("gathered", is_regular=False)
        self._gathered_depth += 1
        try:
            yield
        finally:
            self._gathered_depth -= 1
            self.reshard(missing)

    def release(self) -> None:
        super().release()
        self._tracker.forget(self.units)
        self._tracker.engines.remove(self)
        self._schedule.remove(list(self.units))

    def before_all_gathers(self) -> None:
        """Have those that are queued from now on follow all earlier writes to the weights."""

    def after_forward_pass(self) -> None:
        """After its last all-gather."""

    @abc.abstractmethod
    def _spent_by_backward(self) -> list[BlockUnit]:
        """The held units to let go of at the end of a backward pass."""

    @abc.abstractmethod
    def _finish_reductions(self) -> None: ...

    @abc.abstractmethod
    def _gradient_shards(self) -> list[torch.Tensor | None]: ...

    @abc.abstractmethod
    def _clear_gradients(self) -> None: ...

    @abc.abstractmethod
    def _publish_shards(self) -> None: ...
