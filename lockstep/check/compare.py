"""Running a job everywhere, and judging each run against plain PyTorch."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lockstep.check.runs import Reference, Setup, Trace, run_plain, run_strategy, take_batches
from lockstep.errors import ConfigError, abridge
from lockstep.ranks.launch import launch

TOLERANCE = 1e-5
FLOOR_FACTOR = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Differences:
    """The largest over all updates. Losses and norms above 1 are compared relative to their size."""

    loss: float
    grad_norm: float
    weights: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckResult:
    backend: str
    ranks: int
    # "match", "mismatch", "expected" (a difference that random draws explain) or "failed".
    verdict: str
    differences: Differences | None = None
    # The first parameter that diverges, or the error.
    detail: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckReport:
    floor: Differences
    rows: list[CheckResult]
    explanations: list[str]

    @property
    def passed(self) -> bool:
        return all(row.verdict in ("match", "expected") for row in self.rows)


def check(setup: Setup, layouts: list[tuple[str, int]], announce: Callable[[str], Any]) -> CheckReport:
    announce("plain PyTorch")
    (batches,) = launch(take_batches, 1, setup)
    (plain,), (other,) = (launch(run_plain, 1, setup, batches, reordered) for reordered in (False, True))
    if not all(map(math.isfinite, plain.trace.losses + plain.trace.norms)):
        raise ConfigError(
            f"The job's loss or gradient is not finite in plain PyTorch (losses {plain.trace.losses}), so there "
            "is nothing to compare. Lower its learning rate, or give it a `weight` that is 0 for empty batches."
        )
    # Running statistics are the coordinator's, which saw only its own batches.
    ignored = plain.buffer_names
    floor = _differences(other.trace, plain.trace, ignored)
    rows = []
    for backend, ranks in layouts:
        announce(f"{backend} on {ranks} rank{'s' * (ranks > 1)}")
        try:
            trace = launch(run_strategy, ranks, setup, batches, backend)[0]
        except Exception as error:
            rows.append(
                CheckResult(
                    backend=backend, ranks=ranks, verdict="failed", detail=f"{type(error).__name__}: {error}"
                )
            )
        else:
            rows.append(_judge(backend, ranks, trace, plain, floor))
    return CheckReport(floor=floor, rows=rows, explanations=list(_explain(plain, setup)))


def _gap(one: torch.Tensor, other: torch.Tensor) -> float:
    if one.numel() == 0:
        return 0.0
    wide = torch.promote_types(one.dtype, torch.float64)
    return float((one.to(wide) - other.to(wide)).abs().nan_to_num(math.inf).max())


def _differences(trace: Trace, plain: Trace, ignored: set[str]) -> Differences:
    def scaled(found: list[float], expected: list[float]) -> float:
        gaps = [abs(a - b) / max(1.0, abs(b)) for a, b in zip(found, expected, strict=True)]
        return max(math.inf if math.isnan(gap) else gap for gap in gaps)

    return Differences(
        loss=scaled(trace.losses, plain.losses),
        grad_norm=scaled(trace.norms, plain.norms),
        weights=max(gap for _, _, gap in _weight_gaps(trace, plain, ignored)),
    )


def _weight_gaps(trace: Trace, plain: Trace, ignored: set[str]) -> Iterator[tuple[int, str, float]]:
    for update, (found, expected) in enumerate(zip(trace.weights, plain.weights, strict=True), start=1):
        yield from ((update, key, _gap(found[key], expected[key])) for key in expected if key not in ignored)


def _allowed(floor: float) -> float:
    return max(TOLERANCE, FLOOR_FACTOR * floor)


def _judge(backend: str, ranks: int, trace: Trace, plain: Reference, floor: Differences) -> CheckResult:
    found = _differences(trace, plain.trace, plain.buffer_names)
    pairs = zip(dataclasses.astuple(found), dataclasses.astuple(floor), strict=True)
    if all(difference <= _allowed(noise) for difference, noise in pairs):
        # With random draws the floor is no longer rounding, and being within it says little.
        verdict = "expected" if plain.draws_random_numbers else "match"
        return CheckResult(backend=backend, ranks=ranks, verdict=verdict, differences=found)
    gaps = _weight_gaps(trace, plain.trace, plain.buffer_names)
    first = (
        f"{key}, by {gap:.1e} after update {update}"
        for update, key, gap in gaps
        if gap > _allowed(floor.weights)
    )
    detail = next(first, "no weight; only the loss or the gradient norm")
    return CheckResult(backend=backend, ranks=ranks, verdict="mismatch", differences=found, detail=detail)


def _explain(plain: Reference, setup: Setup) -> Iterator[str]:
    if plain.dropout_layers:
        action = (
            "was left on"
            if setup.keep_dropout
            else "was turned off for this check (--keep-dropout leaves it on)"
        )
        yield (
            f"Dropout in {abridge(plain.dropout_layers, 3)} {action}. Plain PyTorch draws other masks than "
            "Lockstep does, so with it they agree only on average."
        )
    if plain.draws_random_numbers:
        yield (
            "The model or the loss draws random numbers, and plain PyTorch draws others. Differences are expected, "
            "and the floor holds that noise too, so only a gross error would show."
        )
    if plain.statistics_layers:
        yield (
            f"Batch statistics in {abridge(plain.statistics_layers, 3)} were not compared, since the floor "
            "takes the batches in another order."
        )
    if sizes := [f"{name}={size}" for name, size in setup.options.items() if name.endswith("_parallel_size")]:
        yield f"Every backend ran with {' and '.join(sizes)}."
    if setup.options.get("mixed_precision") in ("bf16", "fp16", "fp8"):
        yield "In half precision, the floor is the difference between plain runs under autocast and in fp32."
    if setup.options.get("mixed_precision") == "fp8":
        yield "The plain run under autocast multiplies the same layers in fp8."
