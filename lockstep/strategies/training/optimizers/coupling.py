"""Whether an optimizer's update of one parameter depends on the others, which decides who may own them."""

import collections
import contextlib
import copy
import enum
from collections.abc import Container
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep.internals.torch import is_hook_table
from lockstep.ranks.agreement import are_alike
from lockstep.rng import ForkedRng
from lockstep.strategies.training.optimizers.elementwise import class_label, wrapped_optimizers
from lockstep.strategies.training.optimizers.rebinding import blank_state, placeholder, rebind

# All optimizers of these packages treat each parameter on its own. torchao's would take a minute to try.
SEPARATE = ("torch.", "torchao.", "bitsandbytes.", "transformers.")
TRIAL_SHAPE = (24, 16)
# Enough to get past the first steps of RAdam, and to Lookahead's first slow one.
TRIAL_STEPS = 7


class Coupling(enum.IntEnum):
    NONE = 0
    # It needs each other gradient's norm, as timm's LAMB does to clip, or at least that there is one.
    GRADIENT_NORMS = 1
    # It needs more, as Prodigy does.
    ALL = 2


def find_coupling(optimizer: Optimizer, device: torch.device) -> Coupling:
    """The least that a rank must know of the parameters that it doesn't own. In doubt, it is all."""
    if all(class_label(each).startswith(SEPARATE) for each in wrapped_optimizers(optimizer)):
        return Coupling.NONE
    count = sum(len(_chosen(group)) for group in optimizer.param_groups)
    for coupling in (Coupling.NONE, Coupling.GRADIENT_NORMS):
        with contextlib.suppress(Exception):
            together = _trial(optimizer, device, range(count), coupling)
            splits = (range(0, count, 2), range(1, count, 2), ())
            if all(_agree(together, _trial(optimizer, device, owned, coupling)) for owned in splits):
                return coupling
    return Coupling.ALL


def _chosen(group: dict[str, Any]) -> list[torch.Tensor]:
    """Two with each number of dimensions, as an optimizer may treat matrices in another way than vectors."""
    by_rank = collections.defaultdict(list)
    for parameter in group["params"]:
        by_rank[parameter.ndim].append(parameter)
    return [parameter for alike in by_rank.values() for parameter in alike[:2]]


def _agree(together: tuple[Any, Any], apart: tuple[Any, Any]) -> bool:
    (all_moves, all_settings), (moves, settings) = together, apart
    return are_alike(all_settings, settings) and all(
        torch.allclose(move, all_moves[index], rtol=0, atol=1e-4 * float(move.abs().max()))
        for index, move in moves.items()
    )


def _trial(
    optimizer: Optimizer, device: torch.device, owned: Container[int], coupling: Coupling
) -> tuple[dict[int, torch.Tensor], list[Any]]:
    """How far a clone moves the small tensors that it owns, and what it then keeps apart from them."""
    chosen = [parameter for group in optimizer.param_groups for parameter in _chosen(group)]
    shapes = [(*TRIAL_SHAPE, *[2] * parameter.ndim)[: parameter.ndim] for parameter in chosen]
    with ForkedRng(0, device).active():
        starts = [torch.randn(shape).to(device) for shape in shapes]
        # Their sizes vary, so that clipping shows even in an optimizer that normalises them.
        gradients = [
            [(torch.randn(shape) * torch.randn(()).mul(2).exp()).to(device) for shape in shapes]
            for _ in range(TRIAL_STEPS)
        ]
        tensors = [
            nn.Parameter(start.clone()) if index in owned else placeholder(start.ndim, start)
            for index, start in enumerate(starts)
        ]
        clone: Any = _clone(optimizer, dict(zip(map(id, chosen), tensors, strict=True)))
        getattr(clone, "train", bool)()
        for of_step in gradients:
            for index, (tensor, gradient) in enumerate(zip(tensors, of_step, strict=True)):
                if index in owned:
                    tensor.grad = gradient
                elif coupling == Coupling.GRADIENT_NORMS:
                    tensor.grad = gradient.norm().view(tensor.shape)
            clone.step()
    moves = {index: tensor.detach() - starts[index] for index, tensor in enumerate(tensors) if index in owned}
    settings = [group | {"params": None} for group in clone.param_groups]
    return moves, [*settings, {key: value for key, value in clone.state.items() if isinstance(key, str)}]


def _clone(optimizer: Optimizer, tensors: dict[int, Any]) -> Optimizer:
    """One that steps only `tensors`, which are by the ids of the parameters that they replace."""
    clones = {each: object.__new__(type(each)) for each in wrapped_optimizers(optimizer)}
    originals = {id(p): p for each in clones for group in each.param_groups for p in group["params"]}
    # The real parameters and their state are neither copied nor touched.
    replacements = {key: placeholder(p.ndim, torch.empty(0)) for key, p in originals.items()} | tensors
    for key, tensor in tensors.items():
        vars(tensor).update(
            {k: v for k, v in vars(originals[key]).items() if isinstance(v, int | float | str)}
        )
    memo: dict[int, Any] = replacements | {id(each): clone for each, clone in clones.items()}
    for each in clones:
        state = memo.setdefault(id(each.state), collections.defaultdict(dict))
        for holder, value in each.state.items():
            if id(holder) in tensors:
                state[tensors[id(holder)]] = blank_state(value, tuple(holder.shape), tensors[id(holder)])
            elif isinstance(holder, str):
                state[holder] = copy.deepcopy(value)
    kept = set(map(id, tensors.values()))
    for each, clone in clones.items():
        attributes = {name: value for name, value in vars(each).items() if name not in ("step", "zero_grad")}
        attributes |= {name: collections.OrderedDict() for name in attributes if is_hook_table(name)}
        vars(clone).update(copy.deepcopy(attributes, memo))
        for group in vars(clone).get("param_groups", ()):
            group["params"][:] = [p for p in group["params"] if id(p) in kept]
            # A warm-up starts at 0, where every algorithm looks the same.
            if group.get("lr") is not None:
                group["lr"] += max(0.0, 0.05 - float(group["lr"]))
    rebind(clones[optimizer], replacements)
    return clones[optimizer]
