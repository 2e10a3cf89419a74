"""The differentiable collectives at the borders of a split region. Outside one, all ranks compute the same."""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional as F

from lockstep.parallel.splits import box_along
from lockstep.ranks.mesh import MeshDim


def summed(tensor: torch.Tensor, dim: MeshDim) -> torch.Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=dim.group)
    return total


def _span(width: int, rank: int, dim: MeshDim) -> tuple[int, int]:
    return box_along((width,), 0, rank, dim.size)[0]


class CopyToTensorParallel(torch.autograd.Function):
    """Each rank uses a replicated tensor for its own slice, so the gradients are terms of a sum."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, dim: MeshDim) -> torch.Tensor:
        ctx.dim = dim
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return AllReduce.apply(gradient, ctx.dim), None


class AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: torch.Tensor, dim: MeshDim) -> torch.Tensor:
        ctx.dim = dim
        return summed(term, dim)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return CopyToTensorParallel.apply(gradient, ctx.dim), None


class AllGather(torch.autograd.Function):
    """Along the last dimension, whose whole length is `width`."""

    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, width: int, dim: MeshDim) -> torch.Tensor:
        ctx.dim = dim
        missing = -(-width // dim.size) - own.shape[-1]
        padded = (F.pad(own, (0, missing)) if missing else own).contiguous()
        slices = [torch.empty_like(padded) for _ in range(dim.size)]
        dist.all_gather(slices, padded, group=dim.group)
        return torch.cat([each[..., : _span(width, rank, dim)[1]] for rank, each in enumerate(slices)], -1)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return Scatter.apply(gradient, ctx.dim), None, None


class Scatter(torch.autograd.Function):
    """This rank's slice of a replicated tensor's last dimension."""

    @staticmethod
    def forward(ctx: Any, full: torch.Tensor, dim: MeshDim) -> torch.Tensor:
        ctx.dim, ctx.width = dim, full.shape[-1]
        return full.narrow(-1, *_span(full.shape[-1], dim.rank, dim)).contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return AllGather.apply(gradient, ctx.width, ctx.dim), None
