"""Which rows of an update go to which rank and micro-batch. All ranks work out the same plan from the rows' lengths."""

import bisect
import heapq
import math
from collections.abc import Sequence

# Beyond the fewest micro-batches on a rank, how many more are tried. More of them need less padding.
EXTRA_ROUNDS = 8

Group = list[int]


def usual_width(length: int) -> int:
    """The next of 8, 16 and so on up to 64, and from there of four widths for each doubling."""
    step = 1 << max(length.bit_length() - 3, 3)
    return -(-length // step) * step


def balance_loads(
    lengths: Sequence[int],
    ranks: int,
    limit: int,
    *,
    overhead: int,
    pads: bool = True,
    extras: Sequence[int] = (),
    has_few_counts: bool = False,
) -> list[list[Group]]:
    """For each rank, its micro-batches as indices of rows. Rows of like length go together.

    A micro-batch costs its positions, its rows' `extras` and `overhead`. Without `pads`, its rows are of one length.
    With `has_few_counts` it has 1, 2, 3, 4, 6, 8, 12 or so on of them.
    """
    extras = extras or [0] * len(lengths)
    order = sorted(range(len(lengths)), key=lambda row: (-lengths[row], row))
    descending = [lengths[row] for row in order]

    def cut(capacity: int) -> list[range]:
        spans, start = [], 0
        while start < len(order):
            end = len(order) if pads else bisect.bisect(descending, -descending[start], key=lambda n: -n)
            count = min(max(capacity // descending[start], 1), end - start)
            count -= count % (1 << max(count.bit_length() - 2, 0)) if has_few_counts else 0
            spans.append(range(start, start + count))
            start = spans[-1].stop
        return spans

    def plan(rounds: int) -> tuple[int, list[list[Group]]]:
        capacity = bisect.bisect_left(range(limit), True, key=lambda each: len(cut(each)) <= rounds * ranks)
        members = [order[span.start : span.stop] for span in cut(capacity)]
        groups = [(sum(lengths[rows[0]] + extras[row] for row in rows), rows) for rows in members]
        busiest, assigned = _assign(groups, ranks, rounds)
        return busiest + rounds * overhead, assigned

    fewest = math.ceil(len(cut(limit)) / ranks)
    return min(map(plan, range(fewest, fewest + EXTRA_ROUNDS + 1)), key=lambda each: each[0])[1]


def pack(lengths: Sequence[int], ranks: int, limit: int, *, extras: Sequence[int] = ()) -> list[list[Group]]:
    """Like `balance_loads`, for rows that are joined end to end."""
    extras = extras or [0] * len(lengths)
    rounds = math.ceil(sum(min(length, limit) for length in lengths) / (limit * ranks))
    while True:
        _, bins = _assign(
            [(length, [row]) for row, length in enumerate(lengths)], rounds * ranks, len(lengths)
        )
        groups = [(sum(lengths[row] for (row,) in rows), [row for (row,) in rows]) for rows in bins if rows]
        if all(cost <= limit or len(rows) == 1 for cost, rows in groups):
            costs = [(positions + sum(extras[row] for row in rows), rows) for positions, rows in groups]
            return _assign(costs, ranks, rounds)[1]
        rounds += 1


def _assign(groups: list[tuple[int, Group]], takers: int, most: int) -> tuple[int, list[list[Group]]]:
    """The costliest first, each to the least busy that has fewer than `most`. Also returns the busiest one's cost."""
    assigned: list[list[Group]] = [[] for _ in range(takers)]
    loads, busiest = [(0, taker) for taker in range(takers)], 0
    for cost, group in sorted(groups, key=lambda each: -each[0]):
        load, taker = heapq.heappop(loads)
        assigned[taker].append(group)
        busiest = max(busiest, load + cost)
        if len(assigned[taker]) < most:
            heapq.heappush(loads, (load + cost, taker))
    return busiest, assigned
