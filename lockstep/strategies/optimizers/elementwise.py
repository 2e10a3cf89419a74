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
        whole, shards = (_trial(optimizer, device, in_shards) for in_shards in (False, True))
    except Exception as error:
        raise refusal from error
    if not torch.allclose(whole, shards, rtol=1e-3, atol=1e-3 * float(whole.abs().mean())):
        raise refusal


def _trial(optimizer: Optimizer, device: torch.device, in_shards: bool) -> torch.Tensor:
    """How far a clone of the optimizer moves one matrix for each of its groups."""

    def split(matrix: torch.Tensor) -> list[torch.Tensor]:
        return list(matrix.flatten().tensor_split([1001])) if in_shards else [matrix]

    def draw() -> torch.Tensor:
        return (torch.randn(TRIAL_SHAPE) * torch.linspace(0.1, 3, TRIAL_SHAPE[0])[:, None]).to(device)

    with ForkedRng(0).active():
        starts = [draw() for _ in optimizer.param_groups]
        clone = _clone(optimizer)
        for group, start in zip(clone.param_groups, starts, strict=True):
            group["params"] = [torch.nn.Parameter(shard.clone()) for shard in split(start)]
            # A warm-up starts at 0, where every algorithm looks the same.
            if isinstance(group.get("lr"), int | float):
                group["lr"] = 0.05
        for _ in range(3):
            for group in clone.param_groups:
                for parameter, gradient in zip(group["params"], split(draw()), strict=True):
                    parameter.grad = gradient.clone()
            clone.step()
    ends = [
        torch.cat([shard.detach().flatten() for shard in group["params"]]) for group in clone.param_groups
    ]
    return torch.cat(ends) - torch.cat(starts).flatten()


def _clone(optimizer: Optimizer) -> Optimizer:
    clone = object.__new__(type(optimizer))
    state = {name: value for name, value in vars(optimizer).items() if name not in ("step", "state")}
    state |= {name: collections.OrderedDict() for name in state if name.endswith("_hooks")}
    # The real parameters are neither copied nor touched.
    stand_ins = {id(parameter): object() for group in optimizer.param_groups for parameter in group["params"]}
    vars(clone).update(copy.deepcopy(state, {id(optimizer): clone} | stand_ins))
    clone.state = collections.defaultdict(dict)
    return clone
