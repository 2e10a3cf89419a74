"""A split weight, for code that reads it without calling its layer, as a chunked loss reads the output layer's."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lockstep.internals.torch import own_parameters
from lockstep.parallel.tensor.partial_grads import PartialGradTracker
from lockstep.parallel.tensor.plans import Layer
from lockstep.patches import patched
from lockstep.ranks.functional import all_gather
from lockstep.ranks.mesh import MeshDim
from lockstep.shards import split_sizes


class GatherOnRead:
    """While `active`, each read of a split parameter is a differentiable all-gather, outside the layer's forward."""

    def __init__(self, layer: Layer, tracker: PartialGradTracker, dim: MeshDim) -> None:
        self._module, self._tracker, self._dim = layer.module, tracker, dim
        self._sizes = split_sizes(layer.width, dim.size)
        self._plain = type(layer.module)
        # A property, and no lazy tensor: an autograd Function would take that as it is, and lose its gradient.
        reads = {
            key: property(functools.partial(self._gather, key, axis)) for key, axis in layer.dims.items()
        }
        self._reading = type(self._plain.__name__, (self._plain,), reads)

    def active(self) -> contextlib.AbstractContextManager[None]:
        return patched(self._module, "__class__", self._reading)

    def own_forward(self, forward: Callable[[torch.Tensor], Any], x: torch.Tensor) -> Any:
        with patched(self._module, "__class__", self._plain):
            return forward(x)

    def _gather(self, key: str, axis: int, module: nn.Module) -> torch.Tensor:
        full = all_gather(own_parameters(module)[key], self._dim, axis, self._sizes)
        return self._tracker.mark(full, is_split=False)
