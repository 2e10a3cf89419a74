"""The figures that reach the trackers and the advice by themselves, with no collective.

Every few updates each rank leaves its own in the job's key-value store. The coordinator reads them one update later,
when the step in between has shown that all ranks are past that point.
"""

import logging
import math
from collections.abc import Callable

from lockstep.config import StrategyConfig
from lockstep.monitoring.advice import Advisor
from lockstep.monitoring.meter import Meter, Period, Reading
from lockstep.monitoring.stats import as_figures, combine
from lockstep.ranks.communicator import Communicator
from lockstep.ranks.watchdog import Watchdog

logger = logging.getLogger("lockstep")

# Takes numbers by name, and the update that they belong to.
Sink = Callable[[dict[str, float], int], None]

# The updates between two reports, for each started 256 ranks.
INTERVAL = 10
# A job's first update has a report to itself, since it compiles and allocates.
EARLY_POSTS = (1, 4)


class Reports:
    def __init__(self, meter: Meter, comm: Communicator, config: StrategyConfig) -> None:
        # By their owners. All ranks have them, though only the coordinator's are called.
        self.sinks: dict[str, Sink] = {}
        self._meter, self._comm = meter, comm
        self._advisor = Advisor(config)
        self._interval = INTERVAL * math.ceil(comm.size / 256)
        self._posts = 0
        self._posted: Period | None = None
        # Where the last posted period ends, and the last published one.
        self._posted_to = self._published_to = Reading()
        self._logged_update: int | None = None

    @property
    def _watchdog(self) -> Watchdog | None:
        return getattr(self._comm, "watchdog", None)

    def after_update(self, update: int, latest: dict[str, float]) -> None:
        if self._posted and self._comm.rank == 0:
            self._publish(self._posted, update, latest)
        self._posted = None
        if self._meter.updates in EARLY_POSTS or (update + 1) % self._interval == 0:
            now = self._meter.read()
            self._posted = self._meter.between(self._posted_to, now, counts_flops=bool(self.sinks))
            # The first count of the operations takes a moment, which is no part of an update.
            self._posted_to, self._posts = self._meter.read(), self._posts + 1
            if self._watchdog:
                self._watchdog.leave_note(self._posts, self._posted)

    def _publish(self, own: Period, update: int, latest: dict[str, float]) -> None:
        notes = self._watchdog.read_notes(self._posts) if self._watchdog else None
        periods = [Period(*note) for note in notes] if notes else [own] * self._comm.size
        stats = combine(periods, self._comm.device.type)
        if self._published_to.updates:
            self._advisor.consider(stats, periods)
        self._published_to = self._posted_to
        self._log(as_figures(stats) | latest, update)

    def flush(self, update: int, latest: dict[str, float]) -> None:
        """Log the updates since the last report. The other ranks may be gone, and are taken to be like this one."""
        if self.sinks and self._comm.rank == 0 and self._meter.updates and update != self._logged_update:
            own = self._meter.between(self._published_to, self._meter.read(), counts_flops=True)
            self._log(as_figures(combine([own] * self._comm.size, self._comm.device.type)) | latest, update)

    def _log(self, figures: dict[str, float], update: int) -> None:
        self._logged_update = update
        for sink in self.sinks.values():
            try:
                sink(figures, update)
            # An error on the coordinator alone would end the job in the middle of a step.
            except Exception as error:
                logger.warning("The figures of update %d were not logged: %r", update, error)
