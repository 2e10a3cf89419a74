"""ZeRO-3: each rank holds a piece of every parameter, and blocks are gathered as they run.

DeepSpeed's own hooks gather layer by layer, and lose their place when ranks use different parameters. Here
a whole block is one gather and one reduction, at points that are the same on every rank.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lockstep.data.batches import replace_tensors, tensors_in
from lockstep.errors import LockstepError
from lockstep.host_memory import BlankBuffers
from lockstep.internals import deepspeed as internals
from lockstep.internals.torch import is_in_backward_pass, untie_from_base
from lockstep.overrides import override
from lockstep.ranks.process_group import ProcessGroupTeam
from lockstep.shards import Shard
from lockstep.strategies.backends.base import BYSTANDER, Engine, ParameterHolder, Plan, Role
from lockstep.strategies.backends.zero3_units import GatheredUnit
from lockstep.strategies.backends.zero_config import engine_config, start_engine
from lockstep.strategies.models.guards import refuse_double_backward
from lockstep.strategies.models.slots import Slot
from lockstep.strategies.models.taps import GradientTaps, accumulation_node
from lockstep.transfers import wait_for_stream


class Zero3Engine(Engine):
    parameters_are_masters = False

    def __init__(self, plan: Plan, team: ProcessGroupTeam) -> None:
        super().__init__(plan)
        config = engine_config(plan)
        zero = config["zero_optimization"]
        self._partition_model(config, team)
        threshold = zero.get("stage3_param_persistence_threshold", 0) if self.trained else 0
        self._units = [GatheredUnit(unit.slots, persistence_threshold=threshold) for unit in plan.units]
        self._prefetch_size = zero.get("stage3_prefetch_bucket_size", 1)
        self.can_gather = plan.fits_whole(plan.weight_bytes, part=0.4)
        self._choose_residents(zero)
        self._overrides = [
            override(unit.block, "forward", functools.partial(self._run, gathered, unit.block.forward))
            for unit, gathered in zip(plan.units, self._units, strict=True)
            if unit.block is not None
        ]
        self._role = BYSTANDER
        self._clock = itertools.count()
        self._previous: dict[str, GatheredUnit | None] = {}
        # Units that the running backward pass has entered, and those whose gradients wait in the bucket.
        self._open: list[GatheredUnit] = []
        self._in_bucket: set[GatheredUnit] = set()
        self._called: set[GatheredUnit] = set()
        self._holds_weights = False
        self._pins = 0
        self._generation = 0

    def _partition_model(self, config: dict[str, Any], team: ProcessGroupTeam) -> None:
        nodes = []
        for unit in self.plan.units:
            for slot in unit.slots:
                slot.vacate(team.device, slot.compute_dtype if slot.is_trained else slot.master_dtype)
            nodes += [accumulation_node(slot.parameter) for slot in unit.slots if slot.is_trained]
            with internals.building(team), BlankBuffers():
                internals.partition_parameters(ParameterHolder(s.parameter for s in unit.slots), config, team)
            internals.pin_pieces_together([slot.parameter for slot in unit.slots if not slot.is_trained])
        if self.trained:
            self.native = start_engine(self.plan, team)
            self._partition = internals.PiecewisePartition(self.native)
        self.taps = GradientTaps([slot.parameter for slot in self.trained])
        self.masters = {slot: self._master_of(slot) for slot in self.plan.slots}
        for slot, master in self.masters.items():
            slot.deliver(team, master)
        if self.trained:
            self._partition.publish()

    def _master_of(self, slot: Slot) -> Shard:
        padded = (
            self._partition.master_of(slot.parameter)
            if slot.is_trained
            else internals.piece_of(slot.parameter)
        )
        start = min(self.team.rank * len(padded), slot.numel)
        return Shard(shape=slot.shape, data=padded[: slot.numel - start], start=start)

    def _choose_residents(self, zero: dict[str, Any]) -> None:
        """The last blocks stay gathered as far as there is room, as the backward pass needs them first."""
        limits = [
            zero[key] for key in ("stage3_max_live_parameters", "stage3_max_reuse_distance") if key in zero
        ]
        fits = self.plan.fits_whole(self.plan.weight_bytes) and not self.plan.config.offload_parameters
        room = 0 if not self.trained else min(limits) if limits else float("inf") if fits else 0
        for unit in reversed(self._units):
            room -= unit.numel
            unit.is_resident = room >= 0

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._previous["forward"] = None
        output = self._run(self._units[-1], function, *args, **kwargs)
        if not self._holds_weights and not self._pins:
            self._free_all(for_good=False)
        return output

    def _run(self, unit: GatheredUnit, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_in_backward_pass():
            # Activation checkpointing runs the block again.
            self._enter(unit)
            return function(*args, **kwargs)
        unit.gather()
        self._prefetch_after(unit, "forward")
        began = next(self._clock)
        output = function(*args, **kwargs)
        is_differentiable = False
        if torch.is_grad_enabled():
            output = replace_tensors(untie_from_base, output)
            hook = functools.partial(self._before_backward, unit, next(self._clock), self._generation)
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(hook)
                    is_differentiable = True
            # Gradients may also come by a way that the outputs don't show, such as a stored loss term.
            is_differentiable |= bool(unit.trained)
        if is_differentiable:
            self._holds_weights = True
            if unit not in self._called:
                self._called.add(unit)
                unit.first_call = began
        is_needed_next = unit is self._units[-1] and self._holds_weights
        if not self._pins and not is_needed_next:
            if torch.is_grad_enabled() or self._holds_weights:
                unit.rest()
            else:
                unit.free(for_good=False)
        return output

    def _prefetch_after(self, unit: GatheredUnit, direction: str) -> None:
        if previous := self._previous.get(direction):
            previous.successors[direction] = unit
        self._previous[direction] = unit
        room, seen = self._prefetch_size, {unit}
        following = unit.successors.get(direction)
        while room > 0 and following is not None and following not in seen:
            following.prefetch()
            seen.add(following)
            room -= following.numel
            following = following.successors.get(direction)

    def _before_backward(self, unit: GatheredUnit, ended: int, generation: int, _: torch.Tensor) -> None:
        refuse_double_backward()
        if generation != self._generation:
            raise LockstepError(
                "This loss was computed before the model's last update. Run the forward pass again."
            )
        # Autograd has run all that came after this call, so units that were first called later are done.
        for later in [u for u in self._open if u.first_call is not None and u.first_call > ended]:
            self._leave(later)
        if unit not in self._open:
            self._enter(unit)
            self._prefetch_after(unit, "backward")

    def _enter(self, unit: GatheredUnit) -> None:
        if unit in self._in_bucket:
            self._flush()
        unit.gather()
        if unit not in self._open:
            self._open.append(unit)

    def _leave(self, unit: GatheredUnit) -> None:
        self._open.remove(unit)
        if self._role.is_target and unit.trained:
            self.order.note("reduce", self._units.index(unit))
            for parameter in reversed(unit.trained):
                self._partition.reduce(parameter)
            self._in_bucket.add(unit)
        if not self._pins:
            unit.rest()

    def _flush(self) -> None:
        if self._in_bucket:
            self._partition.finish_reduction()
            self._in_bucket.clear()

    @contextlib.contextmanager
    def backward_pass(self, role: Role) -> Iterator[None]:
        self._role, self._previous["backward"] = role, None
        self._open.clear()
        try:
            # The rest of the model may be reached by a way that no output shows.
            if role.is_target and self._units[-1] in self._called:
                self._enter(self._units[-1])
            yield
            was_reached = bool(self._open)
            while self._open:
                self._leave(self._open[-1])
            self._flush()
        finally:
            self._role = BYSTANDER
        if was_reached:
            self._called.clear()
        if was_reached and not self.trained and not self._pins:
            self._holds_weights = False
            self._free_all(for_good=False)

    def gradients(self) -> list[torch.Tensor | None]:
        if unreduced := [slot.name for slot in self.trained if slot.parameter.grad is not None]:
            raise LockstepError(
                f"{unreduced[0]} got a gradient from outside its block's forward pass, which ZeRO-3 can't "
                "follow. Use the parameter only inside that block, or use ddp, zero1 or zero2."
            )
        if self.plan.config.offload_optimizer:
            wait_for_stream(self.team.device)
        pieces = [self._partition.gradient_of(slot.parameter) for slot in self.trained]
        return [
            None if piece is None else piece[: len(self.masters[slot].data)]
            for slot, piece in zip(self.trained, pieces, strict=True)
        ]

    def clear_gradients(self) -> None:
        self._partition.clear_gradients()
        self._in_bucket.clear()

    def publish(self, *, everything: bool) -> None:
        self._free_all(for_good=True)
        if self.trained:
            self._partition.publish()
        self._holds_weights = False
        self._called.clear()
        self._generation += 1
        for unit in self._units if self._pins else ():
            unit.gather()

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        if not self._pins:
            self.team.roll_call("generate, or gathered")
            with self.team.inside("gathering weights"):
                for unit in self._units:
                    unit.gather()
        self._pins += 1
        try:
            yield
        finally:
            self._pins -= 1
            if not self._pins and not self._holds_weights:
                self._free_all(for_good=False)
            elif not self._pins:
                for unit in self._units[:-1]:
                    unit.rest()

    def release(self) -> None:
        super().release()
        for change in self._overrides:
            change.remove()
        if self.native is not None:
            self.native.destroy()

    def _free_all(self, *, for_good: bool) -> None:
        for unit in self._units:
            unit.free(for_good=for_good)
