"""A loader whose micro-batches are dealt to the ranks, and whose position can be saved."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lockstep.data import webdatasets
from lockstep.data.context import DIFFERENT_DATA, DataContext
from lockstep.data.datasets import require_same_dataset
from lockstep.data.dealing import DeviceWindow, deal_round
from lockstep.data.passes import HostWindow, Pass
from lockstep.data.slices import slice_batch
from lockstep.data.sources import BatchSource, IndexedSource, StreamSource, sampler_chain
from lockstep.data.streams import StreamState
from lockstep.errors import CheckpointError, ConfigError, warn
from lockstep.randomness import derive_seed


class PreparedLoader:
    """What `prepare_loader` returns. Iterate it to evaluate, or pass it to `accumulate`. Iterating is collective."""

    _epoch: int
    _position: list[int]
    _bookmark: int | None
    # The pass that has come up to the position, and its window size.
    _paused: tuple[int, Pass] | None
    _replay: bool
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
        whole = self._source.count_whole_batches()
        mine = _order_seed(loader, context.config.seed), length, whole
        seeds, lengths, wholes = zip(*context.comm.allgather_object(mine), strict=True)
        self._seed: int = seeds[0]
        self._lengths = (
            context.for_each_data_rank(lengths, DIFFERENT_DATA) if self._source.is_own else [length]
        )
        self._whole_lengths = (
            context.for_each_data_rank(wholes, DIFFERENT_DATA) if self._source.is_own else [whole]
        )
        if context.micro_batch_size is None:
            # One that doesn't fit the global batch may be for evaluation. `accumulate` would refuse it.
            with contextlib.suppress(ConfigError):
                context.window_size(self.batch_size)
                context.micro_batch_size = self.batch_size
        self._loads = 0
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
            self._move_to(int(epoch))

    def __len__(self) -> int:
        """The batches that each rank gets in one epoch, filler included."""
        return self.count_windows(self.context.size)

    def count_windows(self, window_size: int, drop_last: bool = False) -> int:
        """The windows of `window_size` micro-batches, over all ranks, in one epoch. Not collective.

        With `drop_last`, only the full ones.

        Raises:
            TypeError: The data has no length.
        """
        return count_windows(self._whole_lengths if drop_last else self._lengths, window_size, drop_last)

    def __iter__(self) -> Iterator[Any]:
        if not self._was_just_loaded:
            self._move_to(self._epoch)
        rounds = itertools.count()

        def deal(host: HostWindow) -> DeviceWindow:
            return deal_round(host, self.context, is_first=next(rounds) == 0)

        for dealt in self.device_windows(self.context.size, deal):
            with self.context.during(dealt.infos[0]):
                yield dealt.batches[0]

    def device_windows(
        self, window_size: int, deal: Callable[[HostWindow], DeviceWindow], drop_last: bool = False
    ) -> Iterator[DeviceWindow]:
        """The rest of this epoch, as what `deal` makes of each `window_size` micro-batches. Collective.

        `drop_last` says that it will leave out a window that is not full.
        """
        self._was_just_loaded = False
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
                self._warn_of_another_order(started)
            self._paused = None
            host = current[1].next_window()
            dealt = deal(host)
            dealt.batches = slice_batch(
                dealt.batches, self.context.mesh.sequence.rank, self.context.mesh.sequence.size
            )
            if not dealt.is_last:
                position = [done + more for done, more in zip(position, dealt.advance, strict=True)]
                dealt.is_last = drop_last and self._lacks_a_window(position, window_size)
            if dealt.is_last:
                self._move_to(epoch + 1)
            else:
                self._epoch, self._position, self._paused = epoch, position, current
                self._bookmark = host.bookmark
                self._stream = stream = self._source.stream_state(current[1])
            loads = self._loads
            if dealt.batches:
                yield dealt
            if loads != self._loads:
                # A checkpoint was loaded inside the loop, as when a run rolls back.
                if self._epoch != epoch:
                    return
                position, stream, self._was_just_loaded = self._position, self._stream, False
            elif dealt.is_last:
                return

    def state_dict(self) -> dict[str, Any]:
        """The epoch, position and seed, which are equal on all ranks. Not collective."""
        return {
            "epoch": self._epoch,
            "position": list(self._position),
            "unit": self._source.unit,
            "bookmark": self._bookmark,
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
        if is_mid_epoch and state["samples"] != self._count_samples():
            warn(
                f"The loader was saved in the middle of an epoch over {state['samples']} samples, and now "
                f"has {self._count_samples()}. The rest of this epoch may repeat or miss some."
            )
        self._move_to(state["epoch"])
        if is_mid_epoch:
            self._position = list(state["position"])
            self._stream = StreamState(**state["stream"]) if state.get("stream") else None
            self._bookmark = state["bookmark"] if state["samples"] == self._count_samples() else None
        self._seed = state["seed"]
        self._replay = state["ranks"] == self.context.size
        self._was_just_loaded = True
        self._loads += 1

    def _move_to(self, epoch: int) -> None:
        self._epoch = epoch
        self._position = [0] * len(self._lengths)
        self._paused = None
        self._bookmark = self._stream = None
        self._replay = True
        self._was_just_loaded = False

    def _lacks_a_window(self, position: list[int], window_size: int) -> bool:
        """Where the length is known, the epoch is over once its last full window is handed out."""
        if None in self._whole_lengths:
            return False
        if isinstance(self._source, IndexedSource) and self._source.counts_samples and self.batch_size:
            return (self._source.count_samples() - position[0]) // self.batch_size < window_size
        return sum(position) // window_size >= self.count_windows(window_size, drop_last=True)

    def _warn_of_another_order(self, started: Pass) -> None:
        if None not in (self._bookmark, started.bookmark) and self._bookmark != started.bookmark:
            warn(
                "The loader continues in the middle of an epoch, but its order is not the one it had, so the "
                "rest of this epoch may repeat or miss samples. A sampler or stream with a random generator "
                "of its own must seed it in a set_epoch(epoch) method."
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
