"""Where each rank's shard lies in a full tensor, in a form that fits a roll call."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from lockstep.shards import Box, Shard, box_shape, cut_box


class ShardLayout(NamedTuple):
    """A `Shard` without its data. All fields are integers."""

    start: int
    length: int
    replica: int
    replicas: int
    # Whether it is one of nearly equal parts, so that padding all to the longest costs little.
    is_regular: int
    # The flat indices of the first and the last element of its box, which say the box in two numbers.
    first: int
    last: int

    @classmethod
    def of(cls, shard: Shard) -> "ShardLayout":
        length, first, last = shard.data.numel(), 0, 0
        box = shard.box if shard.box and length else [(0, size) for size in shard.shape]
        for (offset, size), full_size in zip(box, shard.shape, strict=True):
            first, last = first * full_size + offset, last * full_size + offset + size - 1
        fills_box = bool(shard.box) and length == math.prod(box_shape(shard.shape, shard.box))
        is_regular = bool(shard.chunk) or fills_box
        return cls(shard.start, length, shard.replica, shard.replicas, is_regular, first, last)

    def sent_by_first_replica(self) -> "ShardLayout":
        return self._replace(length=0) if self.replica else self

    def sent_by_all_replicas(self) -> "ShardLayout":
        """Each replica sends another slice of the shard, so that every rank has as much to send."""
        begin, end = (self.length * index // self.replicas for index in (self.replica, self.replica + 1))
        return self._replace(start=self.start + begin, length=end - begin)


@contextlib.contextmanager
def targets_in(full: torch.Tensor, layouts: Sequence[ShardLayout]) -> Iterator[list[torch.Tensor]]:
    """A flat tensor for each layout to receive into. After the block, their elements are in place in `full`."""
    find_box = functools.cache(functools.partial(box_between, tuple(full.shape)))
    boxes = [find_box(layout.first, layout.last) for layout in layouts]
    views = {box: cut_box(full, box) for box in set(boxes)}
    dense = {box: view.contiguous() for box, view in views.items()}
    yield [
        dense[box].view(-1)[layout.start : layout.start + layout.length]
        for box, layout in zip(boxes, layouts, strict=True)
    ]
    for box, view in views.items():
        if dense[box] is not view:
            view.copy_(dense[box])


def box_between(shape: tuple[int, ...], first: int, last: int) -> Box:
    box = []
    for size in reversed(shape):
        (first, low), (last, high) = divmod(first, size), divmod(last, size)
        box.append((low, high - low + 1))
    return tuple(reversed(box))
