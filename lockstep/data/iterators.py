"""Iterators over the rest of an epoch, a window at a time."""

import abc
import collections
import contextlib
import dataclasses
import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from lockstep.data.context import DataContext
from lockstep.data.counts import guess_samples
from lockstep.pytree import tensors_in
from lockstep.rng import ForkedRng

NOTHING: Any = object()


@dataclasses.dataclass(kw_only=True)
class HostWindow:
    """This rank's part of one window, still on the host."""

    batches: list[Any]
    # A real batch that filler can be copied from.
    spare: Any = NOTHING
    # Samples in each batch, where the sampler tells.
    sample_counts: list[int] | None = None
    has_more: bool = True
    # Where all ranks see the same order: the batches that the busiest rank has, how far the position
    # moves, and a hash of the window that must be the same everywhere.
    rounds: int | None = None
    advance: int = 0
    # The samples of all ranks, where each can count them.
    samples: int | None = None
    # The rank whose turn it is first.
    first_rank: int = 0
    digest: int = 0
    # A hash of the window's end, by which a resume knows that it has found the same order again.
    bookmark: int | None = None


@dataclasses.dataclass
class Filler:
    """In a rank's own stream, a batch that only takes the place of a missing one."""

    batch: Any


class WindowIterator(abc.ABC):
    # That of the last window before its start.
    bookmark: int | None = None

    @abc.abstractmethod
    def next_window(self) -> HostWindow:
        """The next window. Past the end it is empty."""


class Peekable:
    """An iterator that runs under a forked RNG state, and can tell whether more is to come."""

    def __init__(self, items: Iterable[Any], rng: ForkedRng | None = None, *, read_ahead: int = 0) -> None:
        self._read_ahead = read_ahead
        self._active = rng.active if rng else contextlib.nullcontext
        with self._active():
            self._items = iter(items)
        self._ahead: list[Any] = []

    def take(self, count: int) -> list[Any]:
        self._fill(count)
        taken, self._ahead = self._ahead[:count], self._ahead[count:]
        return taken

    def skip(self, count: int, remember: int = 1) -> list[Any]:
        """Drop the first `count` items, and return the last `remember` of them."""
        with self._active():
            return list(collections.deque(itertools.islice(self._items, count), maxlen=remember))

    def has_more(self) -> bool:
        self._fill(1)
        return bool(self._ahead)

    def _fill(self, count: int) -> None:
        if len(self._ahead) < count:
            wanted = count + self._read_ahead - len(self._ahead)
            with self._active():
                self._ahead.extend(itertools.islice(self._items, wanted))


@dataclasses.dataclass
class SharedStreamIterator(WindowIterator):
    """Every rank reads the same stream, and keeps the batches of its own turn."""

    stream: Peekable
    window_size: int
    context: DataContext
    # None where they were not read.
    skipped: dataclasses.InitVar[list[Any] | None]

    def __post_init__(self, skipped: list[Any] | None) -> None:
        self.bookmark = None if skipped is None else _digest(skipped[-1:])

    def next_window(self) -> HostWindow:
        window = self.stream.take(self.window_size)
        mine = window[self.context.rank :: self.context.size]
        return HostWindow(
            batches=mine,
            spare=mine[-1] if mine else window[0] if window else NOTHING,
            has_more=self.stream.has_more(),
            rounds=len(window[:: self.context.size]),
            advance=len(window),
            samples=sum(map(guess_samples, window)),
            digest=_digest(window),
            bookmark=_digest(window[-1:]),
        )


@dataclasses.dataclass
class OwnStreamIterator(WindowIterator):
    """Each rank reads a stream of its own, of any length."""

    stream: Peekable
    window_size: int
    context: DataContext
    looks_ahead: bool
    # Turns run on from window to window, so that streams drain evenly at any window size.
    taken: int = 0
    spare: Any = NOTHING

    def next_window(self) -> HostWindow:
        rank, size = self.context.rank, self.context.size
        first_rank = self.taken % size
        taken = self.stream.take(len(range((rank - first_rank) % size, self.window_size, size)))
        self.taken += self.window_size
        if taken:
            self.spare = taken[-1].batch if isinstance(taken[-1], Filler) else taken[-1]
        had_no_turn = not taken and self.window_size < size
        has_more = self.stream.has_more() if self.looks_ahead or had_no_turn else bool(taken)
        mine = [batch for batch in taken if not isinstance(batch, Filler)]
        return HostWindow(batches=mine, spare=self.spare, has_more=has_more, first_rank=first_rank)


def _digest(window: list[Any]) -> int:
    """Checkpoints hold it as a bookmark, so it can't change."""
    first: Iterator[torch.Tensor] = tensors_in(window)
    head = next((tensor.reshape(-1)[:64].tolist() for tensor in first if not tensor.is_sparse), None)
    return zlib.crc32(repr((len(window), head)).encode())
