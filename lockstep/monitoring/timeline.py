"""One rank's time, split by phase and into its own work and its waits."""

import collections
import threading
import time
from typing import Any

import torch

from lockstep.internals.torch import is_in_backward_pass
from lockstep.monitoring.clocks import Clock, DeviceClock, HostClock
from lockstep.spans import CHECKPOINT, Span

# A phase, and whether the rank is waiting: for other ranks, or for a core.
State = tuple[str, bool]

# A sharded pass has hundreds of waits. A device's clock times them in the first updates, and then in one of so many.
SAMPLING = 10
MOST_UNREAD = 1024


class Timeline:
    def __init__(self, device: torch.device) -> None:
        self.seconds: dict[State, float] = collections.defaultdict(float)
        # The seconds of its own work in each of the last updates whose waits were timed, with that update's number.
        self.busy: collections.deque[tuple[int, float]] = collections.deque(maxlen=100)
        self.times_all_waits = False
        # By the wall clock, when the first phase began.
        self.began = time.perf_counter()
        self._device = device
        self._thread = threading.get_ident()
        self._clock = self._new_clock()
        self._state: State = ("other", False)
        self._stack: list[tuple[Span, State]] = []
        # Each is a stamp, the state that begins there, and the update that ends there: 0 for none, and -1 for one
        # whose waits were not timed.
        self._marks: collections.deque[tuple[Any, State, int]] = collections.deque()
        self._updates, self._busy_so_far = 0, 0.0
        self._times_waits = True

    @property
    def has_begun(self) -> bool:
        return bool(self._marks)

    def _new_clock(self) -> Clock:
        return DeviceClock(self._device) if self._device.type == "cuda" else HostClock()

    def enter(self, span: Span) -> None:
        # Time counts from the first batch or pass, and not from the strategy's start or a resume.
        if not self._marks:
            if not span.is_phase or span is CHECKPOINT:
                return
            self.began = time.perf_counter()
        is_timed = span.is_phase or self._times_waits or self.times_all_waits or self._state[0] == "data"
        # On a GPU, the backward pass runs on a thread of autograd's.
        if is_timed and (threading.get_ident() == self._thread or is_in_backward_pass()):
            self._stack.append((span, self._state))
            self._switch((span.name, False) if span.is_phase else (self._state[0], True))

    def exit(self, span: Span) -> None:
        stack = self._stack
        if stack and (threading.get_ident() == self._thread or is_in_backward_pass()):
            # One that was not timed is not there. One in a generator may end out of turn.
            index = len(stack) - 1
            while index >= 0 and stack[index][0] is not span:
                index -= 1
            if index >= 0:
                self._switch(stack[index][1])
                del stack[index:]

    def _switch(self, state: State) -> None:
        if state != self._state:
            self._state = state
            self._marks.append((self._clock.stamp(), state, 0))
            if len(self._marks) % MOST_UNREAD == 0:
                self._read_marks()

    def end_update(self) -> None:
        if threading.get_ident() != self._thread:
            # The loop runs on another thread than the one that created the strategy.
            self._clock.close()
            self._thread, self._clock = threading.get_ident(), self._new_clock()
        self._updates += 1
        self._marks.append((self._clock.stamp(), self._state, self._updates if self._times_waits else -1))
        self._times_waits = self._clock.is_cheap or self._updates < SAMPLING or not self._updates % SAMPLING
        self._read_marks()

    def catch_up(self) -> None:
        """Bring `seconds` as far as the device has come, without waiting for it."""
        if self._marks:
            self._marks.append((self._clock.stamp(), self._state, 0))
            self._read_marks()

    def _read_marks(self) -> None:
        marks, clock = self._marks, self._clock
        while len(marks) > 1 and clock.has_passed(marks[0][0]) and clock.has_passed(marks[1][0]):
            (first, (phase, waits), _), (second, _, update) = marks.popleft(), marks[0]
            seconds, without_core = clock.between(first, second)
            own = 0.0 if waits else seconds - without_core
            self.seconds[phase, False] += own
            self.seconds[phase, True] += seconds - own
            self._busy_so_far += 0.0 if phase == "checkpoint" else own
            if update > 0:
                self.busy.append((update, self._busy_so_far))
            if update:
                self._busy_so_far = 0.0

    def usual_busy_seconds(self, after_update: int) -> float | None:
        """The mean over later updates without the longest tenth, which a compilation or an evaluation would be in."""
        samples = [seconds for update, seconds in self.busy if update > after_update]
        if not self._clock.is_cheap and len(samples) < 4:
            samples = [seconds for _, seconds in self.busy][-4:]
        if len(samples) < 3:
            return None
        kept = sorted(samples)[: -max(1, round(len(samples) / 10))]
        return sum(kept) / len(kept)

    def restart(self) -> None:
        """Forget the time so far, and count again from the next phase."""
        self.seconds.clear()
        self._marks.clear()
        self._stack.clear()
        self._state, self._busy_so_far = ("other", False), 0.0

    def close(self) -> None:
        self._marks.clear()
        self._clock.close()
