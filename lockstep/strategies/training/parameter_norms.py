"""`strategy.norms`: the norm of each parameter's weights and gradient, from the shards that the ranks hold."""

import math
from typing import NamedTuple

import torch

from lockstep.internals.tensor_data import raw_data
from lockstep.strategies.training.model import PreparedModel
from lockstep.strategies.training.step import StepState


class Norms(NamedTuple):
    """One parameter's Euclidean norms. They are equal on all ranks, and reading them is not collective.

    Attributes:
        weight: That of its master weights.
        gradient: That of its reduced and unscaled gradient so far, or None where plain PyTorch would have none.
    """

    weight: float
    gradient: float | None


def parameter_norms(model: PreparedModel, update: StepState | None) -> dict[str, Norms]:
    """Quantized weights are left out. Collective."""
    comm, masters = model.mesh.comm, model.engine.masters
    model.guard.pass_on_writes()
    gradients = update.shards_for_norms("norms") if update and update.has_gradients else {}
    if not gradients:
        comm.roll_call("norms")
    params = [
        info for info in model.params if info.master_dtype.is_floating_point or info.master_dtype.is_complex
    ]
    # For each parameter: its shards of the weights and of the gradient, and what their squares count for here.
    shards, factors = [], []
    with model.unguarded(), torch.no_grad():
        for info in params:
            gradient, unscale, _ = gradients.get(info, (None, 0.0, False))
            shards += [raw_data(masters[info].data), gradient]
            factors += [1 / masters[info].replicas, unscale**2 / masters[info].replicas]
        squares = _norms(shards, comm.device).square() * torch.tensor(factors, dtype=torch.float64).to(
            comm.device
        )
        are_used = [info in gradients and gradients[info][2] for info in params]
        sums = torch.cat([squares, squares.new_tensor(are_used)])
        comm.allreduce_(sums)
    values = sums.tolist()
    found = zip(params, values[: len(shards) : 2], values[1::2], values[len(shards) :], strict=False)
    return {
        info.name: Norms(math.sqrt(weight), math.sqrt(gradient) if is_used else None)
        for info, weight, gradient, is_used in found
    }


def _norms(shards: list[torch.Tensor | None], device: torch.device) -> torch.Tensor:
    zero = torch.zeros((), dtype=torch.float64, device=device)

    def norm(shard: torch.Tensor | None) -> torch.Tensor:
        if shard is None or not shard.numel():
            return zero
        values = shard.coalesce().values() if shard.is_sparse else shard
        wide = torch.promote_types(values.dtype, torch.float32)
        return torch.linalg.vector_norm(values, dtype=wide).to(device, torch.float64, non_blocking=True)

    return torch.stack(list(map(norm, shards))) if shards else zero.new_empty(0)
