"""Reduce-scattering gradients in buckets, for engines whose ranks hold whole weights and shard the optimizer.

Gradients are summed in the bucket that is sent, so they are never held twice. DeepSpeed's own buckets are copied once
more, and then all-reduced, which sends twice as much.
"""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lockstep import spans
from lockstep.errors import LockstepError
from lockstep.host_memory import use_huge_pages
from lockstep.internals.torch import reduce_scatter_flat, zero_all
from lockstep.models.hooks import GradientHooks
from lockstep.ranks.communicator import Communicator
from lockstep.strategies.backends.fsdp_gloo import reduce_scatter_pairwise
from lockstep.transfers import wait_for_stream

# On a GPU, about so many elements of each bucket's first reduction are compared with an all-reduce.
CHECKED_ELEMENTS = 4096


@dataclasses.dataclass(eq=False)
class Bucket:
    # Where each gradient lies in it, by the index of its parameter.
    members: dict[int, slice]
    # The length of each rank's part.
    parts: list[int]
    # Whether its one gradient shares memory with nothing else, and so can be the bucket itself.
    adopts_gradient: bool = False
    # This rank's sums since the last reduction, and the members that have one.
    pending: torch.Tensor | None = None
    filled: set[int] = dataclasses.field(default_factory=set)
    # This rank's part of all reductions so far.
    reduced: torch.Tensor | None = None
    is_checked: bool = False

    @property
    def is_even(self) -> bool:
        return min(self.parts) == max(self.parts)


def buckets_of_partitions(places: Sequence[slice], length: int, ranks: int, limit: int) -> list[Bucket]:
    """For parameters at `places` in one flat buffer, of which each rank owns `length` elements in turn.

    A bucket has neighbours of at most `limit` elements together. The last parameters fill theirs first.
    """

    def bucket(members: Sequence[int], start: int, stop: int) -> Bucket:
        bounds = [min(max(rank * length, start), stop) for rank in range(ranks + 1)]
        return Bucket(
            {index: slice(places[index].start - start, places[index].stop - start) for index in members},
            [high - low for low, high in itertools.pairwise(bounds)],
        )

    if sum(place.stop - place.start for place in places) <= limit:
        return [bucket(range(len(places)), 0, length * ranks)]
    # DeepSpeed's `round_robin_gradients` puts other parameters between two that follow each other.
    successor = dict(itertools.pairwise(sorted(range(len(places)), key=lambda index: places[index].start)))
    groups: list[list[int]] = []
    for index in reversed(range(len(places))):
        is_neighbour = groups and successor.get(index) == groups[-1][-1]
        if not is_neighbour or places[groups[-1][0]].stop - places[index].start > limit:
            groups.append([])
        groups[-1].append(index)
    return [bucket(group, places[group[-1]].start, places[group[0]].stop) for group in reversed(groups)]


class Reduction(NamedTuple):
    """One that is under way."""

    bucket: Bucket
    # Where this rank's part arrives.
    own: torch.Tensor
    works: list[Any]
    # For the check: every so many elements of the bucket, all-reduced, and the same for their magnitudes.
    expected: torch.Tensor | None


