"""What one rank holds and sends during an update, for each backend.

Each class replays a trace's events, and allocates what its engine in `strategies/backends` does at that point.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable

from lockstep.config.parallel_sizes import ParallelSizes
from lockstep.models.blocks import ShardingUnit
from lockstep.models.parameters import ParamInfo
from lockstep.plan.splitting import Traffic
from lockstep.plan.tracing import Trace
from lockstep.strategies.backends.base import SPARE_MEMORY
from lockstep.strategies.backends.buckets import Bucket, buckets_of_partitions
from lockstep.strategies.backends.zero_config import LARGEST_BUCKET

FP32 = 4
# AdamW's two moments.
MOMENTS = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setting:
    devices: int
    sizes: ParallelSizes = dataclasses.field(default_factory=ParallelSizes)
    # One device's capacity in bytes.
    memory: int
    accumulation: int = 1
    offloads: bool = False
    # Whether FSDP is told to keep neither weights nor gradients unsharded, even with room to spare.
    always_reshards: bool = False


def compute_bytes(params: Iterable[ParamInfo]) -> int:
    return sum(info.numel * info.compute_dtype.itemsize for info in params)


def count_trained(params: Iterable[ParamInfo]) -> int:
    return sum(info.numel for info in params if info.is_trained)


class Rank:
    """After `run`, `peak` has the bytes of state, buffers and activations at the fullest moment.

    Attributes:
        state: The bytes on the device that last from one update to the next.
        host: The bytes that are offloaded.
        collectives: By name, the bytes of the full tensors that an update's collectives carry.
        sent: What this rank sends of those, with ring collectives.
    """

    # Whether the step sees only this rank's shard of each gradient.
    shards_gradients = True

    def __init__(self, trace: Trace, setting: Setting) -> None:
        self.setting = setting
        # The backend spans the ranks that hold the same part of the model.
        self.devices = setting.devices // (setting.sizes.tensor * setting.sizes.pipeline)
        self._holders = dict.fromkeys(trace.experts, self.devices // setting.sizes.expert)
        self._holders |= dict.fromkeys(trace.tied, 2 * self.devices)
        self.trace = trace = trace.without(self._holders)
        self.trained = [info for info in trace.params if info.is_trained]
        self.frozen = [info for info in trace.params if not info.is_trained]
        self.numel = count_trained(trace.params)
        self.frozen_bytes = sum(info.numel * info.master_dtype.itemsize for info in self.frozen)
        self.state, self.host = trace.buffer_bytes, 0
        self.collectives: collections.Counter[str] = collections.Counter()
        self.sent = 0
        self.peak = (0, 0, 0)
        self.is_last = True
        self._buffers: dict[object, int] = {}
        self._buffer_bytes = self._activations = 0
        self._repeats = 1

    def run(self) -> None:
        steps = self.setting.accumulation
        self._place_subgroups()
        each = next(event.live for event in self.trace.events if event.kind == "backward")
        # The passes between the first and the last are alike, so one stands for all.
        for repeats, left in [(min(steps - 1, 1), steps), (steps - 2, steps - 1), (1, 1)]:
            if repeats > 0:
                self._repeats, self.is_last = repeats, left == 1
                self._replay(in_flight=each * (min(self.trace.depth, left) - 1))
        self._reduce_subgroups()
        self._broadcast_replicated_gradients()
        self.step()

    def _replay(self, in_flight: int) -> None:
        """`in_flight` are the activations of the other micro-batches that a pipeline's stage holds."""
        self.forward()
        for kind, subject, peak, live in self.trace.events:
            self._activations = peak + in_flight
            self.note_peak()
            self._activations = live + in_flight
            if isinstance(subject, ParamInfo) and subject in self._holders:
                self.allocate_briefly(compute_bytes([subject]))
                self.hold(subject, FP32 * subject.numel)
            else:
                getattr(self, kind)(*([subject] if subject else []))
        self._activations = 0

    def _place_subgroups(self) -> None:
        for info, holders in self._holders.items():
            self.state += compute_bytes([info])
            if info.is_trained:
                has_master = _copied([info]) or self.setting.offloads
                self.place((MOMENTS + (FP32 if has_master else 0)) * info.numel // holders)

    def _reduce_subgroups(self) -> None:
        for holders in set(self._holders.values()) - {1}:
            params = [info for info, count in self._holders.items() if count == holders and info.is_trained]
            size = FP32 * count_trained(params)
            # Each parameter's shard is copied out of its gradient, which is then freed.
            self.allocate_briefly(FP32 * max((info.numel for info in params), default=0) // holders)
            self.traffic(Traffic("reduce-scatter", size, holders))
            self.traffic(Traffic("all-gather", compute_bytes(params), holders))

    def _broadcast_replicated_gradients(self) -> None:
        """A tensor-parallel group takes its first rank's, each rank for its own shard of them."""
        shards = dict.fromkeys(self.trained, self.devices if self.shards_gradients else 1) | self._holders
        size = sum(
            FP32 * info.numel // count
            for info, count in shards.items()
            if info.is_trained and info not in self.trace.tensor_parallel
        )
        if size:
            self.traffic(Traffic("broadcast", size, self.setting.sizes.tensor))

    def hold(self, key: object, size: int) -> None:
        self._buffer_bytes += size - self._buffers.get(key, 0)
        self._buffers[key] = size
        self.note_peak()

    def holds(self, key: object) -> bool:
        return key in self._buffers

    def free(self, key: object) -> None:
        self._buffer_bytes -= self._buffers.pop(key, 0)

    def allocate_briefly(self, size: int) -> None:
        """Allocate `size` bytes and free them again."""
        self.peak = max(self.peak, (self.state, self._buffer_bytes + size, self._activations), key=sum)

    def note_peak(self) -> None:
        self.allocate_briefly(0)

    def send(self, collective: str, size: int) -> None:
        self.traffic(Traffic(collective, size, self.devices))

    def traffic(self, traffic: Traffic) -> None:
        collective, size, ranks = traffic
        if ranks > 1:
            self.collectives[collective] += size * self._repeats
            # An all-reduce is a reduce-scatter and an all-gather. A send has no part that stays.
            rounds = 2 if collective in ("all-reduce", "send") else 1
            self.sent += rounds * size * self._repeats * (ranks - 1) // ranks

    def place(self, size: int) -> None:
        """Add `size` bytes of the state that offload moves to the host."""
        if self.setting.offloads:
            self.host += size
        else:
            self.state += size

    def fits_unsharded(self, size: int) -> bool:
        return not self.setting.offloads and size <= SPARE_MEMORY * self.setting.memory

    def forward(self) -> None:
        pass

    def block_forward(self, unit: ShardingUnit) -> None:
        pass

    def backward(self) -> None:
        pass

    def block_backward(self, unit: ShardingUnit) -> None:
        pass

    def gradient(self, info: ParamInfo) -> None:
        pass

    def end(self) -> None:
        pass

    def step(self) -> None:
        pass


def _copied(params: Iterable[ParamInfo]) -> int:
    """The bytes of the compute copies that lie beside master weights of another type."""
    return compute_bytes(info for info in params if info.compute_dtype != info.master_dtype)


class DdpRank(Rank):
    shards_gradients = False

    def __init__(self, trace: Trace, setting: Setting) -> None:
        super().__init__(trace, setting)
        # Gradients are views of DDP's buckets, which are never freed. One device has no buckets.
        self.has_buckets = setting.devices > 1
        self.state += (
            (FP32 + MOMENTS + FP32 * self.has_buckets) * self.numel
            + self.frozen_bytes
            + _copied(self.trace.params)
        )

    def gradient(self, info: ParamInfo) -> None:
        self.allocate_briefly(FP32 * info.numel + _copied([info]))
        if not self.has_buckets:
            self.hold(info, FP32 * info.numel)

    def step(self) -> None:
        self.send("all-reduce", FP32 * self.numel)


class Zero1Rank(Rank):
    reduces_each_pass = False

    def __init__(self, trace: Trace, setting: Setting) -> None:
        super().__init__(trace, setting)
        self.shard = self.numel // self.devices
        *starts, end = itertools.accumulate((info.numel for info in self.trained), initial=0)
        places = [slice(start, start + info.numel) for start, info in zip(starts, self.trained, strict=True)]
        self.buckets = buckets_of_partitions(places, end, 1, LARGEST_BUCKET)
        self.bucket_of = {self.trained[index]: bucket for bucket in self.buckets for index in bucket.members}
        self.in_flight: Bucket | None = None
        self.state += compute_bytes(self.trained) + self.frozen_bytes + _copied(self.frozen)
        # DeepSpeed keeps its master weights even in fp32, where the optimizer steps on the weights themselves.
        self.place((FP32 + MOMENTS) * self.shard)
        if setting.offloads:
            self.host += FP32 * self.shard
            # DeepSpeed keeps a staging buffer of the largest gradient's size.
            self.state += FP32 * max((info.numel for info in self.trained), default=0)

    def backward(self) -> None:
        reduces = self.devices > 1 and (self.is_last or self.reduces_each_pass)
        self.waiting = {each: {self.trained[i] for i in each.members} for each in self.buckets if reduces}

    def gradient(self, info: ParamInfo) -> None:
        bucket = self.bucket_of[info]
        self.hold(bucket, FP32 * sum(bucket.parts))
        self.allocate_briefly(compute_bytes([info]))
        self.waiting.get(bucket, set()).discard(info)
        while self.waiting and not next(reversed(self.waiting.values())):
            self._reduce(self.waiting.popitem()[0])

    def _reduce(self, bucket: Bucket | None) -> None:
        """Start reducing `bucket`, and end the reduction before."""
        if bucket:
            self.hold(bucket, FP32 * sum(bucket.parts))
            self.send("reduce-scatter", FP32 * sum(bucket.parts))
        if self.in_flight:
            self.hold("gradient shard", FP32 * self.shard)
            self.free(self.in_flight)
        self.in_flight = bucket

    def end(self) -> None:
        while self.waiting:
            self._reduce(self.waiting.popitem()[0])
        self._reduce(None)

    def step(self) -> None:
        self.send("all-gather", compute_bytes(self.trained))


class Zero2Rank(Zero1Rank):
    reduces_each_pass = True


class ShardedRank(Rank):
    """The schedule that FSDP and ZeRO-3 share. Only the blocks are resharded after forward."""

    keeps_weights: bool

    def __init__(self, trace: Trace, setting: Setting) -> None:
        super().__init__(trace, setting)
        self.root = self.trace.units[-1]
        self.order = {
            kind: [
                e.subject for e in self.trace.events if e.kind == kind and isinstance(e.subject, ShardingUnit)
            ]
            for kind in ("block_forward", "block_backward")
        }
        self.current: ShardingUnit | None = None
        self.coming: list[ShardingUnit] = []
        self.unreduced: list[ShardingUnit] = []

    def forward(self) -> None:
        self.coming = self.order["block_forward"][::-1]
        self._gather(self.root, is_backward=False)

    def block_forward(self, unit: ShardingUnit) -> None:
        self._leave_block()
        self.current = self.coming.pop()
        self._gather(unit, is_backward=False)

    def backward(self) -> None:
        self._leave_block()
        self.coming = self.order["block_backward"][::-1]
        self.unreduced = [unit for unit in self.trace.units if count_trained(unit.params)]

    def block_backward(self, unit: ShardingUnit) -> None:
        if self.current in self.unreduced and self.current not in self.coming:
            assert self.current is not None
            self.unreduced.remove(self.current)
            self._leave_block(reduces=True)
        self._leave_block()
        self.current = self.coming.pop()
        self._gather(unit, is_backward=True)

    def end(self) -> None:
        self._leave_block()
        for unit in self.unreduced:
            self.reduce(unit)
        if not self.keeps_weights:
            self.free(self.root)

    def _leave_block(self, reduces: bool = False) -> None:
        unit, self.current = self.current, None
        if not self.keeps_weights:
            self.free(unit)
        if unit and reduces:
            self.reduce(unit)

    def _gather(self, unit: ShardingUnit, is_backward: bool) -> None:
        if self.holds(unit):
            return
        size = compute_bytes(unit.params)
        self.send("all-gather", size)
        # The weights are copied out of the all-gather's flat output.
        self.hold("arriving", size)
        self.hold(unit, size)
        self.free("arriving")
        self.after_gather(size, compute_bytes(self.coming[-1].params) if self.coming else 0, is_backward)

    def after_gather(self, size: int, next_size: int, is_backward: bool) -> None:
        raise NotImplementedError

    def reduce(self, unit: ShardingUnit) -> None:
        raise NotImplementedError


class FsdpRank(ShardedRank):
    def __init__(self, trace: Trace, setting: Setting) -> None:
        super().__init__(trace, setting)
        self.place(((FP32 + MOMENTS) * self.numel + self.frozen_bytes) // self.devices)
        self.host += FP32 * self.numel // self.devices if setting.offloads else 0
        may_keep = not setting.always_reshards
        self.keeps_weights = may_keep and self.fits_unsharded(compute_bytes(self.trace.params))
        self.keeps_gradients = (
            may_keep and setting.accumulation > 1 and self.fits_unsharded(FP32 * self.numel)
        )

    def after_gather(self, size: int, next_size: int, is_backward: bool) -> None:
        if is_backward:
            self.hold("arriving", next_size)
        else:
            # FSDP keeps an all-gather's output until the next one has been copied out.
            self.allocate_briefly(size)
            self.hold("last output", size)

    def backward(self) -> None:
        super().backward()
        self.free("last output")

    def gradient(self, info: ParamInfo) -> None:
        if self.keeps_gradients:
            self.allocate_briefly(
                compute_bytes([info]) + (0 if self.holds(info) or not _copied([info]) else FP32 * info.numel)
            )
        self.hold(info, FP32 * info.numel if self.keeps_gradients else compute_bytes([info]))

    def reduce(self, unit: ShardingUnit) -> None:
        if self.keeps_gradients and not self.is_last:
            return
        size = FP32 * count_trained(unit.params)
        self.send("reduce-scatter", size)
        copies = self.devices > 1 or self.setting.offloads
        # The input lives until the next reduce-scatter, so that the pass can go on meanwhile.
        self.hold("reduce-scatter input", copies * size)
        for info in unit.params:
            self.free(info)
        # Beside it lies the output, and under offload also the sum so far, which is uploaded to be added.
        uploads = self.setting.offloads and self.setting.accumulation > 1
        self.allocate_briefly((copies + uploads) * size // self.devices)
        if not self.setting.offloads:
            self.hold(("gradient shard", unit), size // self.devices)

    def end(self) -> None:
        super().end()
        self.free("reduce-scatter input")


class Zero3Rank(ShardedRank):
    def __init__(self, trace: Trace, setting: Setting) -> None:
        super().__init__(trace, setting)
        self.bucket = min(LARGEST_BUCKET, self.numel)
        weights = _copied(self.trained) + self.frozen_bytes
        self.place(((FP32 + MOMENTS + FP32) * self.numel + weights) // self.devices)
        self.state += FP32 * self.bucket
        self.keeps_weights = self.fits_unsharded(compute_bytes(self.trace.params))
        self.in_bucket: list[ParamInfo] = []
        self.filled = 0

    def after_gather(self, size: int, next_size: int, is_backward: bool) -> None:
        self.hold("arriving", next_size)

    def gradient(self, info: ParamInfo) -> None:
        self.hold(info, compute_bytes([info]))

    def reduce(self, unit: ShardingUnit) -> None:
        for info in reversed(unit.params):
            if info.is_trained:
                if self.filled + info.numel > self.bucket:
                    self._reduce_bucket()
                if info.numel <= self.bucket:
                    self.free(info)
                self.in_bucket.append(info)
                self.filled += info.numel

    def _reduce_bucket(self) -> None:
        # DeepSpeed interleaves several gradients by rank in a copy, and widens one that the bucket can't hold.
        if len(self.in_bucket) > 1 or (self.filled > self.bucket and _copied(self.in_bucket)):
            self.allocate_briefly(FP32 * self.filled)
        self.send("reduce-scatter", FP32 * self.filled)
        while self.in_bucket:
            self.free(self.in_bucket.pop())
        self.filled = 0

    def end(self) -> None:
        super().end()
        self._reduce_bucket()


RANKS: dict[str, type[Rank]] = {
    "ddp": DdpRank,
    "zero1": Zero1Rank,
    "zero2": Zero2Rank,
    "fsdp": FsdpRank,
    "zero3": Zero3Rank,
}
