"""What a check is given, and how it fails."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from lockstep.errors import LockstepError
from lockstep.strategies.base import DistributedStrategy

TOLERANCE = 1e-5


class ConformanceError(LockstepError, AssertionError):
    """A strategy did not do what the interface promises."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Subject:
    # Starts the strategy under test, with further options.
    create: Callable[..., DistributedStrategy]
    # Empty, and shared by all ranks.
    folder: Path


def expect_equal(subject: str, found: Any, expected: Any) -> None:
    if found != expected:
        raise ConformanceError(f"{subject} is {found!r}, where {expected!r} is right.")


def expect_close(subject: str, found: Any, expected: Any, tolerance: float = TOLERANCE) -> None:
    """For tensors, numbers, and lists and dicts of them."""
    if isinstance(expected, dict):
        expect_equal(f"The keys of {subject}", list(found), list(expected))
        for key in expected:
            expect_close(f"{key} in {subject}", found[key], expected[key], tolerance)
        return
    found, expected = (torch.as_tensor(value).detach().cpu().double() for value in (found, expected))
    expect_equal(f"The shape of {subject}", tuple(found.shape), tuple(expected.shape))
    if not ((found - expected).abs() <= tolerance).all():
        raise ConformanceError(
            f"{subject} is off by {float((found - expected).abs().max()):.2g}, more than {tolerance:g}."
        )


def expect_weights(subject: str, strategy: DistributedStrategy, model: Any, expected: dict[str, Any]) -> None:
    expect_close(subject, strategy.full_state_dict(model), expected if strategy.is_coordinator() else {})


@contextlib.contextmanager
def expect_error(subject: str, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind:
        return
    raise ConformanceError(f"{subject} raised no {kind.__name__}.")
