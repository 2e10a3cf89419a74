"""ZeRO-3: each rank holds a flat shard of every parameter, and blocks are all-gathered as they run.

DeepSpeed's own hooks all-gather layer by layer, and lose their place when ranks use different parameters. Here
a whole block is one all-gather and one reduce-scatter, at points that are the same on every rank.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from lockstep.host_memory import BlankBuffers
from lockstep.internals import deepspeed as internals
from lockstep.models.blocks import ShardingUnit
from lockstep.models.compute_weights import ComputeWeights
from lockstep.models.hooks import GradientHooks, accumulation_node
from lockstep.models.parameters import ParamInfo
from lockstep.shards import Shard
from lockstep.strategies.backends.base import ModelPlan, ParameterHolder
from lockstep.strategies.backends.sharded import ShardedEngine
from lockstep.strategies.backends.tracker import BlockUnit, UnshardTracker
from lockstep.strategies.backends.zero_config import building, engine_config, gradient_divisor, start_engine
from lockstep.transfers import wait_for_stream


class AllGatherBucket:
    """Parameters that are unsharded by one all-gather.

    Autograd saves views of a weight, which would keep it alive after DeepSpeed lets go of it. So freeing
    shrinks the memory behind those views to nothing, and the next all-gather refills the same memory.
    """

    def __init__(self, params: list[ParamInfo]) -> None:
        self.params = params
        self.is_gathered = False
        self._parameters = [info.parameter for info in params]
        self._in_flight: Callable[[], None] | None = None
        self._buffers: list[torch.Tensor] = []

    def start(self) -> None:
        if self.params and not self.is_gathered:
            self._in_flight = internals.start_gather(self._parameters)

    def finish(self) -> None:
        if self._in_flight is None:
            return
        self._in_flight()
        if not self._buffers:
            self._buffers = self._own_buffers()
        for parameter, buffer in zip(self._parameters, self._buffers, strict=True):
            if buffer.untyped_storage().nbytes() == 0:
                end = int(buffer.storage_offset() + buffer.numel())
                buffer.untyped_storage().resize_(end * buffer.itemsize)
                buffer.copy_(parameter.data)
            parameter.data = buffer
        self._in_flight = None
        self.is_gathered = True

    def _own_buffers(self) -> list[torch.Tensor]:
        """Each is freed and refilled by itself, so those that arrived in one buffer get memory of their own."""
        users = Counter(_buffer_of(parameter.data) for parameter in self._parameters)
        shared = [users[_buffer_of(p.data)] > 1 and not _is_shard(p.data, p) for p in self._parameters]
        pairs = zip(self.params, shared, strict=True)
        return [info.parameter.data.to(info.compute_dtype, copy=copy) for info, copy in pairs]

    def free(self, *, for_good: bool = False) -> None:
        """`for_good` says that no backward pass will need the memory again."""
        if self.is_gathered:
            internals.free(self._parameters)
            self.is_gathered = False
            for parameter, buffer in zip(self._parameters, [] if for_good else self._buffers, strict=False):
                if not _is_shard(buffer, parameter):
                    buffer.untyped_storage().resize_(0)
        if for_good:
            self._buffers = []


def _buffer_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_shard(full: torch.Tensor, parameter: torch.Tensor) -> bool:
    """On one rank, the all-gather returns the shard itself."""
    return _buffer_of(full) == _buffer_of(internals.shard_of(parameter))


class GatheredUnit(BlockUnit):
    def __init__(self, unit: ShardingUnit, engine: "Zero3Engine", zero: dict[str, Any]) -> None:
        params = [info for info in unit.params if info.numel]
        is_trained_root = unit.block is None and bool(engine.trained)
        super().__init__(unit.block, params, engine.plan, stays_unsharded=is_trained_root)
        self.trained = [info.parameter for info in params if info.is_trained]
        # Whether it stays unsharded from one pass to the next, within an update.
        self.is_resident = False
        self._engine = engine
        self._prefetch_size = zero.get("stage3_prefetch_bucket_size", 1)
        # Small parameters stay unsharded until the next update.
        threshold = zero.get("stage3_param_persistence_threshold", 0) if engine.trained else 0
        self._small = AllGatherBucket([info for info in params if info.numel < threshold])
        self._large = AllGatherBucket([info for info in params if info.numel >= threshold])

    def prefetch_size(self, is_backward: bool) -> float:
        return self._prefetch_size

    def start_gather(self, is_backward: bool) -> None:
        self._small.start()
        self._large.start()

    def finish_gather(self, is_backward: bool) -> None:
        self._small.finish()
        self._large.finish()

    def flush_gradients(self) -> None:
        self._engine.flush(self)

    def reshard(self) -> None:
        self._large.free()

    def reduce(self) -> None:
        self._engine.put_in_bucket(self)

    def after_write(self, info: ParamInfo) -> None:
        with self.moving():
            master = self._engine.masters[info].data
            internals.shard_of(info.parameter)[: len(master)].copy_(master)
            if not self.is_unsharded:
                self._small.free()

    def free_for_good(self) -> None:
        self._small.free(for_good=True)
        self._large.free(for_good=True)


class Zero3Engine(ShardedEngine):
    def __init__(self, plan: ModelPlan, tracker: UnshardTracker) -> None:
        super().__init__(plan, tracker)
        config = engine_config(plan)
        zero = config["zero_optimization"]
        self._partition_model(config)
        self.compute_weights = ComputeWeights([], self.comm.device, lasting=False)
        self._units = [GatheredUnit(unit, self, zero) for unit in plan.units]
        self._choose_residents(zero)
        self._in_bucket: set[GatheredUnit] = set()
        self.adopt([*self._units[:-1]], self._units[-1])

    def _partition_model(self, config: dict[str, Any]) -> None:
        comm = self.comm
        nodes = []
        for unit in self.plan.units:
            # DeepSpeed can't partition a parameter with no elements.
            params = [info for info in unit.params if info.numel]
            for info in unit.params:
                if info.numel:
                    info.set_aside(comm.device, info.compute_dtype if info.is_trained else info.master_dtype)
                else:
                    info.materialize(comm, comm.device)
            nodes += [accumulation_node(info.parameter) for info in params if info.is_trained]
            with building(self.plan), BlankBuffers():
                internals.partition_parameters(
                    ParameterHolder(info.parameter for info in params), config, self.mesh.shard.group
                )
            internals.pin_shards_together([info.parameter for info in params if not info.is_trained])
        if self.trained:
            self.native = start_engine(self.plan)
            self.gradient_divisor = gradient_divisor(self.plan)
            self._partition = internals.PiecewisePartition(self.native)
        self.grad_hooks = GradientHooks([info.parameter for info in self.trained])
        self.masters = {info: self._master_of(info) for info in self.plan.params}
        for info, master in self.masters.items():
            if info.numel:
                info.fill_shard(comm, master)
        if self.trained:
            self._partition.publish()

    def _master_of(self, info: ParamInfo) -> Shard:
        if not info.numel:
            return info.as_replica(self.mesh)
        padded = (self._partition.master_of if info.is_trained else internals.shard_of)(info.parameter)
        start = min(self.mesh.shard.rank * len(padded), info.numel)
        return self.mesh.sharded(padded[: info.numel - start], info.shape, start, chunk=len(padded))

    def _choose_residents(self, zero: dict[str, Any]) -> None:
        """The last blocks stay unsharded as far as there is room, as the backward pass needs them first."""
        limits = [
            zero[key] for key in ("stage3_max_live_parameters", "stage3_max_reuse_distance") if key in zero
        ]
        fits = self.plan.fits_whole(self.plan.weight_bytes) and not self.plan.config.offload_parameters
        room = min(limits) if limits else float("inf") if fits else 0
        if self.trained:
            for unit in reversed(self._units):
                room -= unit.numel
                unit.is_resident = room >= 0
                unit.stays_unsharded |= unit.is_resident

    def put_in_bucket(self, unit: GatheredUnit) -> None:
        self.flush(unit)
        for parameter in reversed(unit.trained):
            self._partition.reduce(parameter)
        self._in_bucket.add(unit)

    def flush(self, unit: GatheredUnit) -> None:
        """Before `unit` gets new gradients, its earlier ones must leave DeepSpeed's bucket."""
        if unit in self._in_bucket:
            with unit.moving():
                self._finish_reductions()

    def _finish_reductions(self) -> None:
        if self._in_bucket:
            self._partition.finish_reduction()
            self._in_bucket.clear()

    def _spent_by_backward(self) -> list[BlockUnit]:
        return [unit for unit in self._units if self._mode.is_target and not unit.is_resident]

    def _gradient_shards(self) -> list[torch.Tensor | None]:
        if self.plan.config.offload_optimizer:
            wait_for_stream(self.comm.device)
        shards = [self._partition.gradient_of(info.parameter) for info in self.trained]
        return [
            None if shard is None else shard[: len(self.masters[info].data)]
            for info, shard in zip(self.trained, shards, strict=True)
        ]

    def _clear_gradients(self) -> None:
        if self.trained:
            self._partition.clear_gradients()
        self._in_bucket.clear()

    def _publish_shards(self) -> None:
        for unit in self._units:
            unit.free_for_good()
        if self.trained:
            self._partition.publish()

    def state_tensors(self) -> list[torch.Tensor]:
        shards = [internals.shard_of(info.parameter) for info in self.plan.params if info.numel]
        return super().state_tensors() + shards + (self._partition.gradient_shards() if self.trained else [])

    def scratch_tensors(self) -> list[torch.Tensor]:
        return self._partition.buckets() if self.trained else []

    def release(self) -> None:
        super().release()
        if self.native is not None:
            internals.destroy_engine(self.native)
            del self._partition
            self.native = None
