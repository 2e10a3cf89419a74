"""A model whose weights lie in the buffers of DeepSpeed's ZenFlow engine.

That engine changes weights as soon as it has reduced a gradient. So it gets none before `step`, and each
rank keeps its own sums until then. This is what allows accumulation, and skipping an update.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lockstep.errors import ConfigError
from lockstep.internals import deepspeed as internals
from lockstep.internals.zenflow import ZenFlow
from lockstep.ranks.process_group import ProcessGroupTeam
from lockstep.strategies.backends.base import Engine, ParameterHolder, Plan, Role
from lockstep.strategies.backends.replicated import whole_shard
from lockstep.strategies.backends.zero_config import engine_config
from lockstep.strategies.models.slots import Slot
from lockstep.strategies.models.taps import GradientTaps
from lockstep.strategies.models.working_copies import WorkingCopies


def matrix_shape(slot: Slot) -> tuple[int, ...]:
    """ZenFlow knows matrices and vectors. A convolution's columns are its inputs at each kernel position."""
    rows, columns = math.prod(slot.shape[:1]), math.prod(slot.shape[1:])
    return (rows, columns) if rows > 1 and columns > 1 else (slot.numel,)


def trained_groups(plan: Plan) -> dict[int, list[Slot]]:
    """By their number in the optimizer. Groups with nothing to train are left out."""
    assert plan.optimizer is not None
    slots = {id(slot.given): slot for slot in plan.trained}
    groups = [
        [slots[id(p)] for p in group["params"] if id(p) in slots] for group in plan.optimizer.param_groups
    ]
    return {number: members for number, members in enumerate(groups) if members}


class ZenFlowEngine(Engine):
    # The host has a copy of them, which would undo a change.
    parameters_are_masters = False

    def __init__(self, plan: Plan, team: ProcessGroupTeam) -> None:
        super().__init__(plan)
        for slot in plan.slots:
            if slot.is_trained:
                slot.vacate(team.device, slot.compute_dtype)
            else:
                slot.arrive(team, team.device)
        matrices = {slot: nn.Parameter(slot.parameter.data.view(matrix_shape(slot))) for slot in self.trained}
        self.groups = trained_groups(plan)
        self.native = _start(
            plan, team, [[matrices[slot] for slot in group] for group in self.groups.values()]
        )
        self.zenflow = ZenFlow(self.native, list(matrices.values()), team)
        for slot, matrix in matrices.items():
            slot.parameter.data = matrix.data.view(slot.shape)
        # Only the model's own weights are always current: the host's lag in the selected columns.
        self.masters = {slot: whole_shard(slot, team) for slot in plan.slots}
        for slot in self.trained:
            slot.deliver(team, self.masters[slot])
        # Whether the weights have been written to since the last step.
        self.has_new_weights = True
        frozen = [slot for slot in plan.slots if not slot.is_trained]
        self._copies = WorkingCopies(frozen, team.device, lasting=True)
        self._sums: list[torch.Tensor | None] = [None] * len(self.trained)
        self.taps = GradientTaps([slot.parameter for slot in self.trained])
        self.taps.after_each(self._on_gradient)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._copies.in_place():
            return function(*args, **kwargs)

    def backward_pass(self, role: Role) -> contextlib.AbstractContextManager[None]:
        return self._copies.in_place_if_kept()

    def _on_gradient(self, index: int) -> None:
        leaf, so_far = self.taps.leaves[index], self._sums[index]
        if leaf.grad is not None:
            # A single gradient needs no wider type.
            self._sums[index] = leaf.grad if so_far is None else so_far.float().add_(leaf.grad)
            leaf.grad = None

    def gradients(self) -> list[torch.Tensor | None]:
        """This rank's own: reducing them is part of ZenFlow's step."""
        return list(self._sums)

    def clear_gradients(self) -> None:
        self._sums = [None] * len(self.trained)

    def publish(self, *, everything: bool) -> None:
        if everything:
            self.has_new_weights = True
            self._copies.drop()

    def release(self) -> None:
        super().release()
        self._copies.drop()
        self.clear_gradients()
        self.zenflow.close()
        for slot in self.trained:
            data = slot.parameter.data
            slot.parameter.data = data.to(slot.master_dtype, copy=True, memory_format=torch.contiguous_format)


def _start(plan: Plan, team: ProcessGroupTeam, groups: list[list[nn.Parameter]]) -> Any:
    """Not through Accelerate, which refuses the `optimizer` block that ZenFlow needs beside real groups."""
    import deepspeed

    config = engine_config(plan)
    # Selection is timed at each step, once an epoch's length is known. The groups' settings come then too.
    config["zero_optimization"]["zenflow"].pop("steps_per_epoch")
    config["optimizer"] = {"type": "AdamW", "params": {"lr": 0.0}}
    config["bf16"] = {"enabled": plan.config.mixed_precision == "bf16"}
    # ZenFlow's reduction never fills the wider buffer that this would ask for.
    del config["data_types"]
    try:
        with internals.building(team):
            holder = ParameterHolder(matrix for group in groups for matrix in group)
            members = [{"params": group} for group in groups]
            return deepspeed.initialize(model=holder, model_parameters=members, config=config)[0]
    except (AssertionError, ValueError) as error:
        raise ConfigError(f"DeepSpeed refuses this config: {error}") from error
