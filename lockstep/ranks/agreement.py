"""Making all ranks come to one outcome: one rank's failure is raised on all."""

from collections.abc import Callable
from typing import TypeVar

from lockstep.errors import CheckpointError, ConfigError, LockstepError, RankMismatchError
from lockstep.ranks.communicator import Communicator, name_ranks

T = TypeVar("T")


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
    # An error that a caller would recover from must not hide one that it can't.
    chosen = min((report for report in reports if report), key=lambda report: report[0].is_recoverable)
    kind, message = chosen
    ranks = [rank for rank, report in enumerate(reports) if report == chosen]
    raise kind(
        message if len(ranks) == comm.size else f"{message} (Seen on {name_ranks(ranks)}.)"
    ) from failure


def _summarize(error: Exception) -> tuple[type[LockstepError], str]:
    if isinstance(error, CheckpointError | ConfigError):
        return type(error), str(error)
    return CheckpointError, f"{type(error).__name__}: {error}"
