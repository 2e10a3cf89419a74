"""One model along the mesh's `expert` dimension."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lockstep.config.parallel_sizes import sizes_dividing
from lockstep.errors import ConfigError
from lockstep.parallel.expert import direct_reads
from lockstep.parallel.expert.dispatch import Dispatcher
from lockstep.parallel.splits import ModelSplit, Placement, box_along
from lockstep.patches import Patches, patched
from lockstep.ranks.mesh import ParallelMesh


def is_stack_of_experts(module: nn.Module) -> bool:
    """As transformers has them: `forward(hidden, chosen, weights)`, and weights that begin with the expert's number."""
    count, parameters = getattr(module, "num_experts", None), list(module.parameters())
    return (
        any(parameter.ndim == 3 for parameter in module.parameters(recurse=False))
        and all(parameter.shape[:1] == (count,) for parameter in parameters)
        and len(inspect.signature(type(module).forward).parameters) == 4
    )


class ExpertSplit(ModelSplit):
    joins_every_pass = True

    def __init__(
        self, model: nn.Module, mesh: ParallelMesh, *, dispatcher: type[Dispatcher] = Dispatcher
    ) -> None:
        self._mesh, self._dispatcher = mesh, dispatcher
        self._has_weight = True
        stacks: dict[str, Any] = {n: m for n, m in model.named_modules() if is_stack_of_experts(m)}
        self._stacks = list(stacks.values())
        self._ids = {id(parameter) for stack in self._stacks for parameter in stack.parameters()}
        if not stacks:
            raise ConfigError(
                f"{type(model).__name__} has no experts that expert_parallel_size could spread: no module with "
                "`num_experts`, weights stacked along their first dimension, and a forward(hidden, chosen_experts, "
                "their_weights). Leave the option out."
            )
        if adapted := [name for name in stacks if name.endswith(".base_layer")]:
            raise ConfigError(
                f"Expert parallelism can't spread experts that have adapters, as {adapted[0]} has. Adapt the other "
                "layers only, or leave out expert_parallel_size."
            )
        counts = {stack.num_experts for stack in self._stacks}
        if odd := [count for count in counts if count % mesh.expert.size]:
            raise ConfigError(
                f"expert_parallel_size={mesh.expert.size} does not divide the {odd[0]} experts of a layer. On these "
                f"ranks, this model takes a size of {sizes_dividing(mesh.gradient.size, *counts)}."
            )

    def place(self, parameter: torch.Tensor, placement: Placement) -> Placement:
        if id(parameter) not in self._ids:
            return placement
        box = box_along(tuple(parameter.shape), 0, self._mesh.expert.rank, self._mesh.expert.size)
        return dataclasses.replace(
            placement, box=box, holders=self._mesh.expert_replicate.comm, serves_other_ranks=True
        )

    def apply(self, model: nn.Module, patches: Patches) -> None:
        for number, stack in enumerate(self._stacks):
            dispatcher = self._dispatcher(stack, number, self._mesh.expert, lambda: self._has_weight)
            # The lengths of the all-to-alls differ in every pass.
            forward = torch.compiler.disable(dispatcher.forward)
            signature = inspect.signature(type(stack).forward)
            patches.replace(stack, "forward", functools.partial(_in_order, forward, signature))

    def backward_pass(
        self, loss: torch.Tensor, *, has_weight: bool
    ) -> contextlib.AbstractContextManager[Any]:
        direct_reads.refuse(loss)
        return patched(self, "_has_weight", has_weight)


def _in_order(forward: Callable[..., Any], signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*(signature.bind(None, *args, **kwargs).args[1:] if kwargs else args))
