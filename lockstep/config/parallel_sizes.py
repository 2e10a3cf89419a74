"""The sizes of the kinds of parallelism beside data parallelism, and the world sizes that they fit."""

import math
from typing import NamedTuple

from lockstep.errors import ConfigError


def sizes_dividing(*counts: int) -> str:
    """Their common divisors, as an error lists them."""
    common = math.gcd(*counts)
    return ", ".join(str(size) for size in range(1, common + 1) if common % size == 0)


class ParallelSizes(NamedTuple):
    sequence: int = 1
    tensor: int = 1
    expert: int = 1
    pipeline: int = 1

    @property
    def splits_models(self) -> bool:
        return self.tensor * self.expert * self.pipeline > 1

    def in_use(self) -> dict[str, int]:
        """By the name of each option."""
        return {
            f"{kind}_parallel_size": size for kind, size in zip(self._fields, self, strict=True) if size > 1
        }

    def data_parallel_size(self, ranks: int) -> int:
        """The batches that so many `ranks` work on at once. Raises as `check` does."""
        self.check(ranks)
        return ranks // (self.sequence * self.tensor * self.pipeline)

    def check(self, ranks: int) -> None:
        """Raise `ConfigError` unless that many `ranks` can be laid out so."""
        left = ranks
        taken: list[str] = []
        for kind in ("pipeline", "tensor", "expert", "sequence"):
            size = getattr(self, kind)
            if left % size:
                beside = f", or {left} beside {' and '.join(taken)}" if taken else ""
                raise ConfigError(
                    f"{kind}_parallel_size={size} must divide the number of ranks, which is {ranks}{beside}. Launch a "
                    f"multiple of {size * ranks // left} ranks, or choose a size of {sizes_dividing(left)}."
                )
            # Experts are spread over ranks that also serve another dimension.
            if size > 1 and kind != "expert":
                left //= size
                taken.append(f"{kind}_parallel_size={size}")
