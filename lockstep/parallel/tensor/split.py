"""One model along the mesh's `tensor` dimension."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from lockstep.errors import warn
from lockstep.internals.torch import is_compiled
from lockstep.parallel.splits import Function, ModelSplit, Placement, box_along
from lockstep.parallel.tensor import plans
from lockstep.parallel.tensor.gather_on_read import GatherOnRead
from lockstep.parallel.tensor.layers import Region, SplitLayer
from lockstep.parallel.tensor.partial_grads import PartialGradTracker
from lockstep.patches import Patches
from lockstep.ranks.agreement import sync_torch_rng_state
from lockstep.ranks.mesh import ParallelMesh


class TensorSplit(ModelSplit):
    def __init__(
        self, model: nn.Module, mesh: ParallelMesh, *, plan: Any, blocks: Sequence[nn.Module], compiles: bool
    ) -> None:
        self._mesh = mesh
        self._layers = plans.find_layers(model, plan, blocks)
        plans.check_sizes(self._layers, mesh.tensor.size, mesh.comm.size // mesh.pipeline.size)
        self._dims = {
            id(getattr(layer.module, key)): dim for layer in self._layers for key, dim in layer.dims.items()
        }
        self._tracker = PartialGradTracker(mesh.tensor)
        self._in_blocks = {module for block in blocks for module in block.modules()}
        self._reads: dict[nn.Module, GatherOnRead] = {}
        self._compiles = compiles or any(map(is_compiled, model.modules()))
        self._has_trained = False

    def place(self, parameter: torch.Tensor, placement: Placement) -> Placement:
        if id(parameter) not in self._dims:
            return placement
        dim = self._mesh.tensor
        box = box_along(tuple(parameter.shape), self._dims[id(parameter)], dim.rank, dim.size)
        return dataclasses.replace(placement, box=box, is_tensor_parallel=True)

    def apply(self, model: nn.Module, patches: Patches) -> None:
        dim = self._mesh.tensor
        by_parent: dict[nn.Module, list[plans.Layer]] = {}
        for layer in self._layers:
            by_parent.setdefault(layer.parent, []).append(layer)
        for parent, layers in by_parent.items():
            region = Region(parent, layers, self._tracker, dim, self._mesh.comm.device)
            for layer in layers:
                forward = getattr(SplitLayer(layer, region, self._tracker, dim), layer.style)
                if layer.style in plans.REPLICATED_ON_BOTH_SIDES and layer.module not in self._in_blocks:
                    # Only now, since an earlier transform may have changed the layer's class.
                    self._reads[layer.module] = reads = GatherOnRead(layer, self._tracker, dim)
                    forward = functools.partial(reads.own_forward, forward)
                patches.replace(layer.module, "forward", functools.partial(_by_position, forward))
            if len(layers) > 1 and type(parent).forward is not nn.Module.forward:
                patches.wrap(parent, "forward", region.forward)

    def call(self, module: nn.Module, function: Function, enter: Callable[[Function], Any]) -> Any:
        sync_torch_rng_state(self._mesh.tensor.comm, f"a call of {type(module).__name__}")
        with self._stance():
            return enter(functools.partial(self._with_gather_on_read, function))

    def _with_gather_on_read(self, function: Function) -> Any:
        with contextlib.ExitStack() as stack:
            for reads in self._reads.values():
                stack.enter_context(reads.active())
            return function()

    def backward_pass(
        self, loss: torch.Tensor, *, has_weight: bool
    ) -> contextlib.AbstractContextManager[Any]:
        self._tracker.require_replicated(loss, "the loss")
        self._has_trained = True
        return self._stance()

    def after_update(self) -> None:
        """A model is compiled once its first update has shown that the plan leaves out no gradient."""
        if self._compiles and self._has_trained:
            self._compiles = False
            self._tracker.are_watched = self._tracker.has_found_entries
            if self._tracker.has_found_entries and self._mesh.comm.rank == 0:
                warn(
                    "This model is not compiled: it uses replicated weights inside split layers, whose gradients "
                    f"only eager mode can sum. Name their modules as {plans.SUMS_GRADIENTS!r} in the tp_plan."
                )

    def _stance(self) -> contextlib.AbstractContextManager[Any]:
        is_eager = self._tracker.are_watched and torch.is_grad_enabled()
        return torch.compiler.set_stance("force_eager") if is_eager else contextlib.nullcontext()


def _by_position(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A layer's one argument may come by name."""
    return forward(*args, **kwargs) if args else forward(*kwargs.values())
