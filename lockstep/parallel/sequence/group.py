"""The sequence-parallel group: the ranks along the mesh's `sequence` dimension."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

import torch

from lockstep.errors import RankMismatchError
from lockstep.ranks import agreement, functional, live
from lockstep.ranks.communicator import name_ranks
from lockstep.ranks.mesh import MeshDim

# A model sets it to declare that it mixes tokens only through attention that crosses ranks.
OPT_IN_ATTRIBUTE = "supports_sequence_parallel"


class SequenceGroup:
    def __init__(self, dim: MeshDim) -> None:
        self.dim, self.comm = dim, dim.comm
        self.rank, self.size = dim.rank, dim.size
        # Whether a transformers model's latest outputs are whole, and so the same on all ranks.
        self.last_output_was_full = False

    def columns(self, call: str, *values: float) -> list[tuple[float, ...]]:
        """For each of `values`, what every rank gave. It runs on the CPU group, and waits for no device."""
        return list(zip(*self.comm.roll_call(call, values), strict=True))

    def lengths(self, call: str, own: int) -> list[int]:
        return [int(length) for length in self.columns(call, own)[0]]

    def all_gather(self, tensor: torch.Tensor, lengths: Sequence[int], dim: int = 1) -> torch.Tensor:
        return functional.all_gather(tensor, self.dim, dim, lengths, partial_grad=True)

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        return functional.all_reduce(tensor, self.dim, partial_grad=True)

    def require_same_loss(self, loss: torch.Tensor) -> None:
        advice = (
            "Each may be the loss of one slice. Use the model's own loss, or compute the whole sequence's with "
            "cross_entropy, total or gather from lockstep.sequence."
        )
        agreement.require_same_loss(self.dim, loss, advice)

    def mismatch(self, complaint: str) -> RankMismatchError:
        return RankMismatchError(f"The {name_ranks(self.dim.ranks)} share each sequence, but {complaint}")


is_unsplit = contextvars.ContextVar("is_unsplit", default=False)


def current_group() -> SequenceGroup | None:
    """The current strategy's, or None where sequences are not split."""
    strategy = live.newest()
    group = strategy.training.sequence_group if strategy else None
    return None if group is None or is_unsplit.get() else group


@contextlib.contextmanager
def unsplit() -> Iterator[None]:
    """Inside, each rank runs whole sequences by itself. It is for inference, such as a sampling loop.

    Not collective.
    """
    token = is_unsplit.set(True)
    try:
        yield
    finally:
        is_unsplit.reset(token)
