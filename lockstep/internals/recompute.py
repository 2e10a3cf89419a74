"""The private names behind selective activation checkpointing: PyTorch's operators and Inductor, and transformers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.utils.checkpoint import CheckpointPolicy

from lockstep.patches import Hook, Patches


def operator_name(operator: Any) -> str:
    """Without its namespace and overload. Empty for anything else that a graph or a dispatch mode may call."""
    return operator._schema.name.partition("::")[2] if isinstance(operator, torch._ops.OpOverload) else ""


def may_write(operator: Any) -> bool:
    """The schemas of c10d's collectives don't say that they do."""
    return bool(operator_name(operator)) and (operator._schema.is_mutable or operator.namespace == "c10d")


def is_forced_eager() -> bool:
    return torch._dynamo.eval_frame._stance.stance == "force_eager"


@functools.cache
def options_recomputing(is_recomputed: Callable[[fx.Node], bool]) -> dict[str, Any]:
    """For `torch.compile`: the backward graph computes these nodes of the forward graph again."""
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    class MarkRecomputed(CustomGraphPass):
        def __call__(self, graph: fx.Graph) -> None:
            in_backward: set[fx.Node] = set()
            for node in graph.nodes:
                is_tangent = node.op == "placeholder" and node.name.startswith("tangents")
                if is_tangent or not in_backward.isdisjoint(node.all_input_nodes):
                    in_backward.add(node)
                elif node.op == "call_function" and is_recomputed(node):
                    node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
                    node.meta.setdefault("ac_graph_id", 0)

        def uuid(self) -> Any:
            return get_hash_for_files((__file__, is_recomputed.__code__.co_filename))

        def __deepcopy__(self, _: Any) -> Any:
            # Dynamo shares compiled code between blocks only while their options compare equal.
            return self

    return {"joint_custom_post_pass": MarkRecomputed()}


def checkpoint_through(model: nn.Module, choose: Callable[..., Any], patches: Patches) -> None:
    """A transformers model's layers call what `choose(layer, checkpoint)` returns in place of `checkpoint`."""
    name = "_gradient_checkpointing_func"
    hooks: dict[nn.Module, Hook] = {}

    def redirect() -> None:
        for layer in model.modules():
            if (own := vars(layer).get(name)) is not None and own is not hooks.get(layer):
                vars(layer)[name] = hooks[layer] = Hook(choose(layer, own), copied_as=own)

    def set_and_redirect(set_checkpointing: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        set_checkpointing(*args, **kwargs)
        redirect()

    for layer in model.modules():
        if name in vars(layer):
            patches.set(layer, name, vars(layer)[name])
    redirect()
    # Trainers switch checkpointing on again, as after generating. Models in the old format have no such function.
    if hooks:
        patches.wrap(model, "_set_gradient_checkpointing", set_and_redirect)
