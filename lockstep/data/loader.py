"""A loader whose micro-batches are dealt to the ranks, and whose position can be saved."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lockstep.data import webdatasets
from lockstep.data.context import DIFFERENT_DATA, DataContext
from lockstep.data.datasets import require_same_dataset
from lockstep.data.distribute import DeviceWindow, distribute_round
from lockstep.data.iterators import HostWindow, Pass
from lockstep.data.slices import slice_batch
from lockstep.data.sources import BatchSource, IndexedSource, StreamSource, sampler_chain
from lockstep.data.streams import StreamState
from lockstep.errors import CheckpointError, ConfigError
from lockstep.rng import derive_seed

ANOTHER_ORDER = (
    "its order is not the one it had. A sampler or stream with a random generator of its own must seed it in a "
    "set_epoch(epoch) method, and a batch sampler of your own must keep its batch size"
)


class _Look(NamedTuple):
    """Where a loader stood when a plain loop began, which may turn out to be only a look at some batches."""

    epoch: int
    position: list[int]
    bookmark: int | None
    stream: StreamState | None
    replay: bool
    was_just_loaded: bool
    # Once there have been more, the loop has trained on its batches.
    backward_passes: int


class PreparedLoader:
    """What `prepare_loader` returns. Iterate it to evaluate, or pass it to `accumulate`. Iterating is collective."""

    _epoch: int
    _position: list[int]
    _bookmark: int | None
    # The pass that has come up to the position, and its window size.
    _paused: tuple[int, Pass] | None
    _replay: bool
    # Why the loaded position doesn't fit this data, if it doesn't.
    _misfit: str
    # The epoch and position at which the last look ended. After a load, a plain loop goes on from there.
    _looked_to: dict[str, Any] | None
    _stream: StreamState | None

    def __init__(self, loader: DataLoader, context: DataContext, *, sharded: bool | None):
        plain, is_batched_as_inside = loader, True
        if (inner := webdatasets.inner_loader(loader)) is not None:
            is_batched_as_inside = len(loader.pipeline) == 1  # type: ignore[attr-defined]
            plain, loader = inner, webdatasets.as_data_loader(loader)
        self._source = _choose_source(loader, context, sharded)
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
        length = None
        with contextlib.suppress(TypeError):
            length = len(self._source)
        facts = {"position unit": self._source.unit}
        if not self._source.is_own:
            facts |= {"batches": str(length), "batch_size": str(self.batch_size)}
        context.comm.require_equal("prepare_loader", "loaders", facts)
        if not self._source.is_own and context.size > 1:
            require_same_dataset(loader.dataset, context, compares_rows=sharded is None)
        full = self._source.count_full_batches()
        mine = _order_seed(loader, context.config.seed), length, full
        seeds, lengths, full_tensors = zip(*context.comm.allgather_object(mine), strict=True)
        self._seed: int = seeds[0]
        self._lengths = (
            context.for_each_data_rank(lengths, DIFFERENT_DATA) if self._source.is_own else [length]
        )
        self._full_lengths = (
            context.for_each_data_rank(full_tensors, DIFFERENT_DATA) if self._source.is_own else [full]
        )
        if context.micro_batch_size is None:
            # One that doesn't fit the global batch may be for evaluation. `accumulate` would refuse it.
            with contextlib.suppress(ConfigError):
                context.window_size(self.batch_size)
                context.micro_batch_size = self.batch_size
        self._loads = 0
        self._look: _Look | None = None
        self._move_to(0)

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to. Not collective."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. Naming the current one keeps the position, as after a resume. Not collective.

        Raises:
            ConfigError: `epoch` is no whole number from 0 up.
        """
        if not hasattr(epoch, "__index__") or epoch < 0:
            raise ConfigError(f"set_epoch takes a whole number from 0 up, not {epoch!r}.")
        if epoch != self._epoch:
            self._look = None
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
        lengths: list[Any] = self._full_lengths if drop_last else self._lengths
        if any(start) and None not in lengths:
            if isinstance(self._source, IndexedSource) and self._source.counts_samples:
                lengths = [self._source.count_batches_after(start[0], full=drop_last)]
            else:
                left = [max(length - done, 0) for length, done in zip(lengths, start, strict=True)]
                first = sum(start) % len(start)
                lengths = left[first:] + left[:first]
        return count_windows(lengths, window_size, drop_last)

    def __iter__(self) -> Iterator[Any]:
        context = self.context
        context.seeding.before_reading()
        self.end_look()
        if self._was_just_loaded:
            self._require_same_order(None)
        before = (
            self._epoch,
            self._position,
            self._bookmark,
            self._stream,
            self._replay,
            self._was_just_loaded,
        )
        self._look = look = _Look(*before, context.backward_passes)
        if not self._was_just_loaded:
            self._move_to(self._epoch)
        elif self._looked_to:
            self._move_to(self._looked_to["epoch"], self._looked_to["position"])
        rounds = itertools.count()

        def distribute(host: HostWindow) -> DeviceWindow:
            return distribute_round(host, context, is_first=next(rounds) == 0)

        try:
            for distributed in self.device_windows(context.size, distribute):
                with context.during(distributed.infos[0], context.tick()):
                    yield distributed.batches[0]
        except GeneratorExit:
            if self._look is look:
                self.end_look()
            raise
        if self._look is look:
            self._look = None

    def end_look(self) -> None:
        """Give back the batches of a plain loop that was left unfinished, and trained on none. Not collective."""
        look, self._look = self._look, None
        if look and look.backward_passes == self.context.backward_passes:
            reached = {"epoch": self._epoch, "position": self._position}
            self._move_to(look.epoch, look.position)
            self._bookmark, self._stream, self._replay = look.bookmark, look.stream, look.replay
            self._was_just_loaded = look.was_just_loaded
            self._looked_to = None if look.was_just_loaded else reached

    def training_position(self) -> list[int]:
        """Where `accumulate` would go on. Not collective."""
        look = self._look
        return (
            look.position if look and look.backward_passes == self.context.backward_passes else self._position
        )

    def device_windows(
        self, window_size: int, distribute: Callable[[HostWindow], DeviceWindow], drop_last: bool = False
    ) -> Iterator[DeviceWindow]:
        """The rest of this epoch, as what `distribute` makes of each `window_size` micro-batches. Collective.

        `drop_last` says that it will leave out a window that is not full.
        """
        self._was_just_loaded, self._looked_to = False, None
        epoch, position, stream = self._epoch, self._position, self._stream
        current: tuple[int, Pass] | None = self._paused
        while True:
            # A pass is kept across a `break`: starting anew would restart workers and replay a stream.
            if current is None or current is not self._paused or current[0] != window_size:
                self._source.saved = stream
                started = self._source.start(
                    seed=self._seed,
                    epoch=epoch,
                    position=position,
                    window_size=window_size,
                    replay=self._replay,
                )
                current = window_size, started
                self._require_same_order(started)
            self._paused = None
            host = current[1].next_window()
            distributed = distribute(host)
            distributed.batches = slice_batch(
                distributed.batches, self.context.mesh.sequence.rank, self.context.mesh.sequence.size
            )
            if not distributed.is_last:
                position = [done + more for done, more in zip(position, distributed.advance, strict=True)]
                distributed.is_last = drop_last and self._lacks_a_window(position, window_size)
            if distributed.is_last:
                self._move_to(epoch + 1)
            else:
                self._epoch, self._position, self._paused = epoch, position, current
                self._bookmark = host.bookmark
                self._stream = stream = self._source.stream_state(current[1])
            loads = self._loads
            if distributed.batches:
                yield distributed
            if loads != self._loads:
                # A checkpoint was loaded inside the loop, as when a run rolls back.
                if self._epoch != epoch:
                    return
                position, stream, self._was_just_loaded = self._position, self._stream, False
            elif distributed.is_last:
                return

    def state_dict(self) -> dict[str, Any]:
        """The epoch, position and seed, which are equal on all ranks. Not collective."""
        return {
            "epoch": self._epoch,
            "position": list(self._position),
            "unit": self._source.unit,
            "bookmark": self._bookmark,
            "looked_to": self._looked_to,
            "seed": self._seed,
            "ranks": self.context.size,
            "samples": self._count_samples(),
            "stream": self.stream_state() if len(self._position) == 1 else None,
        }

    def stream_state(self) -> dict[str, Any] | None:
        """Where this rank is in a stream. `load_state_dict` takes it as "stream". Not collective."""
        return dict(vars(self._stream)) if self._stream else None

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
        self._move_to(state["epoch"])
        if is_mid_epoch:
            self._position = list(state["position"])
            self._stream = StreamState(**state["stream"]) if state.get("stream") else None
            self._bookmark = state["bookmark"]
        if is_mid_epoch and state["samples"] != self._count_samples():
            self._misfit = (
                f"it was saved over {state['samples']} samples, and now has {self._count_samples()}"
            )
        self._seed = state["seed"]
        self._replay = state["ranks"] == self.context.size
        self._was_just_loaded, self._look = True, None
        is_comparable = state["unit"] == self._source.unit and state["samples"] == self._count_samples()
        self._looked_to = state.get("looked_to") if is_comparable else None
        self._loads += 1

    def _move_to(self, epoch: int, position: Sequence[int] = ()) -> None:
        self._epoch = epoch
        self._position = list(position) or [0] * len(self._lengths)
        self._looked_to, self._misfit = None, ""
        self._paused = None
        self._bookmark = self._stream = None
        self._replay = True
        self._was_just_loaded = False

    def _lacks_a_window(self, position: list[int], window_size: int) -> bool:
        """Where the length is known, the epoch is over once its last full window is handed out."""
        if None in self._full_lengths:
            return False
        if isinstance(self._source, IndexedSource) and self._source.counts_samples:
            return self._source.count_batches_after(position[0], full=True) < window_size
        return sum(position) // window_size >= self.count_windows(window_size, drop_last=True)

    def _require_same_order(self, started: Pass | None) -> None:
        """Not at the load, so that the caller can still go on with the next epoch."""
        cause = self._misfit
        if not cause and started and None not in (self._bookmark, started.bookmark):
            cause = "" if self._bookmark == started.bookmark else ANOTHER_ORDER
        if cause:
            raise CheckpointError(
                f"The loader can't continue in the middle of its epoch without repeating or missing samples: {cause}. "
                "To go on with the next epoch instead, call loader.set_epoch(loader.epoch + 1) after the load."
            )

    def _count_samples(self) -> int | None:
        is_indexed = isinstance(self._source, IndexedSource) and hasattr(self.dataset, "__len__")
        return len(self.dataset) if is_indexed else None  # type: ignore[arg-type]


