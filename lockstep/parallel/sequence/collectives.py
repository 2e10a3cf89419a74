"""Differentiable collectives over the sequence-parallel group."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lockstep.parallel.sequence.group import SequenceGroup

CALL = "a sequence-parallel collective"


class Split(NamedTuple):
    """A dimension, and each rank's part of it."""

    dim: int
    sizes: Sequence[int]


def all_to_all(tensor: torch.Tensor, group: SequenceGroup, *, old: Split, new: Split) -> torch.Tensor:
    """This rank's part under `new`, from every rank's part under `old`."""
    return _AllToAll.apply(tensor, group, old, new)


def all_gather(
    tensor: torch.Tensor, group: SequenceGroup, lengths: Sequence[int], dim: int = 1
) -> torch.Tensor:
    copies = tensor.expand(group.size, *tensor.shape)
    old, new = Split(dim % tensor.ndim + 1, lengths), Split(0, [1] * group.size)
    return all_to_all(copies, group, old=old, new=new).squeeze(0)


def all_reduce(tensor: torch.Tensor, group: SequenceGroup) -> torch.Tensor:
    return _AllReduce.apply(tensor, group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: SequenceGroup, old: Split, new: Split) -> Any:
        ctx.arguments = group, new, old
        pieces = tensor.split(list(new.sizes), new.dim)
        sent_sizes = [piece.numel() for piece in pieces]
        sent = tensor.new_empty(tensor.numel())
        for place, piece in zip(sent.split(sent_sizes), pieces, strict=True):
            place.view(piece.shape).copy_(piece)
        kept = pieces[group.rank].shape
        shapes = [(*kept[: old.dim], size, *kept[old.dim + 1 :]) for size in old.sizes]
        sizes = [math.prod(shape) for shape in shapes]
        received = tensor.new_empty(sum(sizes))
        with group.comm.inside(CALL):
            dist.all_to_all_single(received, sent, sizes, sent_sizes, group=group.comm.group_for(sent))
        parts = [flat.view(shape) for flat, shape in zip(received.split(sizes), shapes, strict=True)]
        # Autocast has a rule for `cat`, which refuses the other half type.
        with torch.autocast(tensor.device.type, enabled=False):
            return torch.cat(parts, old.dim)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _AllToAll.apply(gradient, *ctx.arguments), None, None, None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: SequenceGroup) -> torch.Tensor:
        ctx.group = group
        result = tensor.clone(memory_format=torch.contiguous_format)
        with group.comm.inside(CALL):
            dist.all_reduce(result, group=group.comm.group_for(result))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _AllReduce.apply(gradient, ctx.group), None
