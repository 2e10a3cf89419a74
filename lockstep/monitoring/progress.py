"""`strategy.progress`: following a loop over windows, from the coordinator's own figures."""

import collections
import contextlib
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from lockstep.data.windows import length_of
from lockstep.monitoring.displays import Status, open_display
from lockstep.monitoring.monitor import Monitor
from lockstep.monitoring.stats import combine

T = TypeVar("T")

# Speeds are over the time of so many draws.
SMOOTHING = 20
# All ranks wait while the coordinator draws, so a slow terminal gets fewer draws, but one in so many seconds.
SHARE_FOR_DRAWING, LONGEST_PAUSE = 0.001, 3.0


def show_progress(monitor: Monitor, windows: Iterable[T], total: int | None) -> Iterator[T]:
    if monitor.comm.rank:
        # `yield from` would close a generator that the script may go on with.
        for window in windows:
            yield window
        return
    # As Python ends, it may close this generator after it has cleared the modules' names.
    is_finalizing = sys.is_finalizing
    bar = _Bar(monitor, *_place(windows, total, monitor.update))
    with open_display(Status(bar.done, bar.total)) as (draw, seconds_between_draws):
        due, before = 0.0, monitor.meter.updates
        try:
            for window in windows:
                yield window
                bar.done, before = bar.done + 1, monitor.meter.updates
                if (began := time.monotonic()) >= due:
                    draw(bar.status())
                    pause = min((time.monotonic() - began) / SHARE_FOR_DRAWING, LONGEST_PAUSE)
                    due = began + max(seconds_between_draws, pause)
        except GeneratorExit:
            # A loop that is left by `break` may have finished its window.
            bar.done += monitor.meter.updates > before
        if bar.drawn != bar.done and not is_finalizing():
            draw(bar.status())


def _place(windows: Any, total: int | None, update: int) -> tuple[int, int | None]:
    """What is done, and of how much. The bar is that of one epoch, unless `total` is that of the whole run."""
    left = whole = length_of(windows)
    with contextlib.suppress(AttributeError, TypeError):
        whole = windows.per_epoch
    if left is not None and whole is not None and total in (None, whole):
        return whole - left, whole
    is_of_this_loop = total is not None and (total == left or total <= update)
    return 0 if is_of_this_loop else update, total


class _Bar:
    def __init__(self, monitor: Monitor, done: int, total: int | None) -> None:
        self.done = self.drawn = done
        self.total = total
        self._monitor, self._first = monitor, done
        self._readings = collections.deque([(done, time.monotonic(), monitor.meter.read())], SMOOTHING)

    def status(self) -> Status:
        monitor, meter, comm = self._monitor, self._monitor.meter, self._monitor.comm
        (done_then, time_then, then), now = self._readings[0], meter.read()
        seconds_each = (time.monotonic() - time_then) / (self.done - done_then)
        own = meter.between(then, now, counts_flops=meter.peak_flops is not None)
        if done_then == self._first:
            # A loop's first update is slower than the rest.
            self._readings.clear()
        self._readings.append((self.done, time.monotonic(), meter.read()))
        self.drawn = self.done
        return Status(
            done=self.done,
            total=self.total,
            seconds_left=None if self.total is None else max(self.total - self.done, 0) * seconds_each,
            stats=combine([own] * comm.size, comm.device.type) if own.updates else None,
            loss=monitor.loss,
            grad_norm=monitor.grad_norm,
            skipped=monitor.skipped,
        )
