"""Kinds of failure that a checkpoint's callers tell apart, and making one rank's failure everyone's."""

from collections.abc import Callable
from typing import TypeVar

from lockstep.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    ConfigError,
    LockstepError,
    RankMismatchError,
)
from lockstep.ranks.communicator import Communicator, name_ranks

T = TypeVar("T")


class DamagedCheckpointError(CheckpointError):
    """The storage answered, and what it holds is not what was saved. An older checkpoint may do."""


class NewerFormatError(CheckpointError):
    """A later release of Lockstep wrote this checkpoint."""


def together(comm: Communicator, call: str, action: Callable[[], T]) -> T:
    """Run `action` on every rank. If it fails on any, raise on all."""
    failure: Exception | None = None
    try:
        result = action()
    except RankMismatchError:
        raise
    except Exception as error:
        failure = error
    raise_together(comm, call, failure)
    return result


def on_coordinator(comm: Communicator, call: str, action: Callable[[], T]) -> T:
    """Run `action` on rank 0, and give all ranks its result or its failure."""
    result = together(comm, call, lambda: action() if comm.rank == 0 else None)
    return comm.broadcast_object(result)  # type: ignore[return-value]


def raise_together(comm: Communicator, call: str, failure: Exception | None) -> None:
    if not any(failed for (failed,) in comm.roll_call(call, [failure is not None])):
        return
    reports = comm.allgather_object(_summarize(failure) if failure else None)
    # A fault that an older checkpoint can't cure must not hide behind one that it can.
    curable = (DamagedCheckpointError, CheckpointNotFoundError)
    chosen = min((report for report in reports if report), key=lambda report: report[0] in curable)
    kind, message = chosen
    ranks = [rank for rank, report in enumerate(reports) if report == chosen]
    raise kind(
        message if len(ranks) == comm.size else f"{message} (Seen on {name_ranks(ranks)}.)"
    ) from failure


def _summarize(error: Exception) -> tuple[type[LockstepError], str]:
    if isinstance(error, CheckpointError | ConfigError):
        return type(error), str(error)
    return CheckpointError, f"{type(error).__name__}: {error}"
