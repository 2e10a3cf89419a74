"""The ranks that share each sequence."""

import contextlib
import contextvars
import os
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from lockstep.data.comparing import are_alike
from lockstep.errors import ConfigError, RankMismatchError
from lockstep.ranks.process_group import ProcessGroupTeam
from lockstep.ranks.team import name_ranks

ROLL_CALL_WIDTH = 4


class SequenceGroup:
    def __init__(self, team: ProcessGroupTeam, size: int) -> None:
        if team.size % size:
            raise ConfigError(
                f"sequence_parallel_size={size} must divide the number of ranks, which is {team.size}. "
                f"Launch a multiple of {size} ranks, or choose another size."
            )
        self.team = team
        self.size = size
        self.rank = team.rank % size
        # Whether a transformers model's latest outputs are whole, and so the same on all ranks.
        self.last_pass_was_whole = False
        self.tensor_group, self.data_parallel_group = team.split(size)
        rows = [range(first, first + size) for first in range(0, team.size, size)]
        # Lengths and checksums travel on the host, so that they don't wait for the device.
        self._host_group = [team.new_group(row, transport="gloo") for row in rows][team.rank // size]
        self._name = name_ranks(rows[team.rank // size])

    def roll_call(self, call: str, *values: float) -> list[tuple[float, ...]]:
        """For each of `values`, what every rank of the group gave."""
        padding = [0] * (ROLL_CALL_WIDTH - 1 - len(values))
        mine = torch.tensor([zlib.crc32(call.encode()), *values, *padding], dtype=torch.float64, device="cpu")
        everyone = mine.new_empty(self.size, ROLL_CALL_WIDTH)
        with self.team.inside(call):
            dist.all_gather(list(everyone), mine, group=self._host_group)
        calls, *columns = zip(*everyone.tolist(), strict=True)
        if len(set(calls)) > 1:
            raise self.mismatch(
                f"are in different calls (this one is in {call}). Make the same calls on all."
            )
        return columns[: len(values)]

    def lengths(self, call: str, own: int) -> list[int]:
        return [int(length) for length in self.roll_call(call, own)[0]]

    def require_same_loss(self, loss: torch.Tensor) -> None:
        (losses,) = self.roll_call("backward", float(loss.detach()))
        if not all(are_alike(losses[0], other) for other in losses):
            raise self.mismatch(
                f"their losses differ ({', '.join(f'{value:.6g}' for value in losses)}), as those of their "
                "own slices would. Use the model's own loss, or compute the whole sequence's with "
                "cross_entropy, total or gather from lockstep.sequence."
            )

    def mismatch(self, complaint: str) -> RankMismatchError:
        return RankMismatchError(f"The {self._name} share each sequence, but {complaint}")

    def group_for(self, tensor: torch.Tensor) -> Any:
        return self._host_group if tensor.device.type == "cpu" else self.tensor_group


# One entry for each running AccelerateStrategy: None where it has no sequence parallelism.
live: list[SequenceGroup | None] = []
os.register_at_fork(after_in_child=live.clear)

is_unsplit = contextvars.ContextVar("is_unsplit", default=False)


def forget(group: SequenceGroup | None) -> None:
    # A forked child has forgotten all of them already.
    if group in live:
        live.remove(group)


def current_group() -> SequenceGroup | None:
    return live[-1] if live and live[-1] is not None and not is_unsplit.get() else None


@contextlib.contextmanager
def unsplit() -> Iterator[None]:
    """Inside, each rank runs whole sequences by itself. It is for inference, such as a sampling loop."""
    token = is_unsplit.set(True)
    try:
        yield
    finally:
        is_unsplit.reset(token)
