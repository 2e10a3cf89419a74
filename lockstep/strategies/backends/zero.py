"""DeepSpeed ZeRO. Stages 0 to 2, in which every rank computes with whole weights, are here."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lockstep.config import StrategyConfig
from lockstep.errors import ConfigError, LockstepError
from lockstep.internals import deepspeed as internals
from lockstep.models.compute_weights import ComputeWeights
from lockstep.models.hooks import GradientHooks
from lockstep.models.parameters import ParamInfo
from lockstep.ranks.process_group import ProcessGroupCommunicator
from lockstep.shards import Shard
from lockstep.strategies.backends.base import Backend, BackwardMode, Engine, ModelPlan
from lockstep.strategies.backends.buckets import GradientBuckets, buckets_of_partitions
from lockstep.strategies.backends.replicated import ReplicatedEngine
from lockstep.strategies.backends.tracker import UnshardTracker
from lockstep.strategies.backends.zero3 import Zero3Engine
from lockstep.strategies.backends.zero_config import engine_config, gradient_divisor, start_engine

# Each owner of a part of a bucket takes a collective, whose latency grows with the ranks too. Beyond so many ranks,
# that would outweigh the bytes that an all-reduce of the bucket wastes.
MOST_OWNERS = 256


class Zero0Engine(ReplicatedEngine):
    def __init__(self, plan: ModelPlan) -> None:
        super().__init__(plan)
        self.native = start_engine(plan)
        self.gradient_divisor = gradient_divisor(plan)

    def all_reduce(self) -> None:
        self.native.set_gradient_accumulation_boundary(True)
        self.native.allreduce_gradients()

    def release(self) -> None:
        super().release()
        internals.destroy_engine(self.native)


class FlatBufferEngine(Engine):
    """Trained weights lie whole in DeepSpeed's flat buffers, in the compute type. Frozen ones stay outside."""

    compute_weights: ComputeWeights

    def __init__(self, plan: ModelPlan) -> None:
        super().__init__(plan)
        self.gradient_divisor = gradient_divisor(plan)
        for info in plan.params:
            if info.is_trained:
                info.set_aside(self.comm.device, info.compute_dtype)
            else:
                info.materialize(self.comm, self.comm.device)
        self.compute_weights = ComputeWeights(plan.params, self.comm.device, lasting=True)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.compute_weights.call(function, *args, **kwargs)

    def release(self) -> None:
        super().release()
        self.compute_weights.drop()
        # Outside the engine the model is an ordinary one, which could be trained again.
        for info in self.trained:
            data = info.parameter.data
            info.parameter.data = data.to(info.master_dtype, copy=True, memory_format=torch.contiguous_format)


