"""Saying, once, what costs a run more than a fifth of its time, and what would help."""

import collections
import logging
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lockstep.config import StrategyConfig
from lockstep.monitoring.meter import Period
from lockstep.monitoring.stats import RunStats, usual_busy_seconds
from lockstep.ranks.communicator import name_ranks

logger = logging.getLogger("lockstep")

LARGE_SHARE = 0.2
# Below these, a share says more about a toy model or a busy machine than about the run.
LEAST_DATA_SECONDS_PER_UPDATE = 0.005
LEAST_LOST_SECONDS = 0.5
LEAST_SAVING_SECONDS = 2.0
# So that what begins late in a long run is noticed too.
RECENT_REPORTS = 20


class Report(NamedTuple):
    stats: RunStats
    seconds: float
    # The shares of its time that were lost to data, and to the own work of `stats.slow_ranks`.
    data: float
    slow_ranks: float
    # The ranks whose loaders were slow, unless all were.
    slow_loaders: list[int]


class Advisor:
    """The coordinator's. It logs, since a warning that is turned into an error would stop one rank alone."""

    def __init__(self, config: StrategyConfig) -> None:
        self._config = config
        self._recent: collections.deque[Report] = collections.deque(maxlen=RECENT_REPORTS)
        self._seconds = 0.0
        self._saving: list[float] = []
        self._topics: list[Callable[[], str | None]] = [self._data, self._rank, self._saves, self._padding]

    def consider(self, stats: RunStats, periods: Sequence[Period]) -> None:
        self._recent.append(report := _report(stats, periods))
        self._seconds += report.seconds
        if stats.shares["checkpoint"]:
            self._saving.append(stats.shares["checkpoint"] * report.seconds)
        for topic in list(self._topics):
            if advice := topic():
                self._topics.remove(topic)
                logger.warning("This run spends %s", advice)

    def _lasting_share(self, share_of: Callable[[Report], float], least_seconds: float) -> float | None:
        """Of the recent time, if it is large in most reports. One stall is no reason to change a script."""
        lost = sum(share_of(report) * report.seconds for report in self._recent)
        share = lost / sum(report.seconds for report in self._recent)
        large = sum(share_of(report) > LARGE_SHARE for report in self._recent)
        is_lasting = large >= max(2, len(self._recent) / 2) and share_of(self._recent[-1]) > LARGE_SHARE
        return share if is_lasting and share > LARGE_SHARE and lost >= least_seconds else None

    def _data(self) -> str | None:
        if not (share := self._lasting_share(lambda report: report.data, LEAST_LOST_SECONDS)):
            return None
        ranks = self._recent[-1].slow_loaders
        return (
            f"{share:.0%} of its time waiting for data{f' on {name_ranks(ranks)}' if ranks else ''}. Give the "
            "DataLoader more num_workers, with persistent_workers=True, or prepare the samples beforehand."
        )

    def _rank(self) -> str | None:
        ranks = self._recent[-1].stats.slow_ranks

        def share_of(report: Report) -> float:
            return 0.0 if set(ranks).isdisjoint(report.stats.slow_ranks) else report.slow_ranks

        if not (share := self._lasting_share(share_of, LEAST_LOST_SECONDS)):
            return None
        is_staged = self._config.pipeline_parallel_size > 1
        levelling = (
            "a heavier stage needs other blocks_per_stage" if is_staged else "longer batches need max_tokens"
        )
        return (
            f"{share:.0%} of its time waiting for {name_ranks(ranks)}. strategy.profile(folder) shows what takes "
            f"longer there: {levelling}, and the same work done slowly points to that device or machine."
        )

    def _saves(self) -> str | None:
        """Over the whole run, since saves are rare. The first has the set-up in it, and may be the only one."""
        lost = sum(self._saving)
        if len(self._saving) < 2 or lost < max(LEAST_SAVING_SECONDS, LARGE_SHARE * self._seconds):
            return None
        return (
            f"{lost / self._seconds:.0%} of its time waiting for saves. Save with wait=False or less often, and take "
            "a checkpoints.snapshot(step) in between."
        )

    def _padding(self) -> str | None:
        def share_of(report: Report) -> float:
            shares = report.stats.shares
            return report.stats.padding * (shares["forward"] + shares["backward"])

        if not (share := self._lasting_share(share_of, 0.0)):
            return None
        padding = statistics.mean(report.stats.padding for report in self._recent)
        start = "Put" if self._config.max_tokens else "Pass max_tokens to create_strategy, or put"
        return (
            f"{share:.0%} of its time on padding, which is {padding:.0%} of its batches. {start} rows of like length "
            "in one batch."
        )


def _report(stats: RunStats, periods: Sequence[Period]) -> Report:
    loading = [period.own["data"] / stats.updates for period in periods]
    longest, usual = max(loading), statistics.median_low(loading)
    slow_loaders = [rank for rank, seconds in enumerate(loading) if seconds > longest / 2]
    # What a rank is behind by through its loader is the data's fault.
    behind = [
        (periods[rank].busy or 0.0) - usual_busy_seconds(periods) - max(loading[rank] - usual, 0.0)
        for rank in stats.slow_ranks
    ]
    return Report(
        stats=stats,
        seconds=stats.seconds_per_update * stats.updates,
        data=stats.shares["data"] if longest >= LEAST_DATA_SECONDS_PER_UPDATE else 0.0,
        slow_ranks=min(max([0.0, *behind]) / stats.seconds_per_update, 1.0),
        slow_loaders=slow_loaders if len(slow_loaders) < len(periods) else [],
    )
