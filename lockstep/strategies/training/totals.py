"""All that the ranks must agree on in a step, summed by one small collective and one wait for the device."""

import dataclasses
import math
from typing import Any

import torch

from lockstep.ranks.communicator import Communicator

# Sums of the squares of such checksums are exact in a double.
CHECKSUM_PRIME = 65521
# A double holds three counts of ranks.
FLAG_BASE, FLAGS_IN_A_NUMBER = 2**17, 3


@dataclasses.dataclass(kw_only=True)
class Flags:
    """Truth values on one rank, which may lie on the device. In a sum, how many ranks set each."""

    used_any: Any = False
    used_all: Any = False
    # Whether a parameter that this rank holds got no gradient here.
    missed_any: Any = False
    has_fixed_shares: Any = False
    # Whether buffers changed that are not running statistics, and some among them for which there is no rule.
    changed_buffers: Any = False
    changed_unknown_buffers: Any = False
    ran_norm_layers: Any = False


@dataclasses.dataclass(kw_only=True)
class Totals:
    """One rank's terms, which may lie on the device, or their sums. A term that is None on all ranks is not sent."""

    squared_norm: Any = 0
    loss: Any = 0
    weight: Any = 0
    # Of what must be equal on all ranks, and its square.
    checksum: Any = 0
    squared_checksum: Any = 0
    # The same for the calls of norm layers, which may differ.
    norm_calls: Any = None
    squared_norm_calls: Any = None
    # Of the batches that `Weighting` has weighed.
    shares: Any = None
    predicted_shares: Any = None
    # Over those whose losses have further divisors: their number, and those divisors over the weight.
    compared_batches: Any = None
    ratios: Any = None
    squared_ratios: Any = None
    flags: Flags = dataclasses.field(default_factory=Flags)

    def all_reduce(self, comm: Communicator, call: str) -> "Totals":
        numbers = {name: term for name, term in vars(self).items() if name != "flags" and term is not None}
        places = {name: divmod(index, FLAGS_IN_A_NUMBER) for index, name in enumerate(vars(self.flags))}
        terms = [(slot, term, 1) for slot, term in enumerate(numbers.values())]
        terms += [
            (len(numbers) + slot, getattr(self.flags, name), FLAG_BASE**digit)
            for name, (slot, digit) in places.items()
        ]
        known = [0.0] * (terms[-1][0] + 1)
        for slot, term, factor in terms:
            known[slot] += 0 if isinstance(term, torch.Tensor) else term * factor
        mine = torch.tensor(known, dtype=torch.float64, device="cpu").to(comm.device, non_blocking=True)
        for slot, term, factor in terms:
            if isinstance(term, torch.Tensor):
                mine[slot].add_(term, alpha=factor)
        sums = comm.total(call, mine)
        counts = {
            name: int(sums[len(numbers) + slot]) // FLAG_BASE**digit % FLAG_BASE
            for name, (slot, digit) in places.items()
        }
        found: Any = dict.fromkeys(vars(self), 0) | dict(zip(numbers, sums, strict=False))
        return Totals(**found | {"flags": Flags(**counts)})


def are_all_equal(total: float, squares: float, ranks: int) -> bool:
    """From the sum of the ranks' checksums, and that of their squares."""
    return total**2 == squares * ranks < math.inf
