"""A column-wise layer that all-reduces its input's gradient while it computes its weight's, as in Megatron.

This is for eager mode. Compiled blocks get the same from Inductor: see `transforms/compile.py`.
"""

from typing import Any

import torch

from lockstep.models import linear
from lockstep.ranks.functional import all_reduce, all_reduce_grad
from lockstep.ranks.mesh import MeshDim


def first_column(
    layer: linear.LinearProducts, x: torch.Tensor, dim: MeshDim
) -> tuple[torch.Tensor, torch.Tensor]:
    """The layer's output, and `x` for further column-wise layers, whose gradients then join the same all-reduce."""
    return _FirstColumn.apply(*layer.operands(x), dim)


class _FirstColumn(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any, product: Any, dim: MeshDim
    ) -> Any:
        ctx.dim = dim
        ctx.set_materialize_grads(False)
        return linear.forward_pass(ctx, x, weight, bias, product), x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Any, of_others: Any) -> Any:
        if gradient is None:
            return None if of_others is None else all_reduce(of_others, ctx.dim), None, None, None, None
        x, weight = ctx.saved_tensors
        term = linear.input_gradient(ctx, gradient, weight)
        if of_others is not None:
            term += of_others
        if torch.is_grad_enabled():
            # This pass is to be differentiated, and the weight's gradient is a use of `x` that differs by rank.
            x = None if x is None else all_reduce_grad(x, ctx.dim)
            return all_reduce(term, ctx.dim), *linear.parameter_gradients(ctx, gradient, x), None, None
        wait = ctx.dim.start_all_reduce(term)
        of_weight, of_bias = linear.parameter_gradients(ctx, gradient, x)
        wait()
        return term, of_weight, of_bias, None, None
