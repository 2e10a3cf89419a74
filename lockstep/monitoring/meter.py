"""One rank's figures for a run of updates, as the difference between two readings of its counters."""

import time
from typing import NamedTuple

from lockstep.config import StrategyConfig
from lockstep.monitoring.peaks import peak_flops, peak_memory
from lockstep.monitoring.timeline import State, Timeline
from lockstep.monitoring.work import Work, WorkTally
from lockstep.ranks.mesh import ParallelMesh
from lockstep.spans import PHASES


class Reading(NamedTuple):
    # None stands for the beginning of the first phase.
    time: float | None = None
    updates: int = 0
    weight: float = 0.0
    seconds: dict[State, float] = {}  # noqa: RUF012 (it is never changed)
    work: Work = Work()


class Period(NamedTuple):
    """It can be written as JSON. Ranks that share a batch each have their fraction of its tokens and operations."""

    updates: int
    seconds: float
    # Of all ranks.
    weight: float
    tokens: float
    positions: float
    flops: float
    peak_flops: float | None
    peak_memory: int
    # By phase, the seconds of its own work and of its waits.
    own: dict[str, float]
    waited: dict[str, float]
    # The seconds of its own work in a usual update, where there were enough to tell.
    busy: float | None


class Meter:
    def __init__(self, mesh: ParallelMesh, config: StrategyConfig) -> None:
        self.timeline = Timeline(mesh.comm.device)
        self.work = WorkTally()
        # Of this job alone.
        self.updates, self.weight = 0, 0.0
        self._mesh, self._config, self._device = mesh, config, mesh.comm.device

    def end_update(self, weight: float) -> None:
        self.updates += 1
        self.weight += weight
        self.timeline.end_update()

    def read(self) -> Reading:
        if not (self.updates or self.timeline.has_begun):
            return Reading()
        self.timeline.catch_up()
        seconds = dict(self.timeline.seconds)
        return Reading(time.perf_counter(), self.updates, self.weight, seconds, self.work.done.copy())

    @property
    def peak_flops(self) -> float | None:
        return peak_flops(self._config, self._device)

    def between(self, then: Reading, now: Reading, *, counts_flops: bool) -> Period:
        own, waited = (
            {p: now.seconds.get((p, waits), 0.0) - then.seconds.get((p, waits), 0.0) for p in PHASES}
            for waits in (False, True)
        )
        sharers, warns = self._mesh.batch_sharers, self._mesh.comm.rank == 0
        return Period(
            updates=now.updates - then.updates,
            seconds=now.time - (then.time or self.timeline.began) if now.time else 0.0,
            weight=now.weight - then.weight,
            tokens=(now.work.tokens - then.work.tokens) / sharers,
            positions=(now.work.positions - then.work.positions) / sharers,
            flops=now.work.flops_since(then.work, self._device, warns=warns) / sharers
            if counts_flops
            else 0.0,
            peak_flops=self.peak_flops,
            peak_memory=peak_memory(self._device),
            own=own,
            waited=waited,
            busy=self.timeline.usual_busy_seconds(then.updates),
        )
