"""What a stage computes with in place of the other stages' results.

Every stage runs the model's own `forward`, for the masks and positions that its blocks need. What it has not been
sent is NaN, as the other stages' weights are, and tells when its values would matter.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lockstep.errors import LockstepError
from lockstep.internals.torch import VIEW_BASE, outside_subclasses
from lockstep.pytree import replace_tensors, tensors_in

# A call of a module: its name, and how often it has been called before in this pass. Or a weight's name, and WEIGHT.
Source = tuple[str, int]
WEIGHT = -1
# Told the sources of what an operation reads, and whether a NaN would be lost in its result. It may end the pass.
Reader = Callable[[frozenset[Source], bool], None]

HOST_READS = frozenset(
    {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
    | {f"__{name}__" for name in ("array", "bool", "complex", "contains", "float", "index", "int")}
)
# These take only a shape, type or device from all arguments but the first.
CONVERSIONS = frozenset({"to", "type_as", "expand_as", "reshape_as", "view_as"})
# Attributes that hold tensors, and that autograd and torch.compile look at.
BOOKKEEPING = frozenset({VIEW_BASE, "grad"})
PLACEMENT = (
    "Layers that are registered before the blocks run on the first stage, and those after them on the last. "
    "Register a layer in the order in which it runs, call it and don't read its weights, or leave out "
    "pipeline_parallel_size."
)


def refuse_gradient(what: str, *_: object) -> NoReturn:
    raise LockstepError(
        f"This stage's result depends on {what}, which another stage of the pipeline holds. {PLACEMENT}"
    )


class Placeholder(torch.Tensor):
    """It has the layout of another stage's result. Whatever is computed from it is a placeholder too."""

    sources: frozenset[Source] = frozenset()
    reader: Reader

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        is_factory = name.startswith("new_") or name.endswith("_like")
        given = list(tensors_in(args[:1] if name in CONVERSIONS else (args[is_factory:], kwargs)))
        read = [tensor for tensor in given if isinstance(tensor, Placeholder)]
        with outside_subclasses():
            if not read or getattr(getattr(function, "__self__", None), "__name__", "") in BOOKKEEPING:
                return function(*args, **kwargs)
            sources, reader = frozenset().union(*(tensor.sources for tensor in read)), read[0].reader
            if name in HOST_READS or name == "multinomial":
                reader(sources, True)
            result = function(*args, **kwargs)
            written = list(tensors_in(args[0] if name == "__setitem__" else result))
            old = [tensor for tensor in written if any(tensor is each for each in given)]
            if written:
                is_discrete = not all(t.is_floating_point() or t.is_complex() for t in written)
                reader(sources, is_discrete or not all(isinstance(tensor, Placeholder) for tensor in old))
            for tensor in old:
                if isinstance(tensor, Placeholder):
                    tensor.sources = sources
            return result if old else mark(result, sources, reader)


def mark(value: Any, sources: frozenset[Source], reader: Reader) -> Any:
    """`value` with a placeholder for each of its tensors."""

    def placeholder(tensor: torch.Tensor) -> torch.Tensor:
        marked: Any = tensor.as_subclass(Placeholder)
        marked.sources, marked.reader = sources, reader
        return marked

    with outside_subclasses():
        return replace_tensors(placeholder, value)


def require_values(value: Any) -> None:
    """For a result that leaves the model as it is."""
    if found := [tensor for tensor in tensors_in(value) if isinstance(tensor, Placeholder)]:
        found[0].reader(frozenset().union(*(tensor.sources for tensor in found)), True)


class _Unknown(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, shape: tuple[int, ...], what: str) -> torch.Tensor:
        ctx.what = what
        return anchor.new_full(shape, math.nan)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> NoReturn:
        refuse_gradient(ctx.what)


def unknown(shape: tuple[int, ...], dtype: torch.dtype, device: Any, what: str) -> torch.Tensor:
    """Its refusal of a gradient stops what gets past `Placeholder`, as a compiled kernel may."""
    if not dtype.is_floating_point:
        return torch.zeros(shape, dtype=dtype, device=device)
    return _Unknown.apply(torch.empty(0, dtype=dtype, device=device, requires_grad=True), shape, what)


class _WithoutLookups(TorchFunctionMode):
    """A lookup would first give the absent table memory."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.embedding:
            return function(*args, **kwargs or {})
        ids, table = args[:2]
        return unknown((*ids.shape, table.shape[1]), table.dtype, table.device, "an embedding")


@torch.compiler.disable
def absent_embedding(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _WithoutLookups():
        return forward(*args, **kwargs)
