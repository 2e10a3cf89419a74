"""The list of checks, and running them."""

import functools
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from lockstep.config import names
from lockstep.config.load import Spec
from lockstep.errors import ConfigError, RankMismatchError, suggest
from lockstep.ranks.launch import launch
from lockstep.strategies.base import DistributedStrategy
from lockstep.strategies.registry import create_strategy, register_strategy
from lockstep.testing import rank_checks, state_checks, training_checks
from lockstep.testing.expectations import ConformanceError, Subject

Candidate = Spec | Callable[..., DistributedStrategy]

# Later checks lean on earlier ones, so the first failure is the one to mend.
CHECKS: dict[str, Callable[[Subject], None]] = {
    check.__name__: check
    for check in (
        rank_checks.place,
        rank_checks.collectives,
        rank_checks.mismatches,
        rank_checks.shutdown,
        training_checks.preparation,
        training_checks.updates,
        training_checks.streams,
        training_checks.framework_loop,
        training_checks.skipping,
        training_checks.master_weights,
        training_checks.evaluation,
        state_checks.state_dicts,
        state_checks.serialization,
        state_checks.checkpoints,
    )
}
"""Each check by name, in the order in which they run."""
SET_BY_CHECKS = ("global_batch_size", "gradient_accumulation_steps", "max_grad_norm", "mixed_precision")


class _MismatchInCheck(ConformanceError, RankMismatchError):
    """Often only the echo of another rank's failure, which `launch` then prefers."""


def check_strategy(
    strategy: Candidate, nprocs: int = 2, *, checks: Iterable[str] | None = None, **options: Any
) -> list[str]:
    """Run the checks on new local ranks, and return their names. Not collective.

    Args:
        strategy: What `create_strategy` takes, or a class or function that takes the options.
        nprocs: The world size.
        checks: Names from `CHECKS`. None is all.
        **options: The strategy's options.

    Raises:
        ConformanceError: At the first check that fails.
        ConfigError: A check is unknown, or an option is one that the checks choose themselves.
    """
    chosen = _choose(checks, options)
    # Ranks that are spawned, not forked, start with an empty registry.
    registered = dict(names.registered)

    def rank_main(folder: str) -> list[str]:
        for name, factory in registered.items():
            register_strategy(name, factory)
        return run_checks(strategy, folder, checks=chosen, **options)

    with tempfile.TemporaryDirectory(prefix="lockstep-checks-") as folder:
        return launch(rank_main, nprocs, folder)[0]


def run_checks(
    strategy: Candidate,
    folder: str | os.PathLike[str],
    *,
    checks: Iterable[str] | None = None,
    **options: Any,
) -> list[str]:
    """`check_strategy` for ranks that are running already, with its errors. Collective.

    Args:
        strategy: What `create_strategy` takes, or a class or function that takes the options.
        folder: An empty folder that all ranks share.
        checks: Names from `CHECKS`. None is all.
        **options: The strategy's options.
    """
    chosen = _choose(checks, options)
    create = strategy if callable(strategy) else functools.partial(create_strategy, strategy)
    for name in chosen:
        subject = Subject(create=functools.partial(create, **options), folder=Path(folder, name))
        subject.folder.mkdir(parents=True, exist_ok=True)
        try:
            CHECKS[name](subject)
        except Exception as error:
            kind = _MismatchInCheck if isinstance(error, RankMismatchError) else ConformanceError
            cause = error if isinstance(error, ConformanceError) else f"{type(error).__name__}: {error}"
            raise kind(f"The check {name!r} failed. {cause}\nThe promise: {CHECKS[name].__doc__}") from error
    return chosen


def _choose(checks: Iterable[str] | None, options: dict[str, Any]) -> list[str]:
    for option in options.keys() & SET_BY_CHECKS:
        raise ConfigError(f"The checks choose {option} themselves. Leave it out.")
    chosen = list(CHECKS if checks is None else checks)
    if isinstance(checks, str) or not chosen:
        raise ConfigError(f"checks= takes a list of names, such as checks=['updates'], but got {checks!r}.")
    for name in chosen:
        if name not in CHECKS:
            raise ConfigError(f"There is no check {name!r}. {suggest(name, CHECKS)}")
    return list(dict.fromkeys(chosen))
