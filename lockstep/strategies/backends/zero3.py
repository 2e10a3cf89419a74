"""ZeRO-3: each rank holds a flat shard of every parameter, and blocks are all-gathered as they run.

DeepSpeed's own hooks all-gather layer by layer, and lose their place when ranks use different parameters. Here
a whole block is one all-gather and one reduce-scatter, at points that are the same on every rank.
"""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lockstep.data.batches import replace_tensors, tensors_in
from lockstep.errors import LockstepError
from lockstep.host_memory import BlankBuffers
from lockstep.internals import deepspeed as internals
from lockstep.internals.torch import is_in_backward_pass, untie_from_base
from lockstep.overrides import override
from lockstep.shards import Shard
from lockstep.strategies.backends.base import (
    PASS_THROUGH,
    BackwardMode,
    ModelPlan,
    ParameterHolder,
    ShardedEngine,
)
from lockstep.strategies.backends.zero_config import building, engine_config, gradient_divisor, start_engine
from lockstep.strategies.models.hooks import GradientHooks, accumulation_node, refuse_double_backward
from lockstep.strategies.models.parameters import ParamInfo
from lockstep.transfers import wait_for_stream


class AllGatherBucket:
    """Parameters that are unsharded by one all-gather.

    Autograd saves views of a weight, which would keep it alive after DeepSpeed lets go of it. So freeing
    shrinks the memory behind those views to nothing, and the next all-gather refills the same memory.
    """

    def __init__(self, params: list[ParamInfo]) -> None:
        self.params = params
        self.numel = sum(info.numel for info in params)
        self.is_gathered = False
        self._parameters = [info.parameter for info in params]
        self._in_flight: Callable[[], None] | None = None
        self._buffers: list[torch.Tensor] = []

    def prefetch(self) -> None:
        if self.params and not self.is_gathered and self._in_flight is None:
            with torch.inference_mode(False), torch.no_grad(), _no_autocast(self._parameters[0]):
                self._in_flight = internals.start_gather(self._parameters)

    def gather(self) -> None:
        self.prefetch()
        if self._in_flight is None:
            return
        with torch.inference_mode(False), torch.no_grad(), _no_autocast(self._parameters[0]):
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
        if self._in_flight is not None:
            self.gather()
        if self.is_gathered:
            with torch.inference_mode(False):
                internals.free(self._parameters)
            self.is_gathered = False
            for parameter, buffer in zip(self._parameters, [] if for_good else self._buffers, strict=False):
                if not _is_shard(buffer, parameter):
                    buffer.untyped_storage().resize_(0)
        if for_good:
            self._buffers = []


def _buffer_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_shard(whole: torch.Tensor, parameter: torch.Tensor) -> bool:
    """On one rank, the all-gather returns the shard itself."""
    return _buffer_of(whole) == _buffer_of(internals.shard_of(parameter))


def _no_autocast(parameter: torch.Tensor) -> Any:
    # Autocast has a rule for `cat`, which refuses the other half type.
    return torch.autocast(parameter.device.type, enabled=False)


class GatheredUnit:
    """A block, or the rest of the model, and how far its passes have come."""

    def __init__(self, params: list[ParamInfo], *, persistence_threshold: int) -> None:
        self.trained = [info.parameter for info in params if info.is_trained]
        self.numel = sum(info.numel for info in params)
        # Small parameters stay unsharded until the next update.
        small = [info for info in params if info.numel < persistence_threshold]
        self._small = AllGatherBucket(small)
        self._large = AllGatherBucket([info for info in params if info.numel >= persistence_threshold])
        # Whether it stays unsharded from one pass to the next, within an update.
        self.is_resident = False
        # When its earliest call that awaits a backward pass began, on the engine's clock.
        self.first_call: int | None = None
        # The unit that came next the last time, in a forward and in a backward pass.
        self.successors: dict[str, GatheredUnit | None] = {}

    def prefetch(self) -> None:
        self._small.prefetch()
        self._large.prefetch()

    def gather(self) -> None:
        self._small.gather()
        self._large.gather()

    def reshard(self) -> None:
        if not self.is_resident:
            self._large.free()

    def free(self, *, for_good: bool) -> None:
        self._small.free(for_good=for_good)
        self._large.free(for_good=for_good)


