"""`clip_grad_norm_` and `clip_grad_value_` on gradients that may be sharded and scaled."""

import math
from collections.abc import Mapping

import torch

from lockstep.models.parameters import ParamInfo
from lockstep.ranks.communicator import Communicator
from lockstep.strategies.training.step import StepState

Chosen = Mapping[StepState, set[ParamInfo]]


def clip_by_norm(comm: Communicator, chosen: Chosen, limit: float, order: float) -> torch.Tensor:
    """Returns the norm before clipping. Collective."""
    total, gradients = torch.zeros((), dtype=torch.float64, device=comm.device), []
    for update, params in chosen.items():
        shards, unscale = update.reduced("clip_grad_norm_", params)
        gradients += [gradient for gradient, _ in shards]
        alike: dict[tuple[int, torch.device], list[torch.Tensor]] = {}
        for gradient, replicas in shards:
            if gradient.numel():
                alike.setdefault((replicas, gradient.device), []).append(gradient)
        for (replicas, _), tensors in alike.items():
            norm = torch.nn.utils.get_total_norm(tensors, order).to(total) * unscale
            total = torch.maximum(total, norm) if order == math.inf else total + norm**order / replicas
    comm.allreduce_(total, "max" if order == math.inf else "sum")
    norm = total if order == math.inf else total ** (1 / order)
    # A gradient that is not finite stays so, and the step is skipped.
    if (factor := limit / (float(norm) + 1e-6)) < 1 and factor:
        for gradient in gradients:
            gradient.mul_(factor)
    return norm.float()


def clip_by_value(chosen: Chosen, limit: float) -> None:
    """Collective."""
    for update, params in chosen.items():
        shards, unscale = update.reduced("clip_grad_value_", params)
        for gradient, _ in shards:
            # An overflow must still be seen by the step.
            gradient.copy_(
                torch.where(gradient.isfinite(), gradient.clamp(-limit / unscale, limit / unscale), gradient)
            )