class GradientBuckets:
    """Buckets are reduced last to first on all ranks alike, whichever parameters each has used.

    Args:
        hooks: On the parameters.
        buckets: In the order of the parameters.
        comm: Over the ranks that have a part.
        dtype: Of the sums.
        divisor: What the sum over the ranks is divided by.
        in_flight: How many reductions may be under way while the backward pass goes on.
        all_reduces: Whether buckets of unequal parts are all-reduced, and not reduced to one owner after another.
        host: Under offload from a GPU, flat memory for all of this rank's parts.
    """

    def __init__(
        self,
        hooks: GradientHooks,
        buckets: list[Bucket],
        comm: Communicator,
        *,
        dtype: torch.dtype,
        divisor: int,
        in_flight: int,
        all_reduces: bool = False,
        host: torch.Tensor | None = None,
    ) -> None:
        self._leaves, self._buckets, self._comm = hooks.leaves, buckets, comm
        self._group: Any = getattr(comm, "group", None)
        self._dtype, self._divisor = dtype, divisor
        self._most_in_flight, self._all_reduces = in_flight, all_reduces
        self._is_gloo = comm.size > 1 and dist.get_backend(self._group) == "gloo"
        self._starts = {bucket: sum(bucket.parts[: comm.rank]) for bucket in buckets}
        lengths = [bucket.parts[comm.rank] for bucket in buckets]
        self._on_host = [] if host is None else host[: sum(lengths)].split(lengths)
        self._bucket_of = {index: bucket for bucket in buckets for index in bucket.members}
        self._shards = [self._shard_of(index) for index in range(len(self._leaves))]
        # Of the running pass: the buckets that it has yet to start, each with the gradients that it waits for.
        self._awaited: dict[Bucket, set[int]] = {}
        self._in_flight: collections.deque[Reduction] = collections.deque()
        self._failed_checks: list[torch.Tensor] = []
        self._is_reduced = False
        hooks.after_each(self._on_gradient)

    def _shard_of(self, index: int) -> tuple[Bucket, slice]:
        bucket = self._bucket_of[index]
        place, start = bucket.members[index], self._starts[bucket]
        return bucket, slice(max(place.start - start, 0), max(place.stop - start, 0))

    @contextlib.contextmanager
    def backward_pass(self, *, reduces: bool, overlaps: bool) -> Iterator[None]:
        """Around a pass that adds gradients. Its reductions may still be under way afterwards."""
        self._is_reduced = False
        reduces = reduces and self._comm.size > 1
        if reduces and overlaps:
            self._awaited = {bucket: set(bucket.members) for bucket in self._buckets}
        try:
            yield
            rest = list(self._awaited) if overlaps else self._buckets
        finally:
            self._awaited = {}
        if reduces:
            self._start_all(rest)

    def _on_gradient(self, index: int) -> None:
        leaf, bucket = self._leaves[index], self._bucket_of[index]
        if leaf.grad is not None:
            self._add(bucket, index, leaf.grad.detach())
            leaf.grad = None
        # Reentrant checkpointing may bring another gradient after the bucket has gone. It waits for the next one.
        if bucket in self._awaited:
            self._awaited[bucket].discard(index)
        while self._awaited and not next(reversed(self._awaited.values())):
            self._start(self._awaited.popitem()[0])

    def _add(self, bucket: Bucket, index: int, gradient: torch.Tensor) -> None:
        if bucket.pending is None and bucket.adopts_gradient:
            bucket.pending = gradient.to(self._dtype).reshape(-1)
        else:
            place = self._pending(bucket)[bucket.members[index]].view(gradient.shape)
            place.add_(gradient) if index in bucket.filled else place.copy_(gradient)
        bucket.filled.add(index)

    def _pending(self, bucket: Bucket) -> torch.Tensor:
        """Nothing reads the padding between its gradients."""
        if bucket.pending is None:
            bucket.pending = torch.empty(sum(bucket.parts), dtype=self._dtype, device=self._comm.device)
            use_huge_pages(bucket.pending)
        return bucket.pending

    def _start_all(self, buckets: list[Bucket]) -> None:
        for bucket in reversed(buckets):
            self._start(bucket)
        self._is_reduced = True

    @spans.ENGINE
    def _start(self, bucket: Bucket) -> None:
        flat, comm = self._pending(bucket), self._comm
        zero_all([flat[place] for index, place in bucket.members.items() if index not in bucket.filled])
        bucket.pending, bucket.filled = None, set()
        if self._divisor != 1:
            flat.div_(self._divisor)
        own, works, expected = flat.narrow(0, self._starts[bucket], bucket.parts[comm.rank]), [], None
        if flat.is_cuda and comm.size > 1 and not bucket.is_checked:
            sample, bucket.is_checked = flat[:: _sampling_step(bucket)], True
            expected = torch.stack([sample, sample.abs()])
            works.append(dist.all_reduce(expected, group=self._group, async_op=True))
        # Gloo's reduce-scatter is an all-reduce of a copy.
        if self._is_gloo and flat.is_cpu and not self._most_in_flight and (bucket.is_even or comm.size == 2):
            own = torch.empty_like(own)
            reduce_scatter_pairwise(own, flat.split(bucket.parts), self._group)
        elif comm.size > 1:
            works += self._start_collectives(bucket, flat, own)
        self._in_flight.append(Reduction(bucket, own, works, expected))
        self.wait(leaving=self._most_in_flight)

    def _start_collectives(self, bucket: Bucket, flat: torch.Tensor, own: torch.Tensor) -> list[Any]:
        options: Any = {"group": self._group, "async_op": True}
        if bucket.is_even and not self._is_gloo:
            return [reduce_scatter_flat(own, flat, **options)]
        if self._all_reduces:
            return [dist.all_reduce(flat, **options)]
        parts = enumerate(flat.split(bucket.parts))
        return [dist.reduce(part, group_dst=rank, **options) for rank, part in parts if len(part)]

    def wait(self, leaving: int = 0) -> None:
        """For all but the newest `leaving` reductions, whose buckets it frees. On a GPU, only the stream waits."""
        while len(self._in_flight) > leaving:
            bucket, own, works, expected = self._in_flight.popleft()
            for work in works:
                work.wait()
            if expected is not None:
                self._check(bucket, own, expected)
            if bucket.reduced is not None and bucket.reduced.device == own.device:
                bucket.reduced.add_(own)
                continue
            if bucket.reduced is not None:
                own.add_(bucket.reduced.to(own.device, non_blocking=True))
            bucket.reduced = own if own.nbytes == own.untyped_storage().nbytes() else own.clone()

    def _check(self, bucket: Bucket, own: torch.Tensor, expected: torch.Tensor) -> None:
        step, start = _sampling_step(bucket), self._starts[bucket]
        found = own[-start % step :: step]
        sums, magnitudes = expected.narrow(1, -(-start // step), len(found))
        allowed = 1e-3 * magnitudes + torch.finfo(self._dtype).tiny * self._comm.size
        self._failed_checks.append(((found - sums).abs() > allowed).any())

    def gradients(self) -> list[torch.Tensor | None]:
        """Finish any reduction, and return this rank's shard of each gradient. Collective."""
        if not self._is_reduced:
            self._start_all(self._buckets)
        self.wait()
        checks, self._failed_checks = self._failed_checks, []
        if checks and torch.stack(checks).any():
            raise LockstepError(
                "A reduce-scatter of gradients gave other sums than an all-reduce of the same values, so this "
                "build of PyTorch or NCCL can't be trusted with it. Nothing was updated. Use ddp, or another build."
            )
        if self._on_host:
            self._move_to_host()
        return [bucket.reduced[shard] for bucket, shard in self._shards]  # type: ignore[index]

    def _move_to_host(self) -> None:
        pairs = zip(self._buckets, self._on_host, strict=True)
        if moving := [(bucket, host) for bucket, host in pairs if bucket.reduced is not host]:
            for bucket, host in moving:
                bucket.reduced = host.copy_(bucket.reduced, non_blocking=True)
            wait_for_stream(self._comm.device)

    def has_late_gradients(self) -> bool:
        return any(bucket.filled for bucket in self._buckets)

    def expect_late_gradients(self) -> None:
        self._is_reduced = False

    def clear(self) -> None:
        """It waits for nothing, since the other ranks may have failed."""
        for bucket in self._buckets:
            bucket.pending, bucket.filled, bucket.reduced = None, set(), None
        self._in_flight.clear()
        self._is_reduced = False

    def tensors(self) -> list[torch.Tensor]:
        """All that holds gradients, once the reductions that are under way have ended."""
        self.wait()
        return [
            each for bucket in self._buckets for each in (bucket.pending, bucket.reduced) if each is not None
        ]


def _sampling_step(bucket: Bucket) -> int:
    return max(1, sum(bucket.parts) // CHECKED_ELEMENTS)
