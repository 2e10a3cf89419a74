"""Sequence parallelism: several ranks share each sequence, and exchange heads for tokens around attention.

One rule keeps the numbers right. Every rank of a group ends with the same loss, and each collective's
backward pass is its exact adjoint. A group's gradients then add up to N times the true one, which the
engines' average over all ranks divides out.
"""

from lockstep.sequence.functions import (
    attention,
    cross_entropy,
    gather,
    position_ids,
    shift_labels,
    split,
    total,
    whole,
)
from lockstep.sequence.group import unsplit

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
