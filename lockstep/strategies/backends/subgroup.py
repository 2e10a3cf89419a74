"""Parameters that other ranks hold than the backend's own: experts, and weights that are tied across stages.

Their holders shard the master weights and the optimizer's state, as in ZeRO-1. An update takes one reduce-scatter
and one all-gather.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lockstep.internals.torch import all_gather_flat, reduce_scatter_flat
from lockstep.models.compute_weights import ComputeWeights
from lockstep.models.hooks import GradientHooks
from lockstep.models.parameters import ParamInfo
from lockstep.ranks.process_group import ProcessGroupCommunicator
from lockstep.rng import CPU
from lockstep.shards import Shard
from lockstep.strategies.backends.base import BackwardMode, Engine, ModelPlan
from lockstep.transfers import aligned


class SubgroupEngine(Engine):
    """`plan.comm` spans the holders, and the trained parameters have one dtype."""

    comm: ProcessGroupCommunicator
    compute_weights: ComputeWeights
    # For each trained parameter: its whole gradient since the last reduction, and this rank's part from before.
    _sums: list[torch.Tensor | None]
    _reduced: list[torch.Tensor | None]
    _owes_reduction: bool
    parameters_are_masters = False

    def __init__(self, plan: ModelPlan, *, gradient_divisor: int, serves_other_ranks: bool) -> None:
        super().__init__(plan)
        comm = self.comm
        self.gradient_divisor = gradient_divisor
        self.masters = {}
        for info in plan.params:
            if not info.is_trained:
                info.materialize(comm, CPU if plan.offload else comm.device)
                self.masters[info] = Shard(
                    shape=info.shape, data=info.parameter, replica=comm.rank, replicas=comm.size
                )
        if self.trained:
            self._flatten()
        self.compute_weights = ComputeWeights(plan.params, comm.device, lasting=bool(self.trained))
        self.grad_hooks = GradientHooks([info.parameter for info in self.trained])
        self.grad_hooks.serves_other_ranks = serves_other_ranks
        self.grad_hooks.after_each(self._accumulate)
        self.clear_gradients()

    def _flatten(self) -> None:
        comm, first = self.comm, self.trained[0]
        *offsets, total = itertools.accumulate(
            (aligned(i.numel, first.compute_dtype, comm.device) for i in self.trained), initial=0
        )
        length = -(-total // comm.size)
        self._offsets, self._start = dict(zip(self.trained, offsets, strict=True)), comm.rank * length
        self._weights = torch.zeros(length * comm.size, dtype=first.compute_dtype, device=comm.device)
        self._own = self._weights[self._start : self._start + length]
        self._master = self._own.to(
            CPU if self.plan.config.offload_optimizer else comm.device, first.master_dtype
        )
        for info, offset in self._offsets.items():
            start = min(max(self._start - offset, 0), info.numel)
            self.masters[info] = Shard(shape=info.shape, data=self._part(self._master, info), start=start)
            info.set_aside(comm.device, info.compute_dtype)
            info.parameter.data = self._weights[offset : offset + info.numel].view(info.shape)
            info.fill_shard(comm, self.masters[info])
        self._all_gather()

    def _part(self, partition: torch.Tensor, info: ParamInfo) -> torch.Tensor:
        begin = self._offsets[info] - self._start
        return partition[max(begin, 0) : max(begin + info.numel, 0)]

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.compute_weights.call(function, *args, **kwargs)

    @contextlib.contextmanager
    def backward_pass(self, mode: BackwardMode) -> Iterator[None]:
        self._owes_reduction |= mode.is_target
        with self.compute_weights.in_place_if_kept():
            yield

    def _accumulate(self, index: int) -> None:
        leaf, total = self.grad_hooks.leaves[index], self._sums[index]
        if leaf.grad is not None:
            self._sums[index] = leaf.grad.to(self._master.dtype) if total is None else total.add_(leaf.grad)
            leaf.grad = None

    def gradients(self) -> list[torch.Tensor | None]:
        if self._owes_reduction:
            for index, new in enumerate(self._reduce_scatter()):
                if new is not None:
                    new = new.to(self._master.device)
                    new = new if self.gradient_divisor == 1 else new.div_(self.gradient_divisor)
                    self._reduced[index] = new if (old := self._reduced[index]) is None else old.add_(new)
            self._sums, self._owes_reduction = [None] * len(self.trained), False
        return list(self._reduced)

    def _reduce_scatter(self) -> list[torch.Tensor | None]:
        if self.comm.size == 1:
            return [total if total is None else total.reshape(-1) for total in self._sums]
        flat = torch.zeros_like(self._weights, dtype=self._master.dtype)
        for offset, total in zip(self._offsets.values(), self._sums, strict=True):
            if total is not None:
                flat[offset : offset + total.numel()] = total.reshape(-1)
        own = flat.new_empty(len(self._own))
        reduce_scatter_flat(own, flat, group=self.comm.group)
        return [self._part(own, info) for info in self.trained]

    def clear_gradients(self) -> None:
        self._sums = [None] * len(self.trained)
        self._reduced = [None] * len(self.trained)
        self._owes_reduction = False

    def publish(self, *, everything: bool) -> None:
        self.compute_weights.drop()
        if self.trained:
            self._all_gather()

    def _all_gather(self) -> None:
        if self._master is not self._own:
            self._own.copy_(self._master)
        if self.comm.size > 1:
            all_gather_flat(self._weights, self._own, group=self.comm.group)
