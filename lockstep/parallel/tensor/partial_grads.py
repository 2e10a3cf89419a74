"""Finding what a plan leaves out: replicated tensors that enter a split region, such as an activation's weights.

Each rank would get only its own slice's term of their gradients. The autograd graph shows them all, so it is
walked from each row-wise layer's input down to the column-wise layers' outputs. It also shows slices that leave a
region without a row-wise layer.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from lockstep.errors import LockstepError
from lockstep.parallel.splits import LAYER_WEIGHTS
from lockstep.ranks.functional import all_reduce
from lockstep.ranks.mesh import MeshDim

# In a node's metadata: whether its gradient differs between the ranks.
IS_SPLIT = "lockstep_is_split"


class PartialGradTracker:
    def __init__(self, dim: MeshDim) -> None:
        self._dim = dim
        # Off once the model is compiled, since one node then stands for a whole graph.
        self.are_watched = True
        self.has_found_entries = False

    def mark(self, tensor: torch.Tensor, *, is_split: bool) -> torch.Tensor:
        if self.are_watched and tensor.grad_fn is not None:
            node: Any = tensor.grad_fn
            node.metadata[IS_SPLIT] = is_split
        return tensor

    def mark_weights(self, weights: Iterable[torch.Tensor]) -> None:
        """A layer's own use of them lies below its output's mark, so a walk that gets here has found another."""
        if not (self.are_watched and torch.is_grad_enabled()):
            return
        for weight in weights:
            if weight.requires_grad:
                get_gradient_edge(weight).node.metadata[IS_SPLIT] = True  # type: ignore[index]

    def sum_entries(self, tensor: torch.Tensor, name: str) -> None:
        """All-reduce the gradient of each replicated tensor from which the split `tensor` was computed."""
        if self.are_watched and tensor.grad_fn is not None and not self._is_split(tensor.grad_fn):
            raise LockstepError(
                f"The tp_plan has {name} as 'rowwise', but its input does not come from a 'colwise' layer. For an "
                "input that all ranks hold in full, use 'rowwise_split_input'."
            )

    def require_replicated(self, tensor: torch.Tensor, what: str) -> None:
        if self.are_watched and tensor.grad_fn is not None and self._is_split(tensor.grad_fn):
            raise LockstepError(
                f"Under tensor parallelism, {what} depends on a tensor of which each rank has only a slice: a split "
                "weight that is read directly, or a 'colwise' layer's output that no 'rowwise' layer has joined. "
                "Leave those layers out of the tp_plan. An output is also replicated with 'colwise_gather_output', and "
                "'rowwise_split_input' for the layer after it."
            )

    def _is_split(self, root: Any) -> bool:
        """Also hooks each node at which a replicated tensor meets a split one."""
        pending = [root]
        while pending:
            node = pending[-1]
            if IS_SPLIT in node.metadata:
                pending.pop()
                continue
            edges = node.next_functions[: -node.metadata.get(LAYER_WEIGHTS, 0) or None]
            inputs = {slot: child for slot, (child, _) in enumerate(edges) if child is not None}
            if unknown := [child for child in inputs.values() if IS_SPLIT not in child.metadata]:
                pending += unknown
                continue
            entries = [slot for slot, child in inputs.items() if not child.metadata[IS_SPLIT]]
            node.metadata[IS_SPLIT] = len(entries) < len(inputs)
            if entries and node.metadata[IS_SPLIT]:
                self.has_found_entries = True
                node.register_hook(functools.partial(self._sum, entries))
        return root.metadata[IS_SPLIT]

    def _sum(self, slots: list[int], gradients: tuple[Any, ...], _: object) -> tuple[Any, ...]:
        return tuple(
            all_reduce(gradient, self._dim) if slot in slots and gradient is not None else gradient
            for slot, gradient in enumerate(gradients)
        )
