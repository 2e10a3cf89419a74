"""A loader that gives each rank every Nth micro-batch, and whose position can be saved."""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader

from lockstep import spans
from lockstep.data import webdatasets
from lockstep.data.context import DIFFERENT_DATA, DataContext
from lockstep.data.cursor import Cursor, Peek
from lockstep.data.datasets import require_same_dataset
from lockstep.data.distribute import DeviceWindow, distribute_round
from lockstep.data.iterators import HostWindow, WindowIterator
from lockstep.data.lengths import EpochLength
from lockstep.data.slices import slice_batch
from lockstep.data.source_choice import choose_source, order_seed
from lockstep.data.sources import IndexedSource
from lockstep.data.streams import StreamState
from lockstep.errors import CheckpointError, ConfigError

ANOTHER_ORDER = (
    "its order is not the one it had. A sampler or stream with a random generator of its own must seed it in a "
    "set_epoch(epoch) method, and a batch sampler of your own must keep its batch size"
)


class PreparedLoader:
    """What `prepare_loader` returns. Iterate it to evaluate, or pass it to `accumulate`. Iterating is collective."""

    _cursor: Cursor
    # The iterator that has come up to the cursor, and its window size.
    _paused: tuple[int, WindowIterator] | None

    def __init__(self, loader: DataLoader, context: DataContext, *, sharded: bool | None):
        plain, is_batched_as_inside = loader, True
        if (inner := webdatasets.inner_loader(loader)) is not None:
            is_batched_as_inside = len(loader.pipeline) == 1  # type: ignore[attr-defined]
            plain, loader = inner, webdatasets.as_data_loader(loader)
        self._source = choose_source(loader, context, sharded)
        self.context = context
        self.dataset = plain.dataset
        self.sampler = plain.sampler
        self.batch_sampler = plain.batch_sampler
        self.collate_fn = plain.collate_fn
        self.drop_last = plain.drop_last
        self.num_workers = plain.num_workers
        self.pin_memory = plain.pin_memory
        size = plain.batch_size or getattr(plain.batch_sampler, "batch_size", None)
        self.batch_size: int | None = size if is_batched_as_inside else None
        self._seed, self._length = self._compare_ranks(loader, compares_rows=sharded is None)
        if context.micro_batch_size is None:
            # One that doesn't fit the global batch may be for evaluation. `accumulate` would refuse it.
            with contextlib.suppress(ConfigError):
                context.window_size(self.batch_size)
                context.micro_batch_size = self.batch_size
        self._loads = 0
        self._peek: Peek | None = None
        self._move_to(0)
        context.loaders.add(self)

    def _compare_ranks(self, loader: DataLoader, *, compares_rows: bool) -> tuple[int, EpochLength]:
        """Check that the ranks' loaders fit together, and agree on the seed and the length. Collective."""
        context, source, length = self.context, self._source, None
        with contextlib.suppress(TypeError):
            length = len(source)
        facts = {"position unit": source.unit}
        if not source.is_own:
            facts |= {"batches": str(length), "batch_size": str(self.batch_size)}
        context.comm.require_equal("prepare_loader", "loaders", facts)
        if not source.is_own and context.size > 1:
            require_same_dataset(loader.dataset, context, compares_rows=compares_rows)
        own = length, source.count_full_batches()
        everyone = context.comm.allgather_object((order_seed(loader, context.config.seed), *own))
        seeds, *columns = zip(*everyone, strict=True)
        lengths = (
            context.for_each_data_rank(column, DIFFERENT_DATA) if source.is_own else [count]
            for column, count in zip(columns, own, strict=True)
        )
        return seeds[0], EpochLength(source, *lengths)

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to. Not collective."""
        return self._cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. Naming the current one keeps the position, as after a resume. Not collective.

        Raises:
            ConfigError: `epoch` is no whole number from 0 up.
        """
        if not hasattr(epoch, "__index__") or epoch < 0:
            raise ConfigError(f"set_epoch takes a whole number from 0 up, not {epoch!r}.")
        if epoch != self.epoch:
            self._peek = None
            self._move_to(int(epoch))

    def __len__(self) -> int:
        """The batches that each rank gets in one epoch, filler included."""
        return self.count_windows(self.context.size)

    def count_windows(self, window_size: int, drop_last: bool = False, start: Sequence[int] = ()) -> int:
        """The windows of `window_size` micro-batches, over all ranks, in one epoch. Not collective.

        With `drop_last`, only the full ones. With a position as `start`, those that come after it.

        Raises:
            TypeError: The data has no length.
        """
        return self._length.count_windows(window_size, drop_last, start)

    def __iter__(self) -> Iterator[Any]:
        context = self.context
        context.seeding.before_reading()
        self.end_peek()
        start = self._cursor
        if start.was_just_loaded:
            self._require_same_order(None)
        self._peek = peek = Peek(start, context.backward_passes)
        if not start.was_just_loaded:
            self._move_to(start.epoch)
        elif start.peeked_to:
            self._move_to(start.peeked_to["epoch"], start.peeked_to["position"])
        rounds = itertools.count()

        def distribute(host: HostWindow) -> DeviceWindow:
            return distribute_round(host, context, is_first=next(rounds) == 0)

        # As Python ends, it may close this generator after it has cleared the modules' names.
        is_finalizing = sys.is_finalizing
        try:
            for window in self.device_windows(context.size, distribute):
                with context.during(window.infos[0], context.tick()):
                    yield window.batches[0]
        except GeneratorExit:
            if self._peek is peek and not is_finalizing():
                self.end_peek()
            raise
        if self._peek is peek:
            self._peek = None

    def end_peek(self) -> None:
        """Give back the batches of a plain loop that was left unfinished, and trained on none. Not collective."""
        if peek := self._untrained_peek():
            self._cursor, self._paused = peek.rewind(self._cursor), None
        self._peek = None

    def stop_workers(self) -> None:
        """Those of a loop that was left. The garbage collector would stall for seconds on each. Not collective."""
        self._paused = None

    def _untrained_peek(self) -> Peek | None:
        peek = self._peek
        return peek if peek and peek.backward_passes == self.context.backward_passes else None

    def training_position(self) -> list[int]:
        """Where `accumulate` would go on. Not collective."""
        peek = self._untrained_peek()
        return (peek.start if peek else self._cursor).position

    def device_windows(
        self, window_size: int, distribute: Callable[[HostWindow], DeviceWindow], drop_last: bool = False
    ) -> Iterator[DeviceWindow]:
        """The rest of this epoch, as what `distribute` makes of each `window_size` micro-batches. Collective.

        `drop_last` says that it will leave out a window that is not full.
        """
        self._update(was_just_loaded=False, peeked_to=None)
        epoch, position, stream = self.epoch, self._cursor.position, self._cursor.stream
        current, sequence = self._paused, self.context.mesh.sequence
        while True:
            # An iterator is kept across a `break`: starting anew would restart workers and replay a stream.
            if current is None or current is not self._paused or current[0] != window_size:
                self._source.saved = stream
                started = spans.DATA(self._source.start)(
                    seed=self._seed,
                    epoch=epoch,
                    position=position,
                    window_size=window_size,
                    replay=self._cursor.replay,
                )
                current = window_size, started
                self._require_same_order(started)
            self._paused = None
            with spans.DATA:
                host = current[1].next_window()
                window = distribute(host)
            window.batches = slice_batch(window.batches, sequence.rank, sequence.size)
            if not window.is_last:
                position = [done + more for done, more in zip(position, window.advance, strict=True)]
                window.is_last = drop_last and self._length.lacks_a_full_window(position, window_size)
            if window.is_last:
                self._move_to(epoch + 1)
            else:
                stream, self._paused = self._source.stream_state(current[1]), current
                self._update(epoch=epoch, position=position, bookmark=host.bookmark, stream=stream)
            loads = self._loads
            if window.batches:
                yield window
            if loads != self._loads:
                # A checkpoint was loaded inside the loop, as when a run rolls back.
                if self.epoch != epoch:
                    return
                self._update(was_just_loaded=False)
                position, stream = self._cursor.position, self._cursor.stream
            elif window.is_last:
                return

    def state_dict(self) -> dict[str, Any]:
        """The epoch, position and seed, which are equal on all ranks. Not collective."""
        cursor = self._cursor
        return {
            "epoch": cursor.epoch,
            "position": list(cursor.position),
            "unit": self._source.unit,
            "bookmark": cursor.bookmark,
            "looked_to": cursor.peeked_to,
            "seed": self._seed,
            "ranks": self.context.size,
            "samples": self._count_samples(),
            "stream": self.stream_state() if len(cursor.position) == 1 else None,
        }

    def stream_state(self) -> dict[str, Any] | None:
        """Where this rank is in a stream. `load_state_dict` takes it as "stream". Not collective."""
        return dict(vars(self._cursor.stream)) if self._cursor.stream else None

    def stream_holder(self, world_size: int | None = None) -> int:
        """The number of this rank's stream in a checkpoint, here or at another `world_size`. Not collective."""
        sharing = (world_size or self.context.comm.size) // self.context.size
        return self.context.rank * sharing if self._source.is_own else 0

    def saves_stream(self) -> bool:
        """Whether this is the first rank that reads its stream. Not collective."""
        context = self.context
        return (
            context.comm.rank == context.mesh.ranks_by_batch()[context.rank if self._source.is_own else 0][0]
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state`, which any world size may have saved. Not collective.

        Raises:
            CheckpointError: The position is in mid-epoch, and doesn't carry over to this loader.
        """
        is_mid_epoch = any(state["position"])
        if is_mid_epoch and state["unit"] != self._source.unit:
            raise CheckpointError(
                f"The loader was saved in the middle of an epoch, at a position counted in {state['unit']}, "
                f"but this loader counts {self._source.unit}. Resume with the same loader and number of "
                "ranks, or leave the loader out with load(path, only=[...]) and start an epoch anew."
            )
        samples = self._count_samples()
        self._move_to(state["epoch"], state["position"] if is_mid_epoch else ())
        if is_mid_epoch:
            stream = StreamState(**state["stream"]) if state.get("stream") else None
            self._update(bookmark=state["bookmark"], stream=stream)
        if is_mid_epoch and state["samples"] != samples:
            self._update(misfit=f"it was saved over {state['samples']} samples, and now has {samples}")
        is_comparable = state["unit"] == self._source.unit and state["samples"] == samples
        self._update(
            replay=state["ranks"] == self.context.size,
            was_just_loaded=True,
            peeked_to=state.get("looked_to") if is_comparable else None,
        )
        self._seed, self._peek = state["seed"], None
        self._loads += 1

    def _move_to(self, epoch: int, position: Sequence[int] = ()) -> None:
        self._cursor = Cursor(epoch=epoch, position=list(position) or [0] * len(self._length.batches))
        self._paused = None

    def _update(self, **fields: Any) -> None:
        self._cursor = dataclasses.replace(self._cursor, **fields)

    def _require_same_order(self, started: WindowIterator | None) -> None:
        """Not at the load, so that the caller can still go on with the next epoch."""
        cause, bookmark = self._cursor.misfit, self._cursor.bookmark
        if not cause and started and None not in (bookmark, started.bookmark):
            cause = "" if bookmark == started.bookmark else ANOTHER_ORDER
        if cause:
            raise CheckpointError(
                f"The loader can't continue in the middle of its epoch without repeating or missing samples: {cause}. "
                "To go on with the next epoch instead, call loader.set_epoch(loader.epoch + 1) after the load."
            )

    def _count_samples(self) -> int | None:
        is_indexed = isinstance(self._source, IndexedSource) and hasattr(self.dataset, "__len__")
        return len(self.dataset) if is_indexed else None  # type: ignore[arg-type]
