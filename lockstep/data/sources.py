"""The kinds of data behind a prepared loader, and how each starts an iterator at a given position."""

import abc
import contextlib
import copy
import dataclasses
import itertools
import math
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from lockstep.data import webdatasets
from lockstep.data.context import DataContext
from lockstep.data.iterators import (
    NOTHING,
    HostWindow,
    OwnStreamIterator,
    Peekable,
    SharedStreamIterator,
    WindowIterator,
)
from lockstep.data.shuffling import CompactRandomSampler, UnshardedSampler
from lockstep.data.streams import Stream, StreamState, is_stateful, owner_of_state
from lockstep.data.workers import starting_workers
from lockstep.errors import CheckpointError, warn
from lockstep.rng import ForkedRng, derive_seed, restoring_rng_state, seed_rngs

# Samplers whose order is settled when an epoch starts. Any other may follow the training, as a curriculum does.
FIXED_ORDERS = (BatchSampler, SequentialSampler, CompactRandomSampler, UnshardedSampler)
# Their batches of indices are drawn this many at a time, since swapping the RNG state costs more than drawing them.
READ_AHEAD = 64
ANOTHER_ORDER = (
    "Read again from the start of its epoch, the stream gives other batches than before, so the rest of this epoch "
    "may repeat or miss samples."
)


class BatchSource(abc.ABC):
    # What a position counts. A position carries over only to a source with the same unit.
    unit: str
    # Whether the ranks have to ask each other how much data is left.
    is_own = False
    # What the next iterator over a stream is to start from, if that is known.
    saved: StreamState | None = None

    def __init__(self, loader: DataLoader, context: DataContext) -> None:
        self.loader = loader
        self.context = context

    def stream_state(self, current: WindowIterator) -> StreamState | None:
        """As of the last window of `current`."""
        return None

    @abc.abstractmethod
    def start(
        self, *, seed: int, epoch: int, position: list[int], window_size: int, replay: bool
    ) -> WindowIterator:
        """`position` has one entry, or one for each rank. `replay` says that the layout is unchanged."""

    def __len__(self) -> int:
        """Micro-batches in one epoch: of all ranks, or for own data of this one."""
        return len(self.loader)

    def count_full_batches(self) -> int | None:
        """Those of them that are not short, where that is known."""
        return count_full_batches(self.loader)


class StreamSource(BatchSource):
    """Data that can only be read in order."""

    def __init__(self, loader: DataLoader, context: DataContext, *, is_own: bool) -> None:
        super().__init__(loader, context)
        self.is_own = is_own
        self.unit = f"batches of {loader.batch_size}"
        if is_own:
            self.unit += f" in each of {context.size} separate streams"
        self._generator = torch.Generator()
        self._reader, self._state_owner = self._open()
        # To go back to after a jump that missed. Some datasets have no state before their first epoch.
        self._first_state = None
        with contextlib.suppress(Exception):
            if self._state_owner is not None and is_stateful(dataset := self._reader.dataset):
                self._first_state = copy.deepcopy(dataset.state_dict())  # type: ignore[attr-defined]

    def _open(self) -> tuple[DataLoader, Any]:
        reader = _with_generator(self.loader, self._generator)
        # Workers that persisted would keep the first epoch's seed, and so draw other numbers than after a resume.
        vars(reader).update(persistent_workers=False)
        if webdatasets.is_pipeline(reader.dataset):
            vars(reader).update(dataset=webdatasets.SeededPipeline(reader.dataset))
        return owner_of_state(reader)

    def stream_state(self, current: Any) -> StreamState:
        return current.stream.state()

    def _stream(self, seed: int, epoch: int, saved: StreamState | None) -> Stream:
        self._generator.manual_seed(seed)
        for part in (self.loader.dataset, self._reader.sampler, self._reader.batch_sampler):
            _announce_epoch(part, epoch)
        if isinstance(self._reader.dataset, webdatasets.SeededPipeline):
            self._reader.dataset.set_seed(seed, epoch)
        with starting_workers(self._reader, saves_rng=self._state_owner is self._reader):
            return Stream(self._reader, self._state_owner, seed, saved)

    def _require_same_order(self, is_same: bool) -> None:
        """Collective."""
        is_exact = bool(self.saved and self.saved.is_exact)
        rows = self.context.comm.roll_call("continuing a stream", [not is_same, is_exact])
        if any(differs and was_exact for differs, was_exact in rows):
            raise CheckpointError(
                f"{ANOTHER_ORDER} Keep the data and the number of workers as they were. A stream with a random "
                "generator of its own must seed it in a set_epoch(epoch) method. To give up the rest of this epoch, "
                "call loader.set_epoch(loader.epoch + 1)."
            )
        if not is_same:
            warn(ANOTHER_ORDER)

    def start(
        self, *, seed: int, epoch: int, position: list[int], window_size: int, replay: bool
    ) -> WindowIterator:
        seed = derive_seed(seed, epoch, self.context.rank if self.is_own else "all")
        stream = self._stream(seed, epoch, self.saved)
        if self.saved and stream.has_jumped and not stream.is_where_saved():
            # Its state leaves something out, such as a buffer of rows.
            self._reader, self._state_owner = self._open()
            if self._first_state is not None:
                self._reader.dataset.load_state_dict(copy.deepcopy(self._first_state))  # type: ignore[attr-defined]
            stream = self._stream(seed, epoch, dataclasses.replace(self.saved, own=None))
        skipped = stream.seek(position[self.context.rank if self.is_own else 0])
        if any(position):
            self._require_same_order(stream.is_where_saved())
        if not self.is_own:
            # With a saved state, the stream has checked its order itself.
            return SharedStreamIterator(
                stream, window_size, self.context, skipped=None if self.saved else skipped
            )
        spare = skipped[0] if skipped else NOTHING
        return OwnStreamIterator(
            stream, window_size, self.context, looks_ahead=True, taken=sum(position), spare=spare
        )


