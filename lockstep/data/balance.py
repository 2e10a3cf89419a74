"""Which samples of an update go to which rank and micro-batch. Peers work out the same plan from their sizes."""

import bisect
import heapq
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Beyond the fewest micro-batches on a rank, how many more are tried. More of them need less padding.
EXTRA_ROUNDS = 8
# The most ranks that share their samples, so that a rank's planning doesn't grow with the job.
PEERS = 8

Group = list[int]


def usual_width(length: int) -> int:
    """The next of 8, 16 and so on up to 64, and from there of four widths for each doubling."""
    step = 1 << max(length.bit_length() - 3, 3)
    return -(-length // step) * step


def peer_group(loads: np.ndarray, rank: int) -> np.ndarray:
    """The ranks that `rank` shares samples with. They are chosen so that all groups have about one mean load."""
    count = math.ceil(len(loads) / PEERS)
    # With these, every group has as many members, and a missing one counts as average.
    padded = np.append(loads, np.full(-len(loads) % count, loads.mean()))
    order = np.argsort(-padded, kind="stable")
    totals, groups = np.zeros(count), np.empty(len(padded), int)
    layers = order.reshape(-1, count)
    # The most uneven layers first, so that the even ones can make up for them.
    for layer in layers[np.argsort(-np.ptp(padded[layers], axis=1), kind="stable")]:
        takers = np.argsort(totals, kind="stable")
        groups[layer] = takers
        totals[takers] += padded[layer]
    return np.flatnonzero(groups[: len(loads)] == groups[rank])


def balance_loads(
    lengths: Sequence[int],
    ranks: int,
    limit: int,
    *,
    overhead: int,
    pads: bool = True,
    extras: Sequence[int] = (),
    is_padding_free: bool = False,
    has_few_counts: bool = False,
) -> list[list[Group]]:
    """For each rank, its micro-batches as indices of samples. Those of like length go together.

    A micro-batch costs `overhead`, its samples' `extras` and, unless `is_padding_free`, its positions. Without `pads`,
    its samples are of one length. With `has_few_counts` it has 1, 2, 3, 4, 6, 8, 12 or so on of them.
    """
    if not lengths:
        return [[] for _ in range(ranks)]
    extras = extras or [0] * len(lengths)
    order = sorted(range(len(lengths)), key=lambda row: (-lengths[row], row))

    def cost(group: Group) -> int:
        return sum(extras[row] for row in group) + (0 if is_padding_free else len(group) * lengths[group[0]])

    def cutter(rows: Group) -> "_Cutter":
        sizes = [-lengths[row] for row in rows], [0, *itertools.accumulate(extras[row] for row in rows)]
        return _Cutter(rows, *sizes, limit, pads, is_padding_free, has_few_counts)

    def by_length(rounds: int) -> list[list[Group]]:
        groups = everyone.into(rounds * ranks)
        return _assign([(cost(group), group) for group in groups], ranks, rounds)

    def time_of(plan: list[list[Group]]) -> int:
        return max(sum(map(cost, groups)) for groups in plan) + overhead * max(map(len, plan))

    everyone = cutter(order)
    fewest = math.ceil(len(everyone.cut(everyone.largest)) / ranks)
    if not is_padding_free:
        return min(map(by_length, range(fewest, fewest + EXTRA_ROUNDS + 1)), key=time_of)
    # Dealing single samples levels the ranks best, but each rank then has all lengths, and so more micro-batches.
    dealt = _assign([(extras[row], [row]) for row in order], ranks, len(order))
    shares = [
        cutter(sorted((row for (row,) in rows), key=lambda row: (-lengths[row], row))) for rows in dealt
    ]
    rounds = max(len(each.cut(each.largest)) for each in shares)
    return min(
        [by_length(fewest), by_length(fewest + 1), [each.into(rounds) for each in shares]], key=time_of
    )


class _Cutter(NamedTuple):
    """Cuts samples, the longest first, into micro-batches. A capacity counts extras where padding is free."""

    rows: Group
    negative_lengths: list[int]
    summed_extras: list[int]
    limit: int
    pads: bool
    is_padding_free: bool
    has_few_counts: bool

    @property
    def largest(self) -> int:
        return self.summed_extras[-1] if self.is_padding_free else self.limit

    def cut(self, capacity: int) -> list[slice]:
        spans, start, sums = [], 0, self.summed_extras
        while start < len(self.rows):
            length = -self.negative_lengths[start]
            end = len(self.rows) if self.pads else bisect.bisect(self.negative_lengths, -length)
            if self.is_padding_free:
                end = min(end, bisect.bisect(sums, sums[start] + capacity) - 1)
            count = max(min((self.limit if self.is_padding_free else capacity) // length, end - start), 1)
            count -= count % (1 << max(count.bit_length() - 2, 0)) if self.has_few_counts else 0
            spans.append(slice(start, start + count))
            start += count
        return spans

    def into(self, most: int) -> list[Group]:
        """At the smallest capacity that needs no more than `most`."""
        capacity = bisect.bisect_left(range(self.largest), True, key=lambda each: len(self.cut(each)) <= most)
        return [self.rows[span] for span in self.cut(capacity)]


def _assign(groups: list[tuple[int, Group]], takers: int, most: int) -> list[list[Group]]:
    """The costliest first, each to the least busy that has fewer than `most`."""
    assigned: list[list[Group]] = [[] for _ in range(takers)]
    loads = [(0, taker) for taker in range(takers)]
    for cost, group in sorted(groups, key=lambda each: -each[0]):
        load, taker = heapq.heappop(loads)
        assigned[taker].append(group)
        if len(assigned[taker]) < most:
            heapq.heappush(loads, (load + cost, taker))
    return assigned
