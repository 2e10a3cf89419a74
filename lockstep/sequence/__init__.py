"""Sequence parallelism: several ranks share each sequence, with an all-to-all around attention (Ulysses).

One rule keeps the numbers right. Every rank of a group ends with the same loss, and each collective's
backward pass is its exact adjoint. Only the group's first rank seeds the backward pass, so the ranks'
gradients sum to the true one.
"""

from lockstep.parallel.sequence.functions import (
    attention,
    cross_entropy,
    gather,
    position_ids,
    shift_labels,
    split,
    total,
    whole,
)
from lockstep.parallel.sequence.group import unsplit

__all__ = [
    "attention",
    "cross_entropy",
    "gather",
    "position_ids",
    "shift_labels",
    "split",
    "total",
    "unsplit",
    "whole",
]
