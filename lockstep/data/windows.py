"""Accumulation windows: the micro-batches of one update."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lockstep import spans
from lockstep.data.context import DIFFERENT_DATA, DataContext
from lockstep.data.distribute import DeviceWindow, FullWindow, Weight, distribute_window
from lockstep.data.iterators import Filler, OwnStreamIterator, Peekable
from lockstep.data.lengths import count_windows
from lockstep.data.loader import PreparedLoader
from lockstep.data.regrouping import Regrouper
from lockstep.data.source_choice import is_already_sharded
from lockstep.data.sources import count_full_batches
from lockstep.errors import ConfigError
from lockstep.pytree import map_tensors


class Window:
    """This rank's micro-batches of one update. It may be iterated more than once. Not collective."""

    def __init__(self, on_device: DeviceWindow, context: DataContext) -> None:
        self._on_device = on_device
        self._context = context
        self._number, self._clock = context.seeding.count_window(), context.tick()
        self._sweeps = itertools.count()

    def __len__(self) -> int:
        return len(self._on_device.batches)

    def __iter__(self) -> Iterator[Any]:
        sweep = next(self._sweeps)
        for batch, info in zip(self._on_device.batches, self._on_device.infos, strict=True):
            rng = self._context.seeding.for_micro_batch(self._number, sweep, info.place)
            with self._context.during(info, self._clock, sweep, rng):
                # New containers, so that a `pop` doesn't reach the next loop over this window.
                yield map_tensors(lambda tensor: tensor, batch)


class Windows:
    """What `accumulate` returns: one `Window` for each update. Iterating is collective.

    `len()` is the windows of this loop: after a resume or a `break`, those that are left of the epoch.
    """

    def __init__(
        self,
        batches: Iterable[Any],
        *,
        weight: Weight | None,
        steps: int | None,
        context: DataContext,
        drop_last: bool = False,
        regroup: Regrouper | None = None,
        yields_to_own_loss: bool = False,
    ) -> None:
        check_batches(batches, context)
        self._batches = batches
        self._window_size = _window_size(batches, steps, context)
        self._context = context
        self._drops_last = drop_last
        full = FullWindow(self._window_size, getattr(batches, "batch_size", None)) if drop_last else None
        self._distribute = functools.partial(
            distribute_window,
            weight=weight,
            context=context,
            full=full,
            regroup=regroup,
            yields_to_own_loss=yields_to_own_loss,
        )
        self._running: Iterator[DeviceWindow] | None = None
        # Where the loader stood when the loop that is under way began.
        self._start: list[int] | None = None
        if not isinstance(batches, PreparedLoader):
            own = count_full_batches(batches) if drop_last else length_of(batches)
            # A loop may call this for each update, and a roll call takes a tenth of the time of a pickle's all-gather.
            rows = context.comm.roll_call("accumulate, at its start", [-1 if own is None else own])
            lengths = [None if length < 0 else int(length) for (length,) in rows]
            self._lengths = context.for_each_data_rank(lengths, DIFFERENT_DATA)

    def __len__(self) -> int:
        if not isinstance(self._batches, PreparedLoader):
            return self.per_epoch
        start = self._start or self._batches.training_position()
        return self._batches.count_windows(self._window_size, self._drops_last, start)

    @property
    def per_epoch(self) -> int:
        """The updates in a full epoch, wherever the loader stands: what a scheduler needs. Not collective.

        Raises:
            TypeError: The data has no length.
        """
        if isinstance(self._batches, PreparedLoader):
            return self._batches.count_windows(self._window_size, self._drops_last)
        return count_windows(self._lengths, self._window_size, self._drops_last)

    def __next__(self) -> Window:
        # In a cycle, it would keep the loader's workers until a garbage collection.
        self._running = self._running or Windows._device_windows(weakref.proxy(self))
        try:
            return self._open(next(self._running))
        except StopIteration:
            self._context.open_window = self._start = None
            raise

    def __iter__(self) -> Iterator[Window]:
        try:
            for on_device in self._device_windows():
                yield self._open(on_device)
        finally:
            self._context.open_window = self._start = None

    def _open(self, on_device: DeviceWindow) -> Window:
        self._context.open_window = on_device.infos
        return Window(on_device, self._context)

    def _device_windows(self) -> Iterator[DeviceWindow]:
        self._context.seeding.before_reading()
        if isinstance(self._batches, PreparedLoader):
            self._batches.end_peek()
            self._start = self._batches.training_position()
            yield from self._batches.device_windows(self._window_size, self._distribute, self._drops_last)
            return
        # Nothing is read ahead: the next batch may depend on this update, as a policy's rollouts do.
        stream = Peekable(marking_filler(self._batches, self._context))
        own = OwnStreamIterator(stream, self._window_size, self._context, looks_ahead=False)
        while True:
            with spans.DATA:
                on_device = self._distribute(own.next_window())
            if on_device.batches:
                yield on_device
            if on_device.is_last:
                return


def marking_filler(batches: Iterable[Any], context: DataContext) -> Iterator[Any]:
    """Filler stays filler when a prepared loader is wrapped, as in `tqdm(loader)` or `zip(one, other)`."""
    iterator = iter(batches)
    while True:
        with context.intercepting() as infos:
            taken = list(itertools.islice(iterator, 1))
        if not taken:
            return
        yield Filler(taken[0]) if any(info.is_filler for info in infos) else taken[0]


def _window_size(batches: Any, steps: int | None, context: DataContext) -> int:
    config, own_size = context.config, getattr(batches, "batch_size", None)
    if own_size and own_size != context.micro_batch_size == config.micro_batch_size is not None:
        raise ConfigError(
            f"micro_batch_size is {config.micro_batch_size}, but this loader's batch_size is "
            f"{own_size}. Make them agree, or leave the option out."
        )
    if steps is None:
        return context.window_size(own_size)
    if config.global_batch_size and steps * context.size != context.window_size(own_size):
        raise ConfigError(
            f"accumulate(steps={steps}) conflicts with global_batch_size="
            f"{config.global_batch_size}, which sets the size of a window. Leave one of them out."
        )
    return steps * context.size


def check_batches(batches: Any, context: DataContext) -> None:
    if isinstance(batches, PreparedLoader):
        if batches.context is not context:
            raise ConfigError("This loader was prepared by another strategy. Prepare the plain one again.")
    elif not isinstance(batches, Iterable) or isinstance(batches, str | dict):
        raise ConfigError(
            f"accumulate takes an iterable of batches, not a {type(batches).__name__}. Call it as "
            "`for window in strategy.accumulate(loader): for batch in window: ...`."
        )
    elif isinstance(batches, DataLoader) and context.size > 1 and not is_already_sharded(batches):
        hint = "loader, sharded=..." if isinstance(batches.dataset, IterableDataset) else "loader"
        raise ConfigError(
            f"This DataLoader is not sharded, so all {context.size} ranks would train on the same samples. "
            f"Pass it through strategy.prepare_loader({hint}) first."
        )


def length_of(batches: Iterable[Any]) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # A DataLoader always has __len__, even where its dataset has none.
        return None


def updates_per_epoch(windows: Windows) -> int | None:
    with contextlib.suppress(TypeError):
        return windows.per_epoch
    return None