def count_windows(lengths: list[int | None], window_size: int, drop_last: bool = False) -> int:
    """Windows in a pass over one shared run of batches, or over one run for each rank."""
    known = [length for length in lengths if length is not None]
    if len(known) < len(lengths):
        raise TypeError("The data has no length, so the number of batches in an epoch is not known.")
    if drop_last:
        return min(length * len(known) + rank for rank, length in enumerate(known)) // window_size
    turns = max((length - 1) * len(known) + rank + 1 if length else 0 for rank, length in enumerate(known))
    return -(-turns // window_size)


def is_already_sharded(loader: DataLoader) -> bool:
    samplers = [*sampler_chain(loader.sampler), *sampler_chain(loader.batch_sampler)]
    return any(isinstance(sampler, DistributedSampler) for sampler in samplers)


def _choose_source(loader: DataLoader, context: DataContext, sharded: bool | None) -> BatchSource:
    if not isinstance(loader, DataLoader):
        raise ConfigError(
            f"prepare_loader takes a torch DataLoader or a WebLoader, not a {type(loader).__name__}. Call it as "
            "prepare_loader(DataLoader(dataset, batch_size=...)), or pass this rank's own iterable to "
            "accumulate."
        )
    if not loader.in_order and not sharded:
        raise ConfigError("A DataLoader with in_order=False can't be dealt to ranks. Leave in_order at True.")
    # Only the exact class is known to be the whole order, cut up: a subclass keeps its own sharding.
    samplers = [*sampler_chain(loader.sampler), *sampler_chain(loader.batch_sampler)]
    is_custom_shard = is_already_sharded(loader) and not any(type(s) is DistributedSampler for s in samplers)
    is_stream = (
        isinstance(loader.dataset, IterableDataset) or type(loader).__iter__ is not DataLoader.__iter__
    )
    if sharded or is_custom_shard or (is_stream and is_already_sharded(loader)):
        return StreamSource(loader, context, is_own=True)
    if not is_stream:
        return IndexedSource(loader, context)
    if sharded is None and context.size > 1:
        raise ConfigError(
            "An iterable dataset (or a loader with its own __iter__) on several ranks must say how it is "
            "split. Call prepare_loader(loader, sharded=True) if each rank already reads only its own part, "
            "or sharded=False if every rank reads the same whole stream."
        )
    return StreamSource(loader, context, is_own=False)


def _order_seed(loader: DataLoader, seed: int | None) -> int:
    owners = [*sampler_chain(loader.sampler), *sampler_chain(loader.batch_sampler)]
    generators = [getattr(owner, "generator", None) for owner in owners]
    own = next((generator for generator in generators if isinstance(generator, torch.Generator)), None)
    if own is not None:
        return derive_seed(seed, own.initial_seed())
    return torch.initial_seed() if seed is None else seed
