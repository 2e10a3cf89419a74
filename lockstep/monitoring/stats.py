"""The figures of a whole job, from those of its ranks."""

import dataclasses
import statistics
from collections.abc import Sequence

from lockstep.monitoring.meter import Period
from lockstep.spans import PHASES

# A slow rank needs this many times as long as a usual one. CPUs share caches and memory, and so vary more than GPUs.
SLOW_RATIO = {"cpu": 1.5, "cuda": 1.2}
# In each update, a smaller difference is noise.
LEAST_SECONDS = 0.01


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunStats:
    """How fast some updates went. It is equal on all ranks, and reading it is not collective.

    Attributes:
        updates: Their number, skipped ones too. Where several optimizers step in turn, one round is one update.
        seconds_per_update: By the wall clock, with all that the loop did between them.
        weight_per_second: The samples or tokens of all ranks, as in `StepResult.weight`.
        tokens_per_second: Those that trained models were called on, without padding. None without token ids.
        padding: The fraction of those calls' positions that their `attention_mask` hides.
        flops_per_update: The useful operations of all ranks' forward and backward passes, without recomputation
            or padding.
        mfu: Those operations' fraction of what the devices can do. None where their peak is unknown.
        peak_memory: The most bytes so far on the fullest device. For CPU ranks, it is a process's resident memory.
        shares: Fractions of the time that add up to 1, on the rank that the others waited for most: "data",
            "forward", "backward", "step", "checkpoint" and "other".
        slow_ranks: The ranks that the others waited for, where that is plain. It takes three updates to tell.
    """

    updates: int
    seconds_per_update: float
    weight_per_second: float
    tokens_per_second: float | None
    padding: float
    flops_per_update: float
    mfu: float | None
    peak_memory: int
    shares: dict[str, float]
    slow_ranks: tuple[int, ...]


def combine(periods: Sequence[Period], device_type: str) -> RunStats:
    """`periods` has one for each rank."""
    first, seconds = periods[0], max(period.seconds for period in periods)
    flops, tokens, positions = (
        sum(getattr(p, name) for p in periods) for name in ("flops", "tokens", "positions")
    )
    peaks = [period.peak_flops or 0.0 for period in periods]
    return RunStats(
        updates=first.updates,
        seconds_per_update=_ratio(seconds, first.updates),
        weight_per_second=_ratio(first.weight, seconds),
        tokens_per_second=_ratio(tokens, seconds) if positions else None,
        padding=_ratio(positions - tokens, positions),
        flops_per_update=_ratio(flops, first.updates),
        mfu=_ratio(flops, seconds * sum(peaks)) if all(peaks) else None,
        peak_memory=max(period.peak_memory for period in periods),
        shares=_shares(periods),
        slow_ranks=_slow_ranks(periods, SLOW_RATIO[device_type]),
    )


def as_figures(stats: RunStats) -> dict[str, float]:
    """Under the names that trackers get."""
    figures = vars(stats) | {f"share_{phase}": share for phase, share in stats.shares.items()}
    figures["slow_ranks"] = len(stats.slow_ranks)
    del figures["shares"], figures["updates"]
    return {f"lockstep/{name}": value for name, value in figures.items() if value is not None}


def _ratio(amount: float, divisor: float) -> float:
    return amount / divisor if divisor else 0.0


def _shares(periods: Sequence[Period]) -> dict[str, float]:
    """A mean over the ranks would put one rank's slow loader down to the others' backward passes."""
    busiest = max(periods, key=lambda period: period.busy or sum(period.own.values()))
    seconds = {phase: busiest.own[phase] + busiest.waited[phase] for phase in PHASES}
    # Ranks meet when they have loaded a window, and there they also wait for whatever else has kept one of them.
    seconds["data"] = min(seconds["data"], sum(period.own["data"] for period in periods))
    total = sum([*busiest.own.values(), *busiest.waited.values()])
    shares = {phase: _ratio(seconds[phase], total) for phase in PHASES if phase != "other"}
    return shares | {"other": max(1 - sum(shares.values()), 0.0)}


def usual_busy_seconds(periods: Sequence[Period]) -> float:
    return statistics.median_low(period.busy or 0.0 for period in periods)


def _slow_ranks(periods: Sequence[Period], ratio: float) -> tuple[int, ...]:
    if any(period.busy is None for period in periods):
        return ()
    usual = usual_busy_seconds(periods)
    limit = max(usual * ratio, usual + LEAST_SECONDS)
    return tuple(rank for rank, period in enumerate(periods) if (period.busy or 0.0) > limit)
