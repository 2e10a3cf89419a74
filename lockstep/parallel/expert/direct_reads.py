"""Finding a loss that reads the experts' weights itself, as a penalty does. It would see only this rank's experts."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from lockstep.errors import LockstepError

# In an autograd node's metadata: true for a weight, and false for the results of the experts' own pass.
IS_WEIGHT = "lockstep_is_expert_weight"


def mark(results: torch.Tensor, weights: Iterable[torch.Tensor]) -> None:
    if not results.requires_grad:
        return
    for tensor in (results, *weights):
        if tensor.requires_grad:
            node: Any = get_gradient_edge(tensor).node
            node.metadata[IS_WEIGHT] = tensor is not results


def refuse(loss: torch.Tensor) -> None:
    pending: list[Any] = [loss.grad_fn]
    seen = {None}
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if (is_weight := node.metadata.get(IS_WEIGHT)) is None:
            pending += [child for child, _ in node.next_functions]
        elif is_weight:
            raise LockstepError(
                "The loss reads the weights of experts directly, and under expert parallelism each rank has only its "
                "own. Leave them out of that term and use the optimizer's weight decay, or leave out "
                "expert_parallel_size."
            )
