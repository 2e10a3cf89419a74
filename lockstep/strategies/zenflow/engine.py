"""A model whose weights lie in the buffers of DeepSpeed's ZenFlow engine.

That engine changes weights as soon as it has reduced a gradient. So it gets none before `step`, and each
rank keeps its own sums until then. This is what allows accumulation, and skipping an update.
"""

import contextlib
import dataclasses
import functools
import math
import os
import sys
from typing import Any

import torch
from torch import nn

from lockstep.internals.zenflow import ZenFlow
from lockstep.models.hooks import GradientHooks
from lockstep.models.parameters import ParamInfo
from lockstep.models.records import ParamRecord
from lockstep.ranks.communicator import Communicator
from lockstep.strategies.backends.base import BackwardMode, ModelPlan, ParameterHolder
from lockstep.strategies.backends.zero import FlatBufferEngine
from lockstep.strategies.backends.zero_config import building, engine_config


def matrix_shape(info: ParamInfo) -> tuple[int, ...]:
    """ZenFlow knows matrices and vectors. A convolution's columns are its inputs at each kernel position."""
    rows, columns = math.prod(info.shape[:1]), math.prod(info.shape[1:])
    return (rows, columns) if rows > 1 and columns > 1 else (info.numel,)


def trained_groups(plan: ModelPlan) -> dict[int, list[ParamInfo]]:
    """By their number in the optimizer. Groups with nothing to train are left out."""
    assert plan.optimizer is not None
    params = {id(info.given): info for info in plan.trained}
    groups = [
        [params[id(p)] for p in group["params"] if id(p) in params] for group in plan.optimizer.param_groups
    ]
    return {number: members for number, members in enumerate(groups) if members}


class ZenFlowEngine(FlatBufferEngine):
    # The host has a copy of them, which would undo a change.
    parameters_are_masters = False

    def __init__(self, plan: ModelPlan) -> None:
        super().__init__(plan)
        matrices = {info: nn.Parameter(info.parameter.data.view(matrix_shape(info))) for info in self.trained}
        self.groups = trained_groups(plan)
        self.native = _start(plan, [[matrices[info] for info in group] for group in self.groups.values()])
        self.zenflow = ZenFlow(
            self.native, list(matrices.values()), self.mesh.shard.rank, _own_cores(self.comm)
        )
        for info, matrix in matrices.items():
            info.parameter.data = matrix.data.view(info.shape)
        # Only the model's own weights are always current: the host's lag in the selected columns.
        self.masters = {info: info.as_replica(self.mesh) for info in plan.params}
        for info in self.trained:
            info.fill_shard(self.comm, self.masters[info])
        # Whether the weights have been written to since the last step.
        self.has_new_weights = True
        self._sums: list[torch.Tensor | None] = [None] * len(self.trained)
        self.grad_hooks = GradientHooks([info.parameter for info in self.trained])
        self.grad_hooks.after_each(self._on_gradient)

    def backward_pass(self, mode: BackwardMode) -> contextlib.AbstractContextManager[None]:
        return self.compute_weights.in_place_if_kept()

    def _on_gradient(self, index: int) -> None:
        leaf, so_far = self.grad_hooks.leaves[index], self._sums[index]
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
            self.compute_weights.drop()

    def records(self) -> dict[ParamInfo, ParamRecord]:
        after_write = functools.partial(self.publish, everything=True)
        return {
            info: dataclasses.replace(each, after_write=after_write)
            for info, each in super().records().items()
        }

    def release(self) -> None:
        self.clear_gradients()
        self.zenflow.close()
        super().release()


def _own_cores(comm: Communicator) -> list[int]:
    """For `overlap_step`, which exists only on Linux. Collective."""
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    if all(theirs == cores for theirs in comm.allgather_object(cores)):
        # No launcher has bound the ranks, so they share out the machine.
        each = len(cores) // comm.local_size
        cores = cores[comm.local_rank * each : (comm.local_rank + 1) * each]
    return cores


def _start(plan: ModelPlan, groups: list[list[nn.Parameter]]) -> Any:
    """Not through Accelerate, which refuses the `optimizer` block that ZenFlow needs beside real groups."""
    import deepspeed

    config = engine_config(plan)
    # Selection is timed at each step, once an epoch's length is known. The groups' settings come then too.
    config["zero_optimization"]["zenflow"].pop("steps_per_epoch")
    config["optimizer"] = {"type": "AdamW", "params": {"lr": 0.0}}
    config["bf16"] = {"enabled": plan.config.mixed_precision in ("bf16", "fp8")}
    # ZenFlow's reduction never fills the wider buffer that this would ask for.
    del config["data_types"]
    with building(plan):
        holder = ParameterHolder(matrix for group in groups for matrix in group)
        members = [{"params": group} for group in groups]
        return deepspeed.initialize(model=holder, model_parameters=members, config=config)[0]