class Zero3Engine(ShardedEngine):
    def __init__(self, plan: ModelPlan) -> None:
        super().__init__(plan)
        config = engine_config(plan)
        zero = config["zero_optimization"]
        self._partition_model(config)
        threshold = zero.get("stage3_param_persistence_threshold", 0) if self.trained else 0
        self._units = [GatheredUnit(unit.params, persistence_threshold=threshold) for unit in plan.units]
        self._prefetch_size = zero.get("stage3_prefetch_bucket_size", 1)
        self._choose_residents(zero)
        self._overrides = [
            override(unit.block, "forward", functools.partial(self._run, gathered, unit.block.forward))
            for unit, gathered in zip(plan.units, self._units, strict=True)
            if unit.block is not None
        ]
        self._clock = itertools.count()
        self._previous: dict[str, GatheredUnit | None] = {}
        # Units that the running backward pass has entered, and those whose gradients wait in the bucket.
        self._open: list[GatheredUnit] = []
        self._in_bucket: set[GatheredUnit] = set()
        self._called: set[GatheredUnit] = set()
        self._generation = 0

    def _partition_model(self, config: dict[str, Any]) -> None:
        comm = self.comm
        nodes = []
        for unit in self.plan.units:
            for info in unit.params:
                info.set_aside(comm.device, info.compute_dtype if info.is_trained else info.master_dtype)
            nodes += [accumulation_node(info.parameter) for info in unit.params if info.is_trained]
            with building(self.plan), BlankBuffers():
                internals.partition_parameters(
                    ParameterHolder(s.parameter for s in unit.params), config, self.mesh.shard.group
                )
            internals.pin_shards_together([info.parameter for info in unit.params if not info.is_trained])
        if self.trained:
            self.native = start_engine(self.plan)
            self.gradient_divisor = gradient_divisor(self.plan)
            self._partition = internals.PiecewisePartition(self.native)
        self.grad_hooks = GradientHooks([info.parameter for info in self.trained])
        self.masters = {info: self._master_of(info) for info in self.plan.params}
        for info, master in self.masters.items():
            info.fill_shard(comm, master)
        if self.trained:
            self._partition.publish()

    def _master_of(self, info: ParamInfo) -> Shard:
        padded = (self._partition.master_of if info.is_trained else internals.shard_of)(info.parameter)
        start = min(self.mesh.shard.rank * len(padded), info.numel)
        return self.mesh.sharded(padded[: info.numel - start], info.shape, start)

    def _choose_residents(self, zero: dict[str, Any]) -> None:
        """The last blocks stay unsharded as far as there is room, as the backward pass needs them first."""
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
        if not self._holds_weights and not self._gathered_depth:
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
        if not self._gathered_depth and not is_needed_next:
            if torch.is_grad_enabled() or self._holds_weights:
                unit.reshard()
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
        if self._mode.is_target and unit.trained:
            self.order.note("reduce", self._units.index(unit))
            for parameter in reversed(unit.trained):
                self._partition.reduce(parameter)
            self._in_bucket.add(unit)
        if not self._gathered_depth:
            unit.reshard()

    def _flush(self) -> None:
        if self._in_bucket:
            self._partition.finish_reduction()
            self._in_bucket.clear()

    @contextlib.contextmanager
    def backward_pass(self, mode: BackwardMode) -> Iterator[None]:
        self._mode, self._previous["backward"] = mode, None
        self._open.clear()
        try:
            # The rest of the model may be reached by a way that no output shows.
            if mode.is_target and self._units[-1] in self._called:
                self._enter(self._units[-1])
            yield
            was_reached = bool(self._open)
            while self._open:
                self._leave(self._open[-1])
            self._flush()
        finally:
            self._mode = PASS_THROUGH
        if was_reached:
            self._called.clear()
        if was_reached and not self.trained and not self._gathered_depth:
            self._holds_weights = False
            self._free_all(for_good=False)

    def gradients(self) -> list[torch.Tensor | None]:
        if unreduced := [info.name for info in self.trained if info.parameter.grad is not None]:
            raise LockstepError(
                f"{unreduced[0]} got a gradient from outside its block's forward pass, which ZeRO-3 can't "
                "follow. Use the parameter only inside that block, or use ddp, zero1 or zero2."
            )
        if self.plan.config.offload_optimizer:
            wait_for_stream(self.comm.device)
        shards = [self._partition.gradient_of(info.parameter) for info in self.trained]
        return [
            None if shard is None else shard[: len(self.masters[info].data)]
            for info, shard in zip(self.trained, shards, strict=True)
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
        if self._gathered_depth:
            self._begin_gathered()

    def _begin_gathered(self) -> None:
        for unit in self._units:
            unit.gather()

    def _end_gathered(self) -> None:
        if not self._holds_weights:
            self._free_all(for_good=False)
        for unit in self._units[:-1]:
            unit.reshard()

    def release(self) -> None:
        super().release()
        for change in self._overrides:
            change.remove()
        if self.native is not None:
            self.native.destroy()

    def _free_all(self, *, for_good: bool) -> None:
        for unit in self._units:
            unit.free(for_good=for_good)
