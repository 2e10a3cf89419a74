"""DeepSpeed ZeRO. Stages 0 to 2, in which every rank computes with whole weights, are here."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lockstep.config import StrategyConfig
from lockstep.errors import ConfigError, LockstepError
from lockstep.internals import deepspeed as internals
from lockstep.ranks.process_group import ProcessGroupTeam
from lockstep.shards import Shard
from lockstep.strategies.backends.base import BYSTANDER, Backend, Engine, Plan, Role
from lockstep.strategies.backends.replicated import ReplicatedEngine, whole_shard
from lockstep.strategies.backends.zero3 import Zero3Engine
from lockstep.strategies.backends.zero_config import start_engine
from lockstep.strategies.models.slots import Slot
from lockstep.strategies.models.taps import GradientTaps
from lockstep.strategies.models.working_copies import WorkingCopies


class Zero0Engine(ReplicatedEngine):
    def __init__(self, plan: Plan, team: ProcessGroupTeam) -> None:
        super().__init__(plan)
        self.native = start_engine(plan, team)

    def reduce(self) -> None:
        self.native.set_gradient_accumulation_boundary(True)
        self.native.allreduce_gradients()

    def release(self) -> None:
        super().release()
        self.native.destroy()


class FlatZeroEngine(Engine):
    """Stages 1 and 2. The second reduces after every backward pass, and so never holds whole gradients."""

    def __init__(self, plan: Plan, team: ProcessGroupTeam) -> None:
        super().__init__(plan)
        for slot in plan.slots:
            if slot.is_trained:
                slot.vacate(team.device, slot.compute_dtype)
            else:
                slot.arrive(team, team.device)
        self.native = start_engine(plan, team)
        self._partition = internals.FlatPartition(self.native)
        self._stretches = {slot: self._stretch_of(slot) for slot in self.trained}
        self.masters = {slot: self._master_of(slot) for slot in plan.slots}
        for slot in self.trained:
            slot.deliver(team, self.masters[slot])
        self._partition.publish()
        self.parameters_are_masters = self._partition.is_master_live
        frozen = [slot for slot in plan.slots if not slot.is_trained]
        self._copies = WorkingCopies(frozen, team.device, lasting=True)
        self.taps = GradientTaps([slot.parameter for slot in self.trained])
        self.taps.after_each(self._on_gradient)
        self._addresses = [leaf.data_ptr() for leaf in self.taps.leaves]
        self._reduces_each_pass = plan.config.zero_stage == 2
        self._role = BYSTANDER
        self._is_reduced = False
        # Gradients enter the bucket last parameter first, on all ranks alike, whichever were used.
        self._waiting = 0
        self._is_ready: list[bool] = []

    def _stretch_of(self, slot: Slot) -> slice:
        """Where this rank's piece of a parameter lies in its partition."""
        begin = self._partition.offset_of(slot.parameter) - self._partition.start
        length = len(self._partition.master)
        return slice(min(max(begin, 0), length), min(max(begin + slot.numel, 0), length))

    def _master_of(self, slot: Slot) -> Shard:
        if not slot.is_trained:
            return whole_shard(slot, self.team)
        start = min(max(self._partition.start - self._partition.offset_of(slot.parameter), 0), slot.numel)
        return Shard(shape=slot.shape, data=self._partition.master[self._stretches[slot]], start=start)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._copies.in_place():
            return function(*args, **kwargs)

    @contextlib.contextmanager
    def backward_pass(self, role: Role) -> Iterator[None]:
        reduces = role.is_target and (role.is_last or self._reduces_each_pass)
        if role.is_target:
            self._is_reduced = False
        self._waiting, self._is_ready = len(self.trained), [False] * len(self.trained)
        self._role = Role(is_target=role.is_target, is_last=reduces, overlaps=reduces and role.overlaps)
        try:
            with self._copies.in_place_if_kept():
                yield
        finally:
            self._role = BYSTANDER
        if reduces:
            self._reduce_rest()

    def _on_gradient(self, index: int) -> None:
        if not self._role.is_target:
            return
        if index >= self._waiting:
            raise LockstepError(
                f"{self.trained[index].name} got a second gradient in one backward pass, after its first was "
                "reduced. If the model uses torch.utils.checkpoint, pass use_reentrant=False."
            )
        self._partition.accumulate(self.taps.leaves[index])
        self._is_ready[index] = True
        while self._role.overlaps and self._waiting and self._is_ready[self._waiting - 1]:
            self._waiting -= 1
            self._partition.reduce(self.taps.leaves[self._waiting])

    def _reduce_rest(self) -> None:
        for leaf in reversed(self.taps.leaves[: self._waiting]):
            self._partition.reduce(leaf)
        self._partition.finish_reduction()
        self._is_reduced = True

    def gradients(self) -> list[torch.Tensor | None]:
        if self._addresses != [leaf.data_ptr() for leaf in self.taps.leaves]:
            raise LockstepError(
                "A parameter was given new memory, as by `parameter.data = ...`, where ZeRO would no longer "
                "update it. Use strategy.load_full_state_dict."
            )
        if not self._is_reduced:
            self._waiting = len(self.trained)
            self._reduce_rest()
        flat = self._partition.gradient()
        return [flat[stretch] for stretch in self._stretches.values()]

    def clear_gradients(self) -> None:
        self._partition.clear_gradients()
        self._is_reduced = False

    def publish(self, *, everything: bool) -> None:
        self._partition.publish()
        if everything:
            self._copies.drop()

    def release(self) -> None:
        super().release()
        self._copies.drop()
        self.native.destroy()
        # Outside the engine the model is an ordinary one, which could be trained again.
        for slot in self.trained:
            slot.parameter.data = slot.parameter.data.to(slot.master_dtype, copy=True)
            vars(slot.parameter).clear()


class ZeroBackend(Backend):
    team: ProcessGroupTeam

    def __init__(self, team: ProcessGroupTeam, config: StrategyConfig) -> None:
        super().__init__(team, config)
        internals.load(team.device)
        self.shards_optimizer = config.zero_stage != 0
        self.shards_weights = config.zero_stage == 3
        self.uses_host_adam = config.offload_optimizer

    def check(self, plan: Plan) -> None:
        for slot in plan.trained if self.shards_optimizer else []:
            if slot.master_dtype != torch.float32:
                raise ConfigError(
                    f"ZeRO keeps its masters in float32, but {slot.name} is {slot.master_dtype}. Convert the "
                    "model, or use ddp or fsdp."
                )

    def create_engine(self, plan: Plan) -> Engine:
        if self.shards_weights:
            return Zero3Engine(plan, self.team)
        if not plan.trained:
            return ReplicatedEngine(plan)
        return FlatZeroEngine(plan, self.team) if self.shards_optimizer else Zero0Engine(plan, self.team)

    def close(self) -> None:
        internals.forget_process_group(self.team)


def create_backend(team: ProcessGroupTeam, config: StrategyConfig) -> Backend:
    if config.deepspeed and config.deepspeed.zenflow is not None:
        from lockstep.strategies.backends.zenflow import ZenFlowBackend

        return ZenFlowBackend(team, config)
    return ZeroBackend(team, config)
