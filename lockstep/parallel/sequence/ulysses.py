"""Ulysses attention: each rank attends over the whole sequence, with its part of the heads."""

import math
from collections.abc import Sequence

import torch

from lockstep.errors import ConfigError
from lockstep.parallel.sequence.group import SequenceGroup
from lockstep.ranks.functional import Split, all_to_all


def require_divisible(heads: int, size: int) -> None:
    if heads % size:
        sizes = [str(divisor) for divisor in range(1, heads + 1) if heads % divisor == 0]
        raise ConfigError(
            f"sequence_parallel_size={size} must divide the model's {heads} attention heads. "
            f"Use one of: {', '.join(sizes)}."
        )


def to_heads(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, group: SequenceGroup, lengths: Sequence[int]
) -> list[torch.Tensor]:
    """From (batch, heads, slice, width) to (batch, this rank's heads, sequence, width)."""
    require_divisible(query.shape[1], group.size)
    results = []
    for tensor in (query, key, value):
        by_token = tensor.transpose(1, 2)
        # Ranks whose queries share a key-value head each need a copy of it.
        copies = group.size // math.gcd(tensor.shape[1], group.size)
        if copies > 1:
            by_token = by_token.repeat_interleave(copies, dim=2)
        heads = Split(2, [by_token.shape[2] // group.size] * group.size)
        results.append(
            all_to_all(by_token, group.dim, scatter=heads, gather=Split(1, lengths)).transpose(1, 2)
        )
    return results


def to_slices(output: torch.Tensor, group: SequenceGroup, lengths: Sequence[int]) -> torch.Tensor:
    """From (batch, sequence, this rank's heads, width) to (batch, slice, heads, width)."""
    heads = Split(2, [output.shape[2]] * group.size)
    return all_to_all(output, group.dim, scatter=Split(1, lengths), gather=heads)


def own_heads(tensor: torch.Tensor, dim: int, group: SequenceGroup) -> torch.Tensor:
    """This rank's part of a mask or bias, unless all heads share it."""
    if tensor.ndim < -dim or tensor.shape[dim] == 1:
        return tensor
    return tensor.chunk(group.size, dim)[group.rank]
