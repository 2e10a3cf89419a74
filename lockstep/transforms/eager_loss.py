"""A backend for `torch.compile` that leaves a model's own loss to eager mode, where its graph shows its divisor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.fx.passes.split_module import split_module
from torch.nn import functional as F

from lockstep.internals.torch import compile_with_inductor

LOSSES = (F.cross_entropy, F.nll_loss)


def compile_up_to_the_loss(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    nodes = list(module.graph.nodes)
    first = next((index for index, node in enumerate(nodes) if _is_loss(node, module)), None)
    if first is None:
        # After a graph break, a loss may come in from before.
        has_loss = any(torch.is_tensor(each) and each.grad_fn and not each.ndim for each in inputs)
        return module.forward if has_loss else compile_with_inductor(module, inputs)
    eager = set(nodes[first:])
    parts = split_module(module, module, lambda node: int(node in eager), keep_original_order=True)
    if (head := getattr(parts, "submod_0", None)) is not None:
        head.forward = _compiled(head)
    return parts.forward


def _compiled(module: fx.GraphModule) -> Callable[..., Any]:
    """torch 2.11 skips the code that FX generates, unless other code calls it."""

    def call(*args: Any) -> Any:
        return type(module).forward(module, *args)

    # Dynamo keeps its graphs, and counts them against its limit, for each code object.
    call.__code__ = call.__code__.replace()
    return torch.compile(call)


def _is_loss(node: fx.Node, module: fx.GraphModule) -> bool:
    if node.op == "call_module":
        return isinstance(module.get_submodule(str(node.target)), nn.CrossEntropyLoss | nn.NLLLoss)
    return node.target in LOSSES
