"""Choosing the fastest kernel that computes an optimizer's algorithm."""

from typing import Any

import torch
from torch.optim import Optimizer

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


def choose_kernel(optimizer: Optimizer, trained: list[torch.Tensor]) -> None:
    """Turn on the fused kernel, unless the user chose one."""
    devices = FUSED_ON.get(class_label(optimizer), ())
    can_fuse = all(t.device.type in devices and t.is_floating_point() and t.is_contiguous() for t in trained)
    # With dampening, a first step differs from a step on empty momentum, which the fused step needs.
    dampens = any(group.get("dampening") for group in optimizer.param_groups)
    if can_fuse and not dampens and not user_chose_kernel(optimizer):
        for group in optimizer.param_groups:
            group["fused"] = True


def step_counter(optimizer: Optimizer, group: dict[str, Any], parameter: torch.Tensor, count: Any) -> Any:
    """A count of steps, in the form that this optimizer's kernel keeps it."""
    if class_label(optimizer).startswith("deepspeed."):
        return int(count)
    if not class_label(optimizer).startswith("torch.") and not isinstance(count, torch.Tensor):
        return count
    is_on_device = group.get("fused") or group.get("capturable")
    counter = torch.as_tensor(count, dtype=None if isinstance(count, torch.Tensor) else torch.float32)
    return counter.to(parameter.device if is_on_device else "cpu", copy=True)
