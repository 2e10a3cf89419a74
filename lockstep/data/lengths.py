"""How many windows an epoch has, and how many are left of it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from lockstep.data.sources import BatchSource, IndexedSource


@dataclasses.dataclass(frozen=True)
class EpochLength:
    source: BatchSource
    # The micro-batches, and those that are not short: one entry, or one for each rank where each has its own data.
    batches: list[int | None]
    full_batches: list[int | None]

    def count_windows(self, window_size: int, drop_last: bool, start: Sequence[int] = ()) -> int:
        """Those after the position `start`. With `drop_last`, only the full ones."""
        lengths: list[Any] = self.full_batches if drop_last else self.batches
        if any(start) and None not in lengths:
            if isinstance(self.source, IndexedSource) and self.source.counts_samples:
                lengths = [self.source.count_batches_after(start[0], full=drop_last)]
            else:
                left = [max(length - done, 0) for length, done in zip(lengths, start, strict=True)]
                first = sum(start) % len(start)
                lengths = left[first:] + left[:first]
        return count_windows(lengths, window_size, drop_last)

    def lacks_a_full_window(self, position: list[int], window_size: int) -> bool:
        """After `position`. False where the length is not known."""
        if None in self.full_batches:
            return False
        if isinstance(self.source, IndexedSource) and self.source.counts_samples:
            return self.source.count_batches_after(position[0], full=True) < window_size
        return sum(position) // window_size >= self.count_windows(window_size, drop_last=True)


def count_windows(lengths: list[int | None], window_size: int, drop_last: bool = False) -> int:
    """The windows of one shared run of batches, or over one run for each rank."""
    known = [length for length in lengths if length is not None]
    if len(known) < len(lengths):
        raise TypeError("The data has no length, so the number of batches in an epoch is not known.")
    if drop_last:
        return min(length * len(known) + rank for rank, length in enumerate(known)) // window_size
    turns = max((length - 1) * len(known) + rank + 1 if length else 0 for rank, length in enumerate(known))
    return -(-turns // window_size)
