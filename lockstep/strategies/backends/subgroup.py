"""Parameters that other ranks hold than the backend's own: experts, and weights that are tied across stages.

Their holders shard the master weights and the optimizer's state, as in ZeRO-1. An update takes one reduce-scatter
and one all-gather of each.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lockstep.internals.torch import all_gather_flat
from lockstep.models.compute_weights import ComputeWeights
from lockstep.models.hooks import GradientHooks
from lockstep.models.parameters import ParamInfo
from lockstep.ranks.process_group import ProcessGroupCommunicator
from lockstep.rng import CPU
from lockstep.shards import Shard
from lockstep.strategies.backends.base import BackwardMode, Engine, ModelPlan
from lockstep.strategies.backends.buckets import Bucket, GradientBuckets
from lockstep.transfers import empty_on_host


class SubgroupEngine(Engine):
    """`plan.comm` spans the holders, and the trained parameters have one dtype."""

    comm: ProcessGroupCommunicator
    compute_weights: ComputeWeights
    parameters_are_masters = False

    def __init__(self, plan: ModelPlan, *, gradient_divisor: int, serves_other_ranks: bool) -> None:
        super().__init__(plan)
        comm = self.comm
        self.gradient_divisor = gradient_divisor
        self._serves_other_ranks = serves_other_ranks
        # For each trained parameter: the weights with their padding, and the master of this rank's chunk of that.
        self._flats: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.masters = {
            info: (self._shard if info.is_trained else self._replicate)(info) for info in plan.params
        }
        self._all_gather()
        self.compute_weights = ComputeWeights(plan.params, comm.device, lasting=bool(self.trained))
        self.grad_hooks = GradientHooks([info.parameter for info in self.trained])
        self.grad_hooks.serves_other_ranks = serves_other_ranks
        self._buckets = self._create_buckets()

    def _replicate(self, info: ParamInfo) -> Shard:
        comm = self.comm
        info.materialize(comm, CPU if self.plan.offload else comm.device)
        return Shard(shape=info.shape, data=info.parameter, replica=comm.rank, replicas=comm.size)

    def _shard(self, info: ParamInfo) -> Shard:
        comm = self.comm
        chunk = -(-info.numel // comm.size)
        weights = torch.zeros(chunk * comm.size, dtype=info.compute_dtype, device=comm.device)
        device = CPU if self.plan.config.offload_optimizer else comm.device
        padded = weights.chunk(comm.size)[comm.rank].to(device, info.master_dtype)
        self._flats.append((weights, padded))
        start = min(comm.rank * chunk, info.numel)
        master = Shard(
            shape=info.shape,
            data=padded[: info.numel - start],
            start=start,
            # The ranks of two stages are not evenly spaced.
            chunk=chunk if self._serves_other_ranks else 0,
            rank_stride=self.mesh.expert.size,
        )
        info.set_aside(comm.device, info.compute_dtype)
        info.parameter.data = weights[: info.numel].view(info.shape)
        info.fill_shard(comm, master)
        return master

    def _create_buckets(self) -> GradientBuckets:
        comm, chunks = self.comm, [len(master) for _, master in self._flats]
        buckets = [
            Bucket(
                {index: slice(0, info.numel)},
                [chunk] * comm.size,
                adopts_gradient=chunk * comm.size == info.numel,
            )
            for index, (info, chunk) in enumerate(zip(self.trained, chunks, strict=True))
        ]
        dtype = self.plan.params[0].master_dtype
        leaves_gpu = buckets and self.plan.config.offload_optimizer and comm.device.type == "cuda"
        return GradientBuckets(
            self.grad_hooks,
            buckets,
            comm,
            dtype=dtype,
            divisor=self.gradient_divisor,
            # A rank that waited for one could miss an all-to-all or an all-gather that another holder needs first.
            in_flight=len(buckets),
            host=empty_on_host([sum(chunks)], dtype, pinned=True) if leaves_gpu else None,
        )

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.compute_weights.call(function, *args, **kwargs)

    @contextlib.contextmanager
    def backward_pass(self, mode: BackwardMode) -> Iterator[None]:
        # The first stage ends its passes long after the last, so weights that they share wait for the step.
        reduces = mode.is_last and self._serves_other_ranks
        reducing = self._buckets.backward_pass(reduces=reduces, overlaps=mode.overlaps)
        with (
            reducing if mode.is_target else contextlib.nullcontext(),
            self.compute_weights.in_place_if_kept(),
        ):
            yield

    def gradients(self) -> list[torch.Tensor | None]:
        return self._buckets.gradients()

    def has_late_gradients(self) -> bool:
        return self._buckets.has_late_gradients()

    def expect_late_gradients(self) -> None:
        self._buckets.expect_late_gradients()

    def clear_gradients(self) -> None:
        self._buckets.clear()

    def state_tensors(self) -> list[torch.Tensor]:
        return super().state_tensors() + self._buckets.tensors()

    def publish(self, *, everything: bool) -> None:
        self.compute_weights.drop()
        self._all_gather()

    def _all_gather(self) -> None:
        comm = self.comm
        for weights, master in self._flats:
            own = weights.narrow(0, comm.rank * len(master), len(master))
            if (own.dtype, own.device) != (master.dtype, master.device):
                own.copy_(master)
            if comm.size > 1:
                all_gather_flat(weights, own, group=comm.group)
