"""What a stage computes with in place of the other stages' results.

Every stage runs the model's own `forward`, for the masks and positions that its blocks need. What it can't know is
NaN and refuses a gradient, so a model that depends on it fails loudly.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lockstep.errors import LockstepError, warn

HANDED_ON = (
    "Only a block's output is handed on: layers that are registered before the blocks run on the first stage, and "
    "those after them on the last. Have each block return all that later ones need, or leave out "
    "pipeline_parallel_size."
)


def refuse_gradient(what: str, *_: object) -> NoReturn:
    raise LockstepError(
        f"This stage's result depends on {what}, which another stage of the pipeline holds. {HANDED_ON}"
    )


def warn_of_unknown(outputs: list[torch.Tensor]) -> None:
    """Without gradients, only the values show a stand-in. A scalar may be the loss of a batch with no labels."""
    if any(each.ndim and each.isnan().any() for each in outputs):
        warn(
            "The model's output has NaN. Unless it has that in one process too, a stage of the pipeline depends on "
            f"a result that another holds. {HANDED_ON}"
        )


class _Unknown(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, shape: tuple[int, ...], what: str) -> torch.Tensor:
        ctx.what = what
        return anchor.new_full(shape, math.nan)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> NoReturn:
        refuse_gradient(ctx.what)


def unknown(like: torch.Tensor, what: str, shape: tuple[int, ...] | None = None) -> torch.Tensor:
    if not like.is_floating_point():
        return like
    return _Unknown.apply(like.new_empty(0).requires_grad_(), like.shape if shape is None else shape, what)


class _WithoutLookups(TorchFunctionMode):
    """A lookup would first give the absent table memory."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.embedding:
            return function(*args, **kwargs or {})
        ids, table = args[:2]
        return unknown(table, "an embedding", (*ids.shape, table.shape[1]))


@torch.compiler.disable
def absent_embedding(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _WithoutLookups():
        return forward(*args, **kwargs)
