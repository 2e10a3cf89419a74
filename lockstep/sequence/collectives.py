"""Differentiable collectives over the ranks that share a sequence."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lockstep.sequence.group import SequenceGroup

CALL = "an exchange between the ranks that share a sequence"


class Division(NamedTuple):
    """A dimension, and each rank's part of it."""

    dim: int
    sizes: Sequence[int]


def redivide(tensor: torch.Tensor, group: SequenceGroup, *, old: Division, new: Division) -> torch.Tensor:
    """This rank's part under `new`, from every rank's part under `old`."""
    return _Redivide.apply(tensor, group, old, new)


def join(tensor: torch.Tensor, group: SequenceGroup, lengths: Sequence[int], dim: int = 1) -> torch.Tensor:
    copies = tensor.expand(group.size, *tensor.shape)
    old, new = Division(dim % tensor.ndim + 1, lengths), Division(0, [1] * group.size)
    return redivide(copies, group, old=old, new=new).squeeze(0)


def add_up(tensor: torch.Tensor, group: SequenceGroup) -> torch.Tensor:
    return _AddUp.apply(tensor, group)


class _Redivide(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: SequenceGroup, old: Division, new: Division) -> Any:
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
        with group.team.inside(CALL):
            dist.all_to_all_single(received, sent, sizes, sent_sizes, group=group.group_for(sent))
        parts = [flat.view(shape) for flat, shape in zip(received.split(sizes), shapes, strict=True)]
        # Autocast has a rule for `cat`, which refuses the other half type.
        with torch.autocast(tensor.device.type, enabled=False):
            return torch.cat(parts, old.dim)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _Redivide.apply(gradient, *ctx.arguments), None, None, None


class _AddUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: SequenceGroup) -> torch.Tensor:
        ctx.group = group
        result = tensor.clone(memory_format=torch.contiguous_format)
        with group.team.inside(CALL):
            dist.all_reduce(result, group=group.group_for(result))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _AddUp.apply(gradient, ctx.group), None
