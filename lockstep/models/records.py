"""What an engine tells the guard about each parameter."""

import dataclasses
import enum
from collections.abc import Callable

import torch

from lockstep.patches import do_nothing
from lockstep.shards import Box


class Holding(enum.Enum):
    """What the model's own parameter is between passes."""

    # The full master weights.
    MASTER = enum.auto()
    # A full copy of them, as in half precision under ZeRO-1 and ZeRO-2.
    COPY = enum.auto()
    # A copy that has values only while its block is unsharded, as under FSDP and ZeRO-3.
    SHARD = enum.auto()


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParamRecord:
    holding: Holding
    # Whether `holding` is true only of a part: this rank's `box`, or nothing where another pipeline stage has it.
    is_part: bool = False
    box: Box = ()
    is_on_this_rank: bool = True
    # Whether the parameter has values now, on this rank, and on all ranks alike.
    has_values: Callable[[], bool] = lambda: True
    has_values_everywhere: Callable[[], bool] = lambda: True
    # In a pass, what the model computes with for a `SHARD`, which may take an all-gather. Otherwise None.
    unshard: Callable[[], torch.Tensor | None] = do_nothing
    is_in_pass: Callable[[], bool] = bool
    # Called once this rank's shard of the master weights has been written to. Not collective.
    after_write: Callable[[], None] = do_nothing

    @property
    def is_master(self) -> bool:
        return self.holding is Holding.MASTER and not self.is_part
