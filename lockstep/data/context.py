"""What loaders, windows and the strategy share: who gets which data, and which batch is in hand."""

import contextlib
import dataclasses
from collections.abc import Iterator

from lockstep.ranks.team import Team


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

    @contextlib.contextmanager
    def during(self, turn: Turn) -> Iterator[None]:
        self._turns.append(turn)
        try:
            yield
        finally:
            self._turns.remove(turn)

    def is_filler(self) -> bool:
        return bool(self._turns) and self._turns[-1].is_filler

    def window_turn(self) -> Turn | None:
        """The turn of the innermost window that is being iterated."""
        return next((turn for turn in reversed(self._turns) if turn.share is not None), None)

    def for_each_data_rank(self, values: list) -> list:
        """Of one value for each rank, one for each data-parallel rank."""
        return values[:: self.team.size // self.size]
