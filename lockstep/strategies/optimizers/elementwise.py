"""Telling whether an optimizer can work on flat shards of parameters, as sharding needs."""

import collections
import copy
import inspect

import torch
from torch.optim import Optimizer

from lockstep.errors import ConfigError
from lockstep.randomness import ForkedRng

KNOWN = {
    *(f"torch.{name}" for name in ["ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam"]),
    *(f"torch.{name}" for name in ["RAdam", "RMSprop", "Rprop", "SGD"]),
    *(f"deepspeed.{name}" for name in ["DeepSpeedCPUAdam", "FusedAdam"]),
}
# Larger than the sizes below which quantizing and low-rank optimizers fall back to plain Adam.
TRIAL_SHAPE = (160, 136)
TRIAL_CUT = 1001
# Enough to get past the first steps of RAdam, and to Lookahead's first slow one.
TRIAL_STEPS = 7


def class_label(optimizer: Optimizer) -> str:
    return f"{type(optimizer).__module__.partition('.')[0]}.{type(optimizer).__name__}"


def require_no_closure(optimizer: Optimizer) -> None:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise ConfigError(
            f"{type(optimizer).__name__} evaluates the loss again inside its step, which an update over "
            "several micro-batches and ranks can't offer. Use an optimizer whose step needs no closure."
        )


def require_elementwise(optimizer: Optimizer, device: torch.device) -> None:
    """Raise unless a few steps on a matrix give what they give on two flat shards of it."""
    if class_label(optimizer) in KNOWN:
        return
    refusal = ConfigError(
        f"{type(optimizer).__name__} doesn't treat each element on its own, so it would compute something "
        "else on the shards that FSDP and ZeRO-1/2/3 give a rank. Use ddp, or an element-wise optimizer."
    )
    try:
        whole = _trial(optimizer, device, slice(None))
    except Exception as error:
        raise ConfigError(
            f"Lockstep tries {type(optimizer).__name__} on a matrix of its own, to see whether it can work on shards, "
            f"and that failed ({type(error).__name__}: {error}). Use ddp, or an element-wise optimizer."
        ) from error
    try:
        # Each shard has an optimizer of its own, as on ranks, so that no statistic spans both.
        parts = [_trial(optimizer, device, part) for part in (slice(TRIAL_CUT), slice(TRIAL_CUT, None))]
    except Exception as error:
        raise refusal from error
    # Group by group, since one may move far less than another.
    for moved, *shards in zip(whole, *parts, strict=True):
        if not torch.allclose(
            moved, torch.cat(shards), rtol=1e-3, atol=1e-3 * float(moved.abs().mean()) + 1e-6
        ):
            raise refusal


def _trial(optimizer: Optimizer, device: torch.device, part: slice) -> list[torch.Tensor]:
    """How far a clone of the optimizer moves one matrix, or a flat `part` of it, for each of its groups."""

    def draw(first_scale: float, last_scale: float) -> torch.Tensor:
        matrix = torch.randn(TRIAL_SHAPE) * torch.linspace(first_scale, last_scale, TRIAL_SHAPE[0])[:, None]
        return (matrix if part == slice(None) else matrix.flatten()[part]).to(device)

    with ForkedRng(0).active():
        clone = _clone(optimizer)
        starts = [draw(0.1, 3) for _ in clone.param_groups]
        # Small weights get large gradients, so that their ratio differs between the shards.
        gradients = [[draw(3, 0.1) for _ in starts] for _ in range(TRIAL_STEPS)]
        for group, start in zip(clone.param_groups, starts, strict=True):
            group["params"] = [torch.nn.Parameter(start.clone())]
            # A warm-up starts at 0, where every algorithm looks the same.
            if isinstance(group.get("lr"), int | float):
                group["lr"] = 0.05
        for of_step in gradients:
            for group, gradient in zip(clone.param_groups, of_step, strict=True):
                group["params"][0].grad = gradient
            clone.step()
    ends = [group["params"][0].detach() for group in clone.param_groups]
    return [(end - start).flatten() for end, start in zip(ends, starts, strict=True)]


def wrapped_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """`optimizer` and those that it steps, as Lookahead does, outermost first."""
    inner = [
        value for value in vars(optimizer).values() if isinstance(value, Optimizer) and value is not optimizer
    ]
    return list(dict.fromkeys([optimizer, *(each for value in inner for each in wrapped_optimizers(value))]))


def _clone(optimizer: Optimizer) -> Optimizer:
    clones = {each: object.__new__(type(each)) for each in wrapped_optimizers(optimizer)}
    # The real parameters and their state are neither copied nor touched.
    memo: dict[int, object] = {
        id(p): object() for each in clones for g in each.param_groups for p in g["params"]
    }
    memo |= {id(each.state): collections.defaultdict(dict) for each in clones}
    memo |= {id(each): clone for each, clone in clones.items()}
    for each, clone in clones.items():
        state = {name: value for name, value in vars(each).items() if name not in ("step", "zero_grad")}
        state |= {name: collections.OrderedDict() for name in state if name.endswith("_hooks")}
        vars(clone).update(copy.deepcopy(state, memo))
    return clones[optimizer]
