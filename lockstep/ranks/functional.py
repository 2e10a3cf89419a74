"""Differentiable collectives along one dimension of the mesh.

After an all-reduce or an all-gather, all ranks hold the same tensor. Under tensor parallelism they all go on to
compute the same gradient for it. Under sequence parallelism each has only a term of that gradient, which
`partial_grad=True` says, and the backward pass sums the terms.

`torch.compile` traces all of these but the all-to-all. Each can be differentiated again.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F

from lockstep.ranks.mesh import MeshDim
from lockstep.shards import split_sizes


class Split(NamedTuple):
    """A dimension of a tensor, and the length of each rank's part of it."""

    dim: int
    sizes: Sequence[int]


def all_reduce(
    tensor: torch.Tensor, mesh_dim: MeshDim, *, partial_grad: bool = False, overwrite: bool = False
) -> torch.Tensor:
    """The sum of the ranks' tensors. `overwrite` is for a `tensor` that nothing else reads, autograd included."""
    return _AllReduce.apply(tensor, mesh_dim, partial_grad, overwrite)


def all_reduce_grad(tensor: torch.Tensor, mesh_dim: MeshDim) -> torch.Tensor:
    """A replicated `tensor` as it is, for a use that differs between ranks. Its gradient is all-reduced."""
    return _AllReduceGrad.apply(tensor, mesh_dim)


def all_gather(
    tensor: torch.Tensor, mesh_dim: MeshDim, dim: int, sizes: Sequence[int], *, partial_grad: bool = False
) -> torch.Tensor:
    """The ranks' tensors joined along `dim`, in which they have these `sizes`."""
    dim %= tensor.ndim
    if not partial_grad:
        return _AllGather.apply(tensor, mesh_dim, dim, tuple(sizes))
    # The backward pass is then a reduce-scatter: an all-to-all, and a sum over the copies.
    copies, one_each = tensor.expand(mesh_dim.size, *tensor.shape), Split(0, [1] * mesh_dim.size)
    return all_to_all(copies, mesh_dim, scatter=one_each, gather=Split(dim + 1, sizes)).squeeze(0)


def scatter(tensor: torch.Tensor, mesh_dim: MeshDim, dim: int) -> torch.Tensor:
    """This rank's part of a replicated `tensor` along `dim`. Its gradient is all-gathered."""
    return _Scatter.apply(tensor, mesh_dim, dim % tensor.ndim, split_sizes(tensor.shape[dim], mesh_dim.size))


def all_to_all(tensor: torch.Tensor, mesh_dim: MeshDim, *, scatter: Split, gather: Split) -> torch.Tensor:
    """Send each rank its part of `tensor` under `scatter`, and join the parts that arrive under `gather`."""
    return _AllToAll.apply(tensor, mesh_dim, scatter, gather)


def _as_output(tensor: torch.Tensor) -> torch.Tensor:
    """Compiled by torch 2.11, a Function gets a gradient of zero for a tensor that two of its operations returned."""
    return tensor.clone() if torch.compiler.is_compiling() else tensor


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: torch.Tensor, mesh_dim: MeshDim, partial_grad: bool, overwrite: bool
    ) -> Any:
        ctx.mesh_dim, ctx.partial_grad = mesh_dim, partial_grad
        # Inductor finds out by itself where it needs no copy.
        if overwrite and not torch.compiler.is_compiling():
            total = tensor.detach().contiguous()
        else:
            total = tensor.clone(memory_format=torch.contiguous_format)
        mesh_dim.all_reduce_(total)
        return _as_output(total)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if ctx.partial_grad:
            return _AllReduce.apply(gradient, ctx.mesh_dim, True, False), None, None, None
        return _AllReduceGrad.apply(gradient, ctx.mesh_dim), None, None, None


class _AllReduceGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, mesh_dim: MeshDim) -> torch.Tensor:
        ctx.mesh_dim = mesh_dim
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _AllReduce.apply(gradient, ctx.mesh_dim, False, False), None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, mesh_dim: MeshDim, dim: int, sizes: Sequence[int]) -> Any:
        ctx.mesh_dim, ctx.dim, ctx.sizes = mesh_dim, dim, sizes
        if missing := max(sizes) - own.shape[dim]:
            own = F.pad(own, (0, 0) * (own.ndim - 1 - dim) + (0, missing))
        padded = mesh_dim.all_gather(own.contiguous())
        return torch.cat([each.narrow(dim, 0, size) for each, size in zip(padded, sizes, strict=True)], dim)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _Scatter.apply(gradient, ctx.mesh_dim, ctx.dim, ctx.sizes), None, None, None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, full: torch.Tensor, mesh_dim: MeshDim, dim: int, sizes: Sequence[int]) -> Any:
        ctx.mesh_dim, ctx.dim, ctx.sizes = mesh_dim, dim, sizes
        return _as_output(full.narrow(dim, sum(sizes[: mesh_dim.rank]), sizes[mesh_dim.rank]).contiguous())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _AllGather.apply(gradient, ctx.mesh_dim, ctx.dim, ctx.sizes), None, None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, mesh_dim: MeshDim, scatter: Split, gather: Split) -> Any:
        ctx.reverse = mesh_dim, gather, scatter
        parts = tensor.split(list(scatter.sizes), scatter.dim)
        sent_lengths = [part.numel() for part in parts]
        # Along the first dimension, the parts already lie one after the other.
        sent = tensor.new_empty(tensor.numel()) if scatter.dim else tensor.contiguous().view(-1)
        if scatter.dim:
            for place, part in zip(sent.split(sent_lengths), parts, strict=True):
                place.view(part.shape).copy_(part)
        own = parts[mesh_dim.rank].shape
        shapes = [(*own[: gather.dim], size, *own[gather.dim + 1 :]) for size in gather.sizes]
        lengths = [math.prod(shape) for shape in shapes]
        received = mesh_dim.all_to_all(sent, sent_lengths, lengths)
        if not gather.dim:
            return received.view(sum(gather.sizes), *own[1:])
        arrived = [flat.view(shape) for flat, shape in zip(received.split(lengths), shapes, strict=True)]
        # Autocast has a rule for `cat`, which refuses the other half type.
        with torch.autocast(tensor.device.type, enabled=False):
            return torch.cat(arrived, gather.dim)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _AllToAll.apply(gradient, *ctx.reverse), None, None, None
