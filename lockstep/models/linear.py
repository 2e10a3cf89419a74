"""A linear layer as its three matrix products, which fp8 replaces and tensor parallelism puts a collective between."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from lockstep.patches import PatchedMethod

# Takes two matrices, and whether this is the forward pass.
Product = Callable[[torch.Tensor, torch.Tensor, bool], torch.Tensor]


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's linear layers."""
    return any(kind.__name__ == "Conv1D" for kind in type(module).__mro__)


def is_plain_linear(module: nn.Module) -> bool:
    """By its class."""
    return type(module).forward is nn.Linear.forward or type(module).__name__ == "Conv1D"


class LinearProducts:
    """It stands for the layer's `forward`. `product` replaces PyTorch's own where autocast is on."""

    def __init__(self, module: nn.Module, product: Product | None = None) -> None:
        self._module: Any = module
        self._product = product
        self._is_transposed = is_transposed(module)

    @classmethod
    def of(cls, module: nn.Module) -> "LinearProducts | None":
        """None for a layer that computes in a way of its own."""
        forward = module.forward
        # A copy of a prepared model has its class's own method as an attribute.
        if getattr(forward, "__func__", None) is type(module).forward:
            return cls(module) if is_plain_linear(module) else None
        function = forward.function if isinstance(forward, PatchedMethod) else None
        return function if isinstance(function, cls) else None

    def __call__(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> torch.Tensor:
        (x,) = (*args, *kwargs.values())
        x, weight, bias, product = self.operands(x)
        return _Linear.apply(x, weight, bias, product) if product else F.linear(x, weight, bias)

    def operands(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, Any, Product | None]:
        """The input, the weight as `nn.Linear` has it and the bias, cast as autocast would, and their product."""
        weight, bias, device = self._module.weight, self._module.bias, x.device.type
        weight = weight.t() if self._is_transposed else weight
        if not torch.is_autocast_enabled(device) or weight.dtype == torch.float64:
            return x, weight, bias, None
        dtype = torch.get_autocast_dtype(device)
        bias = None if bias is None else bias.to(dtype)
        return x.to(dtype), weight.to(dtype), bias, self._product if x.numel() else None


def forward_pass(
    ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, product: Product | None
) -> torch.Tensor:
    """For an autograd Function whose first arguments are these."""
    ctx.product = product
    ctx.save_for_backward(x if weight.requires_grad else None, weight)
    if product is None:
        output = F.linear(x, weight, bias)
    else:
        output = product(_rows(x), weight.t(), True).view(*x.shape[:-1], len(weight))
        output = output if bias is None else output + bias
    # A view that a Function returns can't be changed in place.
    return output if torch.compiler.is_compiling() else output.detach()


def input_gradient(ctx: Any, gradient: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return _multiply(ctx, _rows(gradient), weight).view(*gradient.shape[:-1], weight.shape[1])


def parameter_gradients(ctx: Any, gradient: torch.Tensor, x: Any) -> tuple[Any, Any]:
    rows = _rows(gradient)
    return (
        _multiply(ctx, rows.t(), _rows(x)) if ctx.needs_input_grad[1] else None,
        rows.sum(0) if ctx.needs_input_grad[2] else None,
    )


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.unsqueeze(0).flatten(0, -2)


def _multiply(ctx: Any, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    # Only PyTorch's own product can be differentiated again.
    return left @ right if ctx.product is None or torch.is_grad_enabled() else ctx.product(left, right, False)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any, product: Product) -> torch.Tensor:
        return forward_pass(ctx, x, weight, bias, product)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        x, weight = ctx.saved_tensors
        of_input = input_gradient(ctx, gradient, weight) if ctx.needs_input_grad[0] else None
        return of_input, *parameter_gradients(ctx, gradient, x), None