class FlatZeroEngine(FlatBufferEngine):
    """ZeRO-1 and ZeRO-2. The second reduce-scatters in every backward pass, and so never holds whole gradients."""

    def __init__(self, plan: ModelPlan) -> None:
        super().__init__(plan)
        self.native = start_engine(plan)
        self._partition = internals.FlatPartition(self.native)
        self.masters = {info: self._master_of(info) for info in plan.params}
        for info in self.trained:
            info.fill_shard(self.comm, self.masters[info])
        self._partition.publish()
        self.parameters_are_masters = self._partition.is_master_live
        self.grad_hooks = GradientHooks([info.parameter for info in self.trained])
        self._addresses = self._partition.addresses_of(self.grad_hooks.leaves)
        self._reduces_each_pass = plan.config.zero_stage == 2
        self._buckets = self._create_buckets()

    def _create_buckets(self) -> GradientBuckets:
        zero, comm, partition = (
            engine_config(self.plan)["zero_optimization"],
            self.mesh.gradient.comm,
            self._partition,
        )
        offsets = {info: partition.offset_of(info.parameter) for info in self.trained}
        places = [slice(offset, offset + info.numel) for info, offset in offsets.items()]
        limit = zero["reduce_bucket_size"] if zero.get("contiguous_gradients", True) else 0
        is_on_gpu = comm.device.type == "cuda"
        return GradientBuckets(
            self.grad_hooks,
            buckets_of_partitions(places, len(partition.master), comm.size, limit),
            comm,
            dtype=torch.float32,
            divisor=self.gradient_divisor,
            # On CPUs, a reduction would only take cores from the backward pass.
            in_flight=int(zero.get("overlap_comm", is_on_gpu)),
            all_reduces=not zero.get("reduce_scatter", True)
            or zero.get("use_multi_rank_bucket_allreduce", comm.size > MOST_OWNERS),
            host=partition.host_gradient if is_on_gpu else None,
        )

    def _slice_of(self, info: ParamInfo) -> slice:
        """Where this rank's shard of a parameter lies in its partition."""
        begin = self._partition.offset_of(info.parameter) - self._partition.start
        length = len(self._partition.master)
        return slice(min(max(begin, 0), length), min(max(begin + info.numel, 0), length))

    def _master_of(self, info: ParamInfo) -> Shard:
        if not info.is_trained:
            return info.as_replica(self.mesh)
        start = min(max(self._partition.start - self._partition.offset_of(info.parameter), 0), info.numel)
        return self.mesh.sharded(self._partition.master[self._slice_of(info)], info.shape, start)

    @contextlib.contextmanager
    def backward_pass(self, mode: BackwardMode) -> Iterator[None]:
        reducing = self._buckets.backward_pass(
            reduces=mode.is_last or self._reduces_each_pass, overlaps=mode.overlaps
        )
        with (
            reducing if mode.is_target else contextlib.nullcontext(),
            self.compute_weights.in_place_if_kept(),
        ):
            yield
        # The next forward pass needs the last bucket's memory.
        self._buckets.wait()

    def has_late_gradients(self) -> bool:
        return self._buckets.has_late_gradients()

    def expect_late_gradients(self) -> None:
        self._buckets.expect_late_gradients()

    def gradients(self) -> list[torch.Tensor | None]:
        if self._addresses != self._partition.addresses_of(self.grad_hooks.leaves):
            raise LockstepError(
                "A parameter was given new memory, as by `parameter.data = ...`, where ZeRO would no longer "
                "update it. Change it in place inside `with strategy.edit(model):`."
            )
        return self._buckets.gradients()

    def clear_gradients(self) -> None:
        self._buckets.clear()

    def state_tensors(self) -> list[torch.Tensor]:
        return super().state_tensors() + self._buckets.tensors()

    def scratch_tensors(self) -> list[torch.Tensor]:
        return self._partition.unused

    def publish(self, *, everything: bool) -> None:
        self._partition.publish()
        if everything:
            self.compute_weights.drop()

    def assign(self, values: dict[ParamInfo, torch.Tensor]) -> None:
        """Every rank has the whole values, so nothing needs to be all-gathered."""
        for info, value in values.items():
            self.masters[info].fill_from(value)
            info.parameter.data.copy_(value)
        self.compute_weights.drop()

    def release(self) -> None:
        internals.destroy_engine(self.native)
        super().release()
        del self._partition, self._buckets
        self.native = None


class ZeroBackend(Backend):
    comm: ProcessGroupCommunicator

    def __init__(self, comm: ProcessGroupCommunicator, config: StrategyConfig) -> None:
        super().__init__(comm, config)
        self._detach = internals.attach(comm.device, comm.group)
        self.shards_optimizer = config.zero_stage != 0
        self.shards_weights = config.zero_stage == 3
        self.uses_host_adam = config.offload_optimizer
        self._tracker = UnshardTracker(comm, config)

    def backward_pass(
        self, loss: torch.Tensor, retain_graph: bool
    ) -> contextlib.AbstractContextManager[None]:
        return (
            self._tracker.backward_pass(loss, retain_graph)
            if self.shards_weights
            else contextlib.nullcontext()
        )

    def check(self, plan: ModelPlan) -> None:
        if self.shards_optimizer:
            for info in plan.trained:
                if info.master_dtype != torch.float32:
                    raise ConfigError(
                        f"ZeRO keeps its master weights in float32, but {info.name} is {info.master_dtype}. "
                        "Convert the model, or use ddp or fsdp."
                    )

    def create_engine(self, plan: ModelPlan) -> Engine:
        if self.shards_weights:
            return Zero3Engine(plan, self._tracker)
        if not plan.trained:
            return ReplicatedEngine(plan)
        return FlatZeroEngine(plan) if self.shards_optimizer else Zero0Engine(plan)

    def close(self) -> None:
        self._detach()