class IndexedSource(BatchSource):
    """A map-style dataset. All ranks walk the same indices, and each loads only its own."""

    def __init__(self, loader: DataLoader, context: DataContext) -> None:
        super().__init__(loader, context)
        self.is_batched = loader.batch_sampler is not None
        self._generator = torch.Generator()
        self._sampler = self._unsharded(loader.batch_sampler if self.is_batched else loader.sampler)
        # Counted in samples, a position also survives a change of the micro-batch size.
        self.counts_samples = type(self._sampler) is BatchSampler
        self.unit = "samples" if self.counts_samples else "batches of a custom sampler"
        self._requests = _Requests()
        indices: dict[str, Any] = {"batch_sampler": self._requests}
        self._reader = DataLoader(
            loader.dataset,
            **(indices if self.is_batched else {"sampler": self._requests, "batch_size": None}),
            num_workers=loader.num_workers,
            collate_fn=loader.collate_fn,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            generator=torch.Generator(),
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=loader.persistent_workers,
        )

    def _unsharded(self, sampler: Any) -> Any:
        """A sampler that gives one process's order, and draws from this source's generator."""
        if type(sampler) is DistributedSampler:
            return UnshardedSampler(sampler)
        if type(sampler) is RandomSampler and not sampler.replacement:
            sampler = copy.copy(sampler)
            sampler.__class__ = CompactRandomSampler
        inner = getattr(sampler, "sampler", None)
        replacement = inner if inner is None else self._unsharded(inner)
        if replacement is not inner:
            sampler = copy.copy(sampler)
            sampler.sampler = replacement
        if isinstance(getattr(sampler, "generator", None), torch.Generator):
            sampler = copy.copy(sampler)
            sampler.generator = self._generator
        return sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def count_full_batches(self) -> int | None:
        with contextlib.suppress(TypeError):
            return self.count_samples() // self._sampler.batch_size if self.counts_samples else len(self)
        return None

    def count_samples(self) -> int:
        return len(self._sampler.sampler)

    def count_batches_after(self, samples: int, *, full: bool) -> int:
        left = max(self.count_samples() - samples, 0) / self._sampler.batch_size
        return math.floor(left) if full or self._sampler.drop_last else math.ceil(left)

    def start(
        self, *, seed: int, epoch: int, position: list[int], window_size: int, replay: bool
    ) -> WindowIterator:
        seed = derive_seed(seed, epoch)
        self._generator.manual_seed(seed)
        for part in (self.loader.dataset, *sampler_chain(self._sampler)):
            _announce_epoch(part, epoch)
        batches: Iterable[Any] = self._sampler
        done = position[0]
        if self.counts_samples:
            batches, done = self._batches_around(done), -(-done // self._sampler.batch_size)
        is_fixed = all(type(part) in FIXED_ORDERS for part in sampler_chain(self._sampler))
        order = Peekable(batches, ForkedRng(seed), read_ahead=READ_AHEAD if is_fixed else 0)
        before = order.skip(done, remember=window_size)
        mine = before[self.context.rank :: self.context.size] if replay else []
        plans, ahead = itertools.tee(self._plan(order, window_size, position[0], mine[-1:]))
        self._requests.items = (self._request(seed, *load) for _, loads in ahead for load in loads)
        self._reader.generator.manual_seed(derive_seed(seed, self.context.rank))
        with starting_workers(self._reader):
            return IndexedIterator(
                plans, iter(self._reader), self.context.comm.device, self._bookmark(before)
            )

    def _batches_around(self, cut: int) -> Iterator[list[Any]]:
        samples = iter(self._sampler.sampler)
        yield from BatchSampler(itertools.islice(samples, cut), self._sampler.batch_size, False)
        yield from BatchSampler(samples, self._sampler.batch_size, self._sampler.drop_last)

    def _plan(
        self, order: Peekable, window_size: int, position: int, earlier: list[Any]
    ) -> Iterator[tuple[HostWindow, list[tuple[int, Any]]]]:
        """For each window: one that holds indices, and the (position, indices) pairs to load for it."""
        rank, size = self.context.rank, self.context.size
        has_spare = False
        while window := order.take(window_size):
            lengths = [len(indices) if self.counts_samples else 1 for indices in window]
            starts = list(itertools.accumulate(lengths, initial=position))
            mine = window[rank::size]
            loads = list(zip(starts[rank::size], mine, strict=False))
            if not mine and not has_spare:
                # After a resume, the filler that an unbroken run would have: its shape steers dropout.
                loads = [(position, earlier[0] if earlier else window[0])]
            has_spare = has_spare or bool(mine)
            yield (
                HostWindow(
                    batches=mine,
                    sample_counts=[len(indices) for indices in mine] if self.is_batched else None,
                    has_more=order.has_more(),
                    rounds=len(window[::size]),
                    advance=starts[-1] - position,
                    samples=sum(map(len, window)) if self.is_batched else None,
                    digest=_digest(window),
                    bookmark=self._bookmark(window),
                ),
                loads,
            )
            position = starts[-1]

    def _bookmark(self, batches: list[Any]) -> int:
        # One sample, since the batch size may change.
        return _digest(batches[-1][-1] if batches and self.counts_samples else batches[-1:])

    def _request(self, seed: int, position: int, indices: Any) -> Any:
        if self.loader.num_workers:
            return _SeedsItsWorker(derive_seed(seed, position), indices)
        # This process is about to load them, and `IndexedIterator` puts its RNG state back afterwards.
        seed_rngs(derive_seed(seed, position), self.context.comm.device)
        return indices


@dataclasses.dataclass
class IndexedIterator(WindowIterator):
    plans: Iterator[tuple[HostWindow, list]]
    loaded: Iterator[Any]
    device: torch.device
    bookmark: int | None = None
    spare: Any = NOTHING

    def next_window(self) -> HostWindow:
        host, loads = next(self.plans, (HostWindow(batches=[], has_more=False, rounds=0), []))
        with restoring_rng_state(self.device):
            batches = [next(self.loaded) for _ in loads]
        if batches:
            self.spare = batches[-1]
        host.batches, host.spare = batches[: len(host.batches)], self.spare
        return host


class _Requests:
    """A sampler that can be pointed at new indices, so that persistent workers persist."""

    items: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.items


class _SeedsItsWorker:
    """Indices that seed the worker which unpickles them, just before it loads them.

    Random augmentation in workers then depends on the batch alone, not on world size or on a resume.
    """

    def __init__(self, seed: int, indices: Any) -> None:
        self._arguments = seed, indices

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, self._arguments


def _seed_worker(seed: int, indices: Any) -> Any:
    seed_rngs(seed)
    return indices


def count_full_batches(batches: Any) -> int | None:
    with contextlib.suppress(TypeError):
        if isinstance(batches, DataLoader) and batches.batch_size:
            samples: Any = (
                batches.dataset if isinstance(batches.dataset, IterableDataset) else batches.sampler
            )
            return len(samples) // batches.batch_size
        return len(batches)
    return None


def sampler_chain(sampler: Any) -> Iterator[Any]:
    """A sampler and those inside it."""
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def _digest(indices: Any) -> int:
    return zlib.crc32(repr(_plain_indices(indices)).encode())


def _plain_indices(node: Any) -> Any:
    """Indices without anything whose text differs between processes."""
    if isinstance(node, list | tuple):
        return [_plain_indices(member) for member in node]
    if isinstance(node, int | str):
        return node
    return node.tolist() if hasattr(node, "tolist") else None


def _announce_epoch(part: Any, epoch: int) -> None:
    if callable(getattr(part, "set_epoch", None)):
        part.set_epoch(epoch)


def _with_generator(loader: DataLoader, generator: torch.Generator) -> DataLoader:
    """A shallow copy of the loader that draws its shuffling and its workers' seeds from `generator`."""
    clone = copy.copy(loader)
    clone.generator = generator
    if isinstance(getattr(loader.sampler, "generator", None), torch.Generator):
        sampler: Any = copy.copy(loader.sampler)
        sampler.generator = generator
        batches: Any = copy.copy(loader.batch_sampler)
        if batches is not None:
            batches.sampler = sampler
        # DataLoader refuses to have these two assigned.
        vars(clone).update(sampler=sampler, batch_sampler=batches)
    return clone
