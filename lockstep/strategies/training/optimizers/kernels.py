"""Choosing the fastest kernel that computes an optimizer's algorithm."""

from typing import Any

import torch
from torch.optim import Optimizer

from lockstep.internals.torch import scale_all
from lockstep.strategies.training.optimizers.elementwise import class_label

# Settings that choose a kernel and don't change the algorithm. Checkpoints leave them out.
KERNEL_KEYS = ("fused", "foreach", "capturable", "differentiable")
FUSED_ON = {
    "torch.Adam": ("cpu", "cuda"),
    "torch.AdamW": ("cpu", "cuda"),
    "torch.SGD": ("cpu", "cuda"),
    "torch.Adagrad": ("cpu",),
}


def algorithm_name(optimizer: Optimizer) -> str:
    label = class_label(optimizer)
    if label in ("deepspeed.DeepSpeedCPUAdam", "deepspeed.FusedAdam"):
        return "AdamW" if optimizer.adam_w_mode else "Adam"  # type: ignore[attr-defined]
    if label == "torch.Adam" and all(group.get("decoupled_weight_decay") for group in optimizer.param_groups):
        return "AdamW"
    return type(optimizer).__name__


def user_chose_kernel(optimizer: Optimizer) -> bool:
    return any(
        group.get("fused") is not None or group.get("foreach") is not None or any(map(group.get, KERNEL_KEYS))
        for group in optimizer.param_groups
    )


def choose_kernel(optimizer: Optimizer, trained: list[torch.Tensor]) -> bool:
    """Turn on the fused kernel, unless the user chose one. Returns whether it did."""
    devices = FUSED_ON.get(class_label(optimizer), ())
    can_fuse = all(t.device.type in devices and t.is_floating_point() and t.is_contiguous() for t in trained)
    # With dampening, a first step differs from a step on empty momentum, which the fused step needs.
    dampens = any(group.get("dampening") for group in optimizer.param_groups)
    if not can_fuse or dampens or user_chose_kernel(optimizer):
        return False
    for group in optimizer.param_groups:
        group["fused"] = True
    return True


def forget_choice(groups: list[dict[str, Any]]) -> None:
    for group in groups:
        group["fused"] = None


def with_choice(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Groups that are being loaded, with the fused kernel where they leave the choice open."""
    is_open = all(
        g.get("fused") is None and g.get("foreach") is None and not g.get("dampening") for g in groups
    )
    return [group | {"fused": True} for group in groups] if is_open else groups


def step_counter(optimizer: Optimizer, group: dict[str, Any], parameter: torch.Tensor, count: Any) -> Any:
    """A count of steps, in the form that this optimizer's kernel keeps it."""
    if class_label(optimizer).startswith("deepspeed."):
        return int(count)
    if not class_label(optimizer).startswith("torch.") and not isinstance(count, torch.Tensor):
        return count
    is_on_device = group.get("fused") or group.get("capturable")
    counter = torch.as_tensor(count, dtype=None if isinstance(count, torch.Tensor) else torch.float32)
    return counter.to(parameter.device if is_on_device else "cpu", copy=True)


def run_kernel(optimizer: Optimizer, gradients: list[torch.Tensor], factor: float, can_fuse: bool) -> None:
    """Step on `gradients` times `factor`, which a fused kernel applies in the same pass over memory."""
    is_fused = can_fuse and all(g.get("fused") for g in optimizer.param_groups)
    if is_fused and isinstance(optimizer, torch.optim.SGD):
        _even_out_momentum(optimizer)
    # The kernel would copy its scale to a second device without waiting for it.
    if factor != 1 and is_fused and factor > 1e-30 and len({gradient.device for gradient in gradients}) == 1:
        vars(optimizer)["grad_scale"] = torch.full(
            (), 1 / factor, dtype=torch.float32, device=gradients[0].device
        )
    elif factor != 1:
        scale_all(gradients, factor)
    try:
        optimizer.step()
    finally:
        vars(optimizer).pop("grad_scale", None)


def _even_out_momentum(optimizer: Optimizer) -> None:
    """Fused SGD can't take a parameter's first step together with another's later one."""
    for group in optimizer.param_groups:
        if group["momentum"] and not group["dampening"]:
            for parameter in group["params"]:
                if parameter.grad is not None and optimizer.state[parameter].get("momentum_buffer") is None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
