"""A split weight, for code that reads it without calling its layer, as a chunked loss reads the output layer's."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lockstep.internals.torch import own_parameters
from lockstep.parallel.tensor.collectives import AllGather
from lockstep.parallel.tensor.partial_grads import PartialGradTracker
from lockstep.parallel.tensor.plans import Layer
from lockstep.patches import patched
from lockstep.ranks.mesh import MeshDim


class GatherOnRead:
    """While `active`, each read of a split parameter is a differentiable all-gather, except in the layer's own pass."""

    def __init__(self, layer: Layer, tracker: PartialGradTracker, dim: MeshDim) -> None:
        self._module, self._width, self._tracker, self._dim = layer.module, layer.width, tracker, dim
        self._plain = type(layer.module)
        # A property, and no lazy tensor: an autograd Function would take that as it is, and lose its gradient.
        reads = {key: property(functools.partial(self._full, key, axis)) for key, axis in layer.dims.items()}
        self._reading = type(self._plain.__name__, (self._plain,), reads)

    def active(self) -> contextlib.AbstractContextManager[None]:
        return patched(self._module, "__class__", self._reading)

    def own_pass(self, forward: Callable[[torch.Tensor], Any], x: torch.Tensor) -> Any:
        with patched(self._module, "__class__", self._plain):
            return forward(x)

    def _full(self, key: str, axis: int, module: nn.Module) -> torch.Tensor:
        own = own_parameters(module)[key].movedim(axis, -1)
        full = self._tracker.mark(AllGather.apply(own, self._width, self._dim), is_split=False)
        return full.movedim(-1, axis).contiguous()
