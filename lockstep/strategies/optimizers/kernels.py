"""Running an optimizer's algorithm on the fastest kernel that computes the same thing."""

from typing import Any

import torch
from torch.optim import Optimizer

from lockstep.internals.torch import scale_all
from lockstep.strategies.optimizers.elementwise import class_label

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
    # With dampening, a first step differs from a step on empty momentum: see `_even_out_momentum`.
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


def run_step(optimizer: Optimizer, gradients: list[torch.Tensor], factor: float) -> None:
    """Step on `gradients` times `factor`, which a fused kernel applies in the same pass over memory."""
    is_fused = class_label(optimizer) in FUSED_ON and all(g.get("fused") for g in optimizer.param_groups)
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
        for parameter in group["params"] if group["momentum"] and not group["dampening"] else []:
            if parameter.grad is not None and optimizer.state[parameter].get("momentum_buffer") is None:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
