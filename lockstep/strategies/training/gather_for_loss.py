"""`gather_for_loss`: a differentiable all-gather over data-parallel ranks.

Its gradient is a sum over ranks. Unlike in `ranks/functional.py`, that all-reduce comes before the backward pass
proper, so that it never falls between an engine's collectives at different points on different ranks.
"""

import dataclasses
from typing import Any

import torch

from lockstep.data.context import DataContext
from lockstep.errors import ConfigError, LockstepError


@dataclasses.dataclass(eq=False)
class JoinedRows:
    """One result of `gather_for_loss` that a backward pass may come to."""

    output: torch.Tensor
    own: "OwnRows"


@dataclasses.dataclass
class OwnRows:
    rows: slice | None
    gradient: torch.Tensor | None = None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: OwnRows, mine: torch.Tensor, joined: torch.Tensor) -> torch.Tensor:
        ctx.own, ctx.shape = own, mine.shape
        return joined.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if ctx.own.gradient is None:
            raise LockstepError(
                "The gradient of gather_for_loss needs all ranks. Pass the loss to strategy.backward before the "
                "next step, and with retain_graph=True if it will be used again."
            )
        # Filler still goes through its backward pass, where the engines' collectives are.
        own = gradient.new_zeros(ctx.shape) if ctx.own.rows is None else ctx.own.gradient[ctx.own.rows]
        return None, own.view(ctx.shape), None


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mine: torch.Tensor, gathered: list[torch.Tensor]) -> Any:
        return tuple(tensor.detach() for tensor in gathered)

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> Any:
        raise LockstepError(
            "This loss depends on a result of strategy.allgather, which can't pass a gradient back to the ranks that "
            "computed it. Use strategy.gather_for_loss(x), or allgather(x.detach()) where they shouldn't learn from it."
        )


def refusing_gradients(mine: torch.Tensor, gathered: list[torch.Tensor]) -> list[torch.Tensor]:
    """Without this, a loss on `gathered` would silently leave what computed `mine` untrained."""
    return list(_NoGradient.apply(mine, gathered)) if mine.requires_grad else gathered


def join_rows(x: torch.Tensor, context: DataContext, pending: list[JoinedRows]) -> torch.Tensor:
    """Adds its result to `pending` if that has a gradient. Collective."""
    if (info := context.current_batch()[0]) and info.is_regrouped:
        raise ConfigError(
            "A loss on gather_for_loss depends on which rows meet, and accumulate(max_tokens=...) has regrouped "
            "them. Leave max_tokens out."
        )
    comm, mine = context.comm, torch.atleast_1d(x)
    needs_gradient = x.requires_grad and torch.is_grad_enabled()
    flags = comm.roll_call(f"gather_for_loss of {x.device.type} tensors", [needs_gradient])
    everyone = comm.allgather(mine[: 0 if context.is_filler() else None])
    parts = [everyone[ranks[0]] for ranks in context.mesh.ranks_by_batch()]
    if len({(part.shape[1:], part.dtype) for part in parts}) > 1:
        raise ConfigError(
            f"gather_for_loss can't join rows of {[(tuple(part.shape), part.dtype) for part in parts]}. Pad them "
            "to one length."
        )
    joined = torch.cat(parts)
    if not any(flag for (flag,) in flags):
        return joined
    start = sum(len(part) for part in parts[: context.rank])
    # Of the ranks that share a batch, only the first one's loss counts.
    counts = not context.is_filler() and context.mesh.sequence.rank == 0
    own = OwnRows(slice(start, start + len(mine)) if counts else None)
    pending.append(JoinedRows(_Join.apply(own, x, joined.requires_grad_()), own))
    # A change in place must not reach the tensor whose gradient is asked for.
    return pending[-1].output.clone()


def sum_gradients(
    loss: torch.Tensor, seed: torch.Tensor, pending: list[JoinedRows], context: DataContext, *, counts: bool
) -> list[JoinedRows]:
    """Give each result its gradient from all ranks' losses. Returns those that any loss depends on. Collective."""
    reached = []
    # A later result may have been computed from an earlier one.
    for joined in reversed(pending):
        found = None
        if loss.requires_grad:
            (found,) = torch.autograd.grad(loss, joined.output, seed, retain_graph=True, allow_unused=True)
        rows = context.comm.roll_call("backward, through gather_for_loss", [found is not None])
        if any(flag for (flag,) in rows):
            wide = torch.zeros_like(
                joined.output, dtype=torch.promote_types(joined.output.dtype, torch.float32)
            )
            # With a share of 0 the loss may be NaN.
            if found is not None and counts:
                wide += found
            context.comm.allreduce_(wide)
            joined.own.gradient = wide.to(joined.output.dtype)
            reached.append(joined)
    return reached
