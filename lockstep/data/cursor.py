"""Where a prepared loader stands."""

import dataclasses
from typing import Any, NamedTuple

from lockstep.data.streams import StreamState


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cursor:
    epoch: int
    # What is gone of the epoch, in the source's unit: one entry, or one for each rank where each has its own data.
    position: list[int]
    # A hash of the last window's end, and the state of a stream after it.
    bookmark: int | None = None
    stream: StreamState | None = None
    # False where another number of ranks came to this position.
    replay: bool = True
    was_just_loaded: bool = False
    # Why the loaded position doesn't fit this data, if it doesn't.
    misfit: str = ""
    # The epoch and position at which the last peek ended. After a load, a plain loop goes on from there.
    peeked_to: dict[str, Any] | None = None


class Peek(NamedTuple):
    """A plain loop that is under way. If it is left before any backward pass, its batches are given back."""

    start: Cursor
    # The strategy's count when it began.
    backward_passes: int

    def rewind(self, reached: Cursor) -> Cursor:
        end = None if self.start.was_just_loaded else {"epoch": reached.epoch, "position": reached.position}
        return dataclasses.replace(self.start, misfit="", peeked_to=end)
