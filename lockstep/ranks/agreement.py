"""Keeping the ranks in agreement: on whether something has failed, and on their batch, loss and RNG state."""

import math
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from lockstep.errors import CheckpointError, ConfigError, LockstepError, RankMismatchError
from lockstep.pytree import children, tensors_in
from lockstep.ranks.communicator import Communicator, name_ranks
from lockstep.ranks.mesh import MeshDim
from lockstep.rng import capture_torch_rng_state, restore_torch_rng_state, torch_rng_checksum

T = TypeVar("T")

# Kernels that add in no fixed order make equal computations differ by less than this.
ROUNDING = 1e-5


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


def require_same_loss(dim: MeshDim, loss: torch.Tensor, advice: str) -> None:
    """For the ranks along `dim`, which share a batch. It waits for the device. Collective."""
    losses = [theirs for (theirs,) in dim.comm.roll_call("backward", [float(loss.detach())])]
    if not all(are_alike(losses[0], other) for other in losses):
        raise RankMismatchError(
            f"Under {dim.name} parallelism the {name_ranks(dim.ranks)} share each batch, but their losses differ "
            f"({', '.join(f'{value:.6g}' for value in losses)}). {advice}"
        )


def sync_torch_rng_state(comm: Communicator, call: str) -> None:
    """Give all ranks the first one's, which a draw on the coordinator alone may have moved. Collective."""
    state = capture_torch_rng_state(comm.device)
    if len({theirs for (theirs,) in comm.roll_call(call, [torch_rng_checksum(state)])}) > 1:
        restore_torch_rng_state(comm.broadcast_object(state), comm.device)


def are_alike(one: Any, other: Any) -> bool:
    """Equal, up to rounding. Objects of unknown types count as equal."""
    if isinstance(one, np.ndarray | np.generic) and isinstance(other, np.ndarray | np.generic):
        return are_alike(one.tolist(), other.tolist())
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        if one.shape != other.shape or one.dtype != other.dtype:
            return False
        if one.is_floating_point():
            return torch.allclose(one, other, rtol=ROUNDING, equal_nan=True)
        return torch.equal(one, other)
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=ROUNDING) or (math.isnan(one) and math.isnan(other))
    mine, theirs = children(one), children(other)
    if mine is not None and theirs is not None:
        return mine.keys() == theirs.keys() and all(are_alike(mine[key], theirs[key]) for key in mine)
    if isinstance(one, int | str | bytes) or isinstance(other, int | str | bytes):
        return bool(one == other)
    return type(one) is type(other)


def batch_checksum(node: Any) -> int:
    """Of the shapes and values of all dense tensors in `node`."""
    value = 0
    for tensor in tensors_in(node):
        if tensor.layout == torch.strided and not tensor.is_nested:
            flat = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
            value = zlib.crc32(repr(tuple(tensor.shape)).encode(), value)
            value = zlib.crc32(flat.view(torch.uint8).numpy().data, value)
    return value
