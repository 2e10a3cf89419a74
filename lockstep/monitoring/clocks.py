"""Clocks whose stamps are taken at once, and compared later."""

import contextlib
import os
import time
from typing import Any, Protocol

import torch

# Linux counts here how long a thread was ready to run and had no core.
SCHEDULER_STATISTICS = "/proc/thread-self/schedstat"
# Reading that takes longer than all else in a stamp, and a shorter stretch can hide no turn of another program.
SHORTEST_TURN = 1e-3


class Clock(Protocol):
    # Whether it may be read around every collective of every update.
    is_cheap: bool

    def stamp(self) -> Any: ...

    def has_passed(self, stamp: Any) -> bool: ...

    def between(self, first: Any, second: Any) -> tuple[float, float]:
        """The seconds, and those of them in which other programs had this thread's core. `first` is used up."""

    def close(self) -> None: ...


class HostClock:
    """For the thread that builds it."""

    is_cheap = True

    def __init__(self) -> None:
        self._statistics: int | None = None
        self._time, self._delay = 0.0, 0
        with contextlib.suppress(OSError):
            self._statistics = os.open(SCHEDULER_STATISTICS, os.O_RDONLY)

    def stamp(self) -> tuple[float, int]:
        self._time, before = time.perf_counter(), self._time
        if self._time - before > SHORTEST_TURN and self._statistics is not None:
            try:
                self._delay = int(os.pread(self._statistics, 64, 0).split()[1])
            except OSError:  # The thread has ended.
                self.close()
        return self._time, self._delay

    def has_passed(self, stamp: Any) -> bool:
        return True

    def between(self, first: Any, second: Any) -> tuple[float, float]:
        seconds = second[0] - first[0]
        return seconds, min(max((second[1] - first[1]) / 1e9, 0.0), seconds)

    def close(self) -> None:
        if self._statistics is not None:
            os.close(self._statistics)
        self._statistics = None


class DeviceClock:
    """CUDA events. The host runs ahead, so what it does counts only while the device has nothing left to do."""

    is_cheap = False

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._spare: list[torch.cuda.Event] = []

    def stamp(self) -> torch.cuda.Event:
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def has_passed(self, stamp: Any) -> bool:
        return stamp.query()

    def between(self, first: Any, second: Any) -> tuple[float, float]:
        self._spare.append(first)
        # They may be on different streams.
        return max(first.elapsed_time(second) / 1000, 0.0), 0.0

    def close(self) -> None:
        self._spare.clear()
