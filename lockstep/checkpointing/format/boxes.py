"""Resharding between boxes of a tensor, as where tensor parallelism splits its columns."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from lockstep.shards import Box


class Overlap(NamedTuple):
    """Where a saved box meets a request: `length` of its elements from `start` on contain `target`'s."""

    start: int
    length: int
    target: torch.Tensor
    strides: tuple[int, ...]

    def fill(self, run: torch.Tensor) -> None:
        self.target.copy_(run.as_strided(self.target.shape, self.strides))


def overlaps(
    shape: tuple[int, ...], saved: Box, wanted: Box, start: int, out: torch.Tensor
) -> Iterator[Overlap]:
    """`out` is to hold the elements of the box `wanted` from `start` on."""
    full = tuple((0, size) for size in shape)
    saved, rest = saved or full, out.view(-1)
    strides = tuple(math.prod(size for _, size in saved[dim + 1 :]) for dim in range(len(shape)))
    for box in _boxes_of_run(wanted or full, start, start + len(rest)):
        sizes = [size for _, size in box]
        target, rest = rest[: math.prod(sizes)].view(sizes), rest[math.prod(sizes) :]
        first = last = 0
        for dim, ((offset, size), (saved_offset, saved_size)) in enumerate(zip(box, saved, strict=True)):
            begin, end = max(offset, saved_offset), min(offset + size, saved_offset + saved_size)
            if begin >= end:
                break
            target = target.narrow(dim, begin - offset, end - begin)
            first += (begin - saved_offset) * strides[dim]
            last += (end - 1 - saved_offset) * strides[dim]
        else:
            yield Overlap(first, last + 1 - first, target, strides)


def _boxes_of_run(box: Box, start: int, stop: int) -> Iterator[Box]:
    """In order: the end of a first row, whole rows, and the start of a last one."""
    if not box:
        # A rank's shard of a scalar may be empty.
        yield from [()] * (stop - start)
        return
    (offset, _), inner = box[0], box[1:]
    width = math.prod(size for _, size in inner)
    while start < stop:
        row, column = divmod(start, width)
        if column or stop - start < width:
            end = min(stop, (row + 1) * width)
            yield from (
                ((offset + row, 1), *each) for each in _boxes_of_run(inner, column, end - row * width)
            )
        else:
            end = stop - stop % width
            yield ((offset + row, (end - start) // width), *inner)
        start = end
