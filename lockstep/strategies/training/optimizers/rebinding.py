"""Putting other tensors in the place of an optimizer's parameters."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep.pytree import tensors_in
from lockstep.strategies.training.optimizers.elementwise import class_label, wrapped_optimizers

# How far into an optimizer's attributes to look for parameters.
DEPTH = 4


def placeholder(ndim: int, like: torch.Tensor) -> nn.Parameter:
    """One element, for a parameter that another rank owns. The optimizer may do with it what it likes."""
    return nn.Parameter(torch.ones((1,) * ndim, dtype=like.dtype, device=like.device))


def blank_state(state: dict[str, Any], shape: tuple[int, ...], tensor: torch.Tensor) -> dict[str, Any]:
    """For `tensor`, the like of a parameter's `state`, in which a constructor may have noted how to treat it."""
    alike = {key for key, value in state.items() if type(value) is torch.Tensor and value.shape == shape}
    others = {key: value for key, value in state.items() if key not in alike}
    if any(value.ndim for value in tensors_in(others)):
        return {}
    return copy.deepcopy(others) | {key: torch.zeros_like(tensor, dtype=state[key].dtype) for key in alike}


def rebind(optimizer: Optimizer, replacements: Mapping[int, Any]) -> None:
    """Follow `replacements`, by id, in the optimizer's own lists and tables of parameters or of their ids."""

    def replaced(node: Any, depth: int) -> Any:
        if isinstance(node, torch.Tensor):
            return replacements.get(id(node), node)
        if type(node) is int:
            return id(replacements[node]) if node in replacements else node
        if depth and isinstance(node, dict):
            pairs = [(replaced(key, 0), replaced(value, depth - 1)) for key, value in node.items()]
            node.clear()
            node.update(dict(pairs))
        elif depth and isinstance(node, list):
            node[:] = [replaced(member, depth - 1) for member in node]
        elif depth and type(node) in (tuple, set, frozenset):
            return type(node)(replaced(member, depth - 1) for member in node)
        return node

    for each in wrapped_optimizers(optimizer):
        attributes = vars(each)
        for name in attributes.keys() - {"state"}:
            attributes[name] = replaced(attributes[name], DEPTH)


def keep_bitsandbytes_overrides(optimizer: Any) -> None:
    """It knows by their ids which parameters get 32-bit state, but also by their places in its groups."""
    if class_label(optimizer).startswith("bitsandbytes."):
        optimizer.check_overrides()
        for number, group in enumerate(optimizer.param_groups):
            for place, parameter in enumerate(group["params"]):
                if config := optimizer.mng.pid2config.get(id(parameter)):
                    optimizer.mng.index2config[number, place] = config
