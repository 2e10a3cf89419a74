"""What loaders, windows and the strategy share: who gets which data, and which batch is in hand."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from lockstep.data.comparing import are_alike
from lockstep.errors import RankMismatchError
from lockstep.ranks.team import Team, name_ranks

DIFFERENT_RESULTS = (
    "gave different values for a metric, as they would for their own slices. Pass values of the whole "
    "sequence: lockstep.sequence.gather(x) joins slices, and lockstep.sequence.total(x) adds up their sums."
)
DIFFERENT_DATA = (
    "hold different batches. Split data by strategy.data_parallel_rank(), not by rank(), and pass `seed` to "
    "create_strategy if loading or collating draws random numbers."
)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Turn:
    """One batch in the user's hands."""

    is_filler: bool
    # In a window: its weight over that of the window on all ranks, and whether it ends the window.
    share: float | None = None
    is_last: bool = True


@dataclasses.dataclass(kw_only=True)
class DataContext:
    team: Team
    # Data-parallel: the ranks that share a sequence count as one.
    rank: int
    size: int
    # The turns of the window that was handed out last, until its `step`.
    open_window: list[Turn] | None = None
    # Metrics that are scoring a filler batch, and will forget it.
    metric_trials: list[object] = dataclasses.field(default_factory=list)
    # Loops nest, as when an evaluation runs inside a window.
    _turns: list[Turn] = dataclasses.field(default_factory=list)

    @property
    def sequence_size(self) -> int:
        return self.team.size // self.size

    @property
    def sequence_rank(self) -> int:
        return self.team.rank % self.sequence_size

    @contextlib.contextmanager
    def during(self, turn: Turn) -> Iterator[None]:
        self._turns.append(turn)
        try:
            yield
        finally:
            if turn in self._turns:
                self._turns.remove(turn)

    @contextlib.contextmanager
    def taking_over_turns(self) -> Iterator[list[Turn]]:
        """Collects the turns that begin inside, and ends them: their batches are handed out anew."""
        before, begun = list(self._turns), []  # type: ignore[var-annotated]
        yield begun
        begun += [turn for turn in self._turns if turn not in before]
        self._turns = [turn for turn in self._turns if turn in before]

    def is_filler(self) -> bool:
        return bool(self._turns) and self._turns[-1].is_filler

    def window_turn(self) -> Turn | None:
        """The turn of the innermost window that is being iterated."""
        return next((turn for turn in reversed(self._turns) if turn.share is not None), None)

    def for_each_data_rank(self, values: Sequence[Any], complaint: str = DIFFERENT_RESULTS) -> list[Any]:
        """Of one value for each rank, one for each data-parallel rank. The others must be the same."""
        for first in range(0, len(values), self.sequence_size):
            group = range(first, first + self.sequence_size)
            if not all(are_alike(values[first], values[rank]) for rank in group[1:]):
                raise RankMismatchError(f"The {name_ranks(group)} share each sequence, but {complaint}")
        return list(values[:: self.sequence_size])
