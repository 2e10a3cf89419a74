"""What tensor, expert, pipeline and sequence parallelism have in common: each gives a rank a part of the work."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from lockstep.models.transform import ModelTransform
from lockstep.ranks.communicator import Communicator
from lockstep.shards import Box, split_sizes

Function = Callable[[], Any]

# In the metadata of an autograd node that calls a layer inside itself: how many of its last inputs are that layer's
# weights. The node doesn't read them directly.
LAYER_WEIGHTS = "lockstep_layer_weights"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Placement:
    """This rank's part of one parameter, before any backend shards it."""

    box: Box = ()
    is_held: bool = True
    # Whether the ranks of a tensor-parallel group hold different boxes, and not copies.
    is_tensor_parallel: bool = False
    # The ranks that sum its gradient, where they are not the mesh's `gradient` dimension.
    holders: Communicator | None = None
    # Whether its gradient on this rank comes from other ranks' batches too.
    serves_other_ranks: bool = False


def box_along(shape: tuple[int, ...], dim: int, rank: int, size: int) -> Box:
    """The `rank`th of `size` slices along `dim`, whose lengths differ by at most one."""
    sizes = split_sizes(shape[dim], size)
    return tuple(
        (sum(sizes[:rank]), sizes[rank]) if index == dim else (0, full) for index, full in enumerate(shape)
    )


class ModelSplit(ModelTransform):
    """One model along one dimension of the mesh. Building one checks the model and changes nothing."""

    # Whether ranks with different batches, or a loop such as `generate`, must meet for every single pass.
    joins_every_pass = False
    # Whether a rank holds only some of the weights.
    cuts_weights = True

    def place(self, parameter: torch.Tensor, placement: Placement) -> Placement:
        """`placement` with this dimension's cut added."""
        return placement

    def call(self, module: nn.Module, function: Function, enter: Callable[[Function], Any]) -> Any:
        """An outermost call of `module`, which is `function`. `enter` runs a function inside the engine."""
        return enter(function)

    def backward_pass(
        self, loss: torch.Tensor, *, has_weight: bool
    ) -> contextlib.AbstractContextManager[Any]:
        """`has_weight` is false where this rank's batch must add nothing, as filler."""
        return contextlib.nullcontext()

    def allows_cache(self, module: nn.Module) -> bool:
        """Whether the `generate` of this transformers model may keep a key-value cache."""
        return True

    def after_update(self) -> None:
        pass

    def buffer_sources(self) -> dict[nn.Module, int]:
        """The rank whose buffers count, for each module where that is not the coordinator."""
        return {}


def placement_of(parameter: torch.Tensor, splits: Iterable[ModelSplit]) -> Placement:
    placement = Placement()
    for split in splits:
        placement = split.place(parameter, placement)
    return placement
