"""What loaders, windows and `backward` share: the size of a window, and the current micro-batch."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from lockstep.config import StrategyConfig
from lockstep.data.counts import Estimate
from lockstep.data.seeding import Seeding
from lockstep.errors import LockstepError, RankMismatchError, warn
from lockstep.patches import do_nothing, patched
from lockstep.ranks.agreement import are_alike
from lockstep.ranks.communicator import name_ranks
from lockstep.ranks.mesh import ParallelMesh
from lockstep.rng import ForkedRng

DIFFERENT_RESULTS = (
    "gave different values for a metric, as they would for their own slices. Pass values of the whole "
    "sequence: lockstep.sequence.gather(x) joins slices, and lockstep.sequence.total(x) adds up their sums."
)
DIFFERENT_DATA = (
    "hold different batches. Split data by strategy.data_parallel_rank(), not by rank(), and pass `seed` to "
    "create_strategy if loading or collating draws random numbers."
)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class MicroBatchInfo:
    is_filler: bool
    # In a window: its weight over that of the window on all ranks, and whether it ends the window.
    share: float | None = None
    is_last: bool = True
    # Its samples or tokens, where they are known.
    weight: float | None = None
    # Set where its loss decides its weight. `share` and `weight` then go by samples.
    estimate: Estimate | None = None
    is_regrouped: bool = False
    # Whether models that can are to compute on its tokens alone.
    skips_padding: bool = False
    # Which of the batches that the ranks were given together it is, in the order of one process.
    place: int = 0


class Position(NamedTuple):
    """Sorts the work of all ranks into the order in which one process would do it."""

    # Counts windows, the rounds of plain loops, and the backward passes outside both.
    clock: int
    # Counts the passes over one window.
    sweep: int
    place: int


@dataclasses.dataclass(eq=False)
class _Current:
    info: MicroBatchInfo
    position: Position
    rng: ForkedRng | None = None


class DataContext:
    def __init__(self, mesh: ParallelMesh, config: StrategyConfig) -> None:
        self.mesh = mesh
        self.comm = mesh.comm
        self.config = config
        # Along the mesh's data dimension.
        self.rank, self.size = mesh.data.rank, mesh.data.size
        # From `set_batch_size`, the option, or the first prepared loader that fits the global batch.
        self.micro_batch_size = config.micro_batch_size
        # The micro-batches of the window that was handed out last, until its `step`.
        self.open_window: list[MicroBatchInfo] | None = None
        self.loaders: weakref.WeakSet[Any] = weakref.WeakSet()
        # Metrics that are scoring a filler batch, and will forget it.
        self.metric_trials: list[object] = []
        # A stack, since loops nest, as when an evaluation runs inside a window.
        self._current: list[_Current] = []
        self._clock = 0
        self.backward_passes = 0
        # Whether `max_tokens` has regrouped rows with left padding, whose queries may see no key.
        self.moves_left_padding = False
        self.has_regrouped = False
        self.seeding = Seeding(mesh, config)
        # Called whenever a micro-batch becomes current.
        self.before_batch: Callable[[], None] = do_nothing
        self._warnings: set[str] = set()
        self._micro_batches_per_update = functools.cache(config.micro_batches_per_update)

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warn(message)

    def window_size(self, batch_size: int | None = None) -> int:
        """The micro-batches of one update, over all data-parallel ranks."""
        return self._micro_batches_per_update(batch_size or self.micro_batch_size, self.size)

    def tick(self) -> int:
        self._clock += 1
        return self._clock

    def note_backward(self) -> None:
        self.backward_passes += 1
        if not self._current:
            self.tick()

    def position(self) -> Position:
        return self._current[-1].position if self._current else Position(self._clock + 1, -1, self.rank)

    def during(
        self, info: MicroBatchInfo, clock: int, sweep: int = 0, rng: ForkedRng | None = None
    ) -> contextlib.AbstractContextManager[None]:
        self.before_batch()
        return self._during(_Current(info, Position(clock, sweep, info.place), rng))

    @contextlib.contextmanager
    def _during(self, current: _Current) -> Iterator[None]:
        self._current.append(current)
        try:
            with self.seeding.drawing_from(current.rng) if current.rng else contextlib.nullcontext():
                yield
        finally:
            if current in self._current:
                self._current.remove(current)

    def resuming(self) -> Callable[[], contextlib.AbstractContextManager[None]]:
        """Makes a context in which the batch that is current now is so again, with its RNG state."""
        return functools.partial(self._during, self._current[-1]) if self._current else contextlib.nullcontext

    def has_own_rng(self) -> bool:
        """Whether the current batch has."""
        return bool(self._current) and self._current[-1].rng is not None

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[list[MicroBatchInfo]]:
        """Collects the micro-batches that a wrapped loader hands out inside. They don't become current."""
        before, begun = list(self._current), []  # type: ignore[var-annotated]
        # Ranks may take different numbers of them.
        with patched(self, "_clock", self._clock):
            yield begun
        begun += [current.info for current in self._current if current not in before]
        self._current = [current for current in self._current if current in before]

    def is_filler(self) -> bool:
        return bool(self._current) and self._current[-1].info.is_filler

    def skips_padding(self) -> bool:
        return bool(self._current) and self._current[-1].info.skips_padding

    def _batch_of_window(self) -> MicroBatchInfo | None:
        info = next((each.info for each in reversed(self._current) if each.info.share is not None), None)
        return (
            self.open_window[0] if info is None and self.open_window and len(self.open_window) == 1 else info
        )

    def current_batch(self) -> tuple[MicroBatchInfo | None, float]:
        """The batch that a loss now belongs to, if that is known, and its weight."""
        info = self._batch_of_window() or (self._current[-1].info if self._current else None)
        return info, info.weight if info and info.weight is not None else self.micro_batch_size or 1

    def usual_share(self) -> float:
        """About that of the current batch, and never 0."""
        info = self._batch_of_window()
        return (info and info.share) or 1 / (self.size * self.config.gradient_accumulation_steps)

    def share_of_update(self, share: float | None) -> tuple[float, bool]:
        """The current loss's fraction of the update on all ranks, and whether its batch ends the window."""
        info, window = self._batch_of_window(), self.open_window
        if info is not None:
            fraction = (info.share or 0.0) if share is None else share
            return (0.0 if info.is_filler else fraction), info.is_last
        if window is not None and share is None:
            raise LockstepError(
                "backward was called in a window but outside `for batch in window`, so it can't tell which "
                "batch's share the loss has. Move it into that loop, or pass share=."
            )
        if self.is_filler():
            return 0.0, True
        return (1 / self.window_size() if share is None else share / self.size), True

    def for_each_data_rank(self, values: Sequence[Any], complaint: str = DIFFERENT_RESULTS) -> list[Any]:
        """Of one value for each rank, one for each data-parallel rank. Ranks that share a batch must agree."""
        if self.mesh.batch_sharers == 1:
            return list(values)
        groups = self.mesh.ranks_by_batch()
        for group in groups:
            if not all(are_alike(values[group[0]], values[rank]) for rank in group[1:]):
                shared = "batch" if self.mesh.splits_models else "sequence"
                raise RankMismatchError(f"The {name_ranks(group)} share each {shared}, but {complaint}")
        return [values[group[0]] for group in groups]
