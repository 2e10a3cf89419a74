"""torch's shuffling samplers, with the same order. Theirs is a list, at 48 bytes for each sample."""

from collections.abc import Iterator

import torch
from torch.utils.data import DistributedSampler, RandomSampler

CHUNK = 2**14


def permutation(count: int, generator: torch.Generator, stop: int | None = None) -> Iterator[int]:
    dtype = torch.int32 if count < 2**31 else torch.int64
    order = torch.randperm(count, generator=generator, dtype=dtype, device="cpu")[:stop]
    for start in range(0, len(order), CHUNK):
        yield from order[start : start + CHUNK].tolist()


class CompactRandomSampler(RandomSampler):
    """Without replacement."""

    def __iter__(self) -> Iterator[int]:
        count, generator = len(self.data_source), self.generator
        if generator is None:
            generator = torch.Generator().manual_seed(
                int(torch.empty((), dtype=torch.int64, device="cpu").random_())
            )
        for done in range(0, self.num_samples, count):
            yield from permutation(count, generator, self.num_samples - done)


class UnshardedSampler(DistributedSampler):
    """The order that a `DistributedSampler` has on one rank."""

    def __init__(self, sharded: DistributedSampler) -> None:
        super().__init__(sharded.dataset, 1, 0, shuffle=sharded.shuffle, seed=sharded.seed)

    def __iter__(self) -> Iterator[int]:
        if not self.shuffle:
            return iter(range(len(self)))
        return permutation(len(self), torch.Generator().manual_seed(self.seed + self.epoch))
