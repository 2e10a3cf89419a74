"""Telling whether an optimizer can work on flat pieces of parameters, as sharding needs."""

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
    """Raise unless a few steps on a matrix give what they give on two flat pieces of it."""
    if class_label(optimizer) in KNOWN:
        return
    refusal = ConfigError(
        f"{type(optimizer).__name__} doesn't treat each element on its own, so it would compute something "
        "else on the pieces that FSDP and ZeRO-1/2/3 give a rank. Use ddp, or an element-wise optimizer."
    )
    try:
        whole, pieces = (_trial(optimizer, device, in_pieces) for in_pieces in (False, True))
    except Exception as error:
        raise refusal from error
    if not torch.allclose(whole, pieces, rtol=1e-3, atol=1e-3 * float(whole.abs().mean())):
        raise refusal


def _trial(optimizer: Optimizer, device: torch.device, in_pieces: bool) -> torch.Tensor:
    """How far a twin of the optimizer moves one matrix for each of its groups."""

    def split(matrix: torch.Tensor) -> list[torch.Tensor]:
        return list(matrix.flatten().tensor_split([1001])) if in_pieces else [matrix]

    def draw() -> torch.Tensor:
        return (torch.randn(TRIAL_SHAPE) * torch.linspace(0.1, 3, TRIAL_SHAPE[0])[:, None]).to(device)

    with ForkedRng(0).active():
        starts = [draw() for _ in optimizer.param_groups]
        twin = _twin(optimizer)
        for group, start in zip(twin.param_groups, starts, strict=True):
            group["params"] = [torch.nn.Parameter(piece.clone()) for piece in split(start)]
            # A warm-up starts at 0, where every algorithm looks the same.
            if isinstance(group.get("lr"), int | float):
                group["lr"] = 0.05
        for _ in range(3):
            for group in twin.param_groups:
                for parameter, gradient in zip(group["params"], split(draw()), strict=True):
                    parameter.grad = gradient.clone()
            twin.step()
    ends = [torch.cat([piece.detach().flatten() for piece in group["params"]]) for group in twin.param_groups]
    return torch.cat(ends) - torch.cat(starts).flatten()


def _twin(optimizer: Optimizer) -> Optimizer:
    twin = object.__new__(type(optimizer))
    state = {name: value for name, value in vars(optimizer).items() if name not in ("step", "state")}
    state |= {name: collections.OrderedDict() for name in state if name.endswith("_hooks")}
    # The real parameters are neither copied nor touched.
    stand_ins = {id(parameter): object() for group in optimizer.param_groups for parameter in group["params"]}
    vars(twin).update(copy.deepcopy(state, {id(optimizer): twin} | stand_ins))
    twin.state = collections.defaultdict(dict)
    return twin
