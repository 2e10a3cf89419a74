"""The user's torch Adam or AdamW, computed by DeepSpeed's kernel for offloaded state."""

from typing import Any

import torch
from torch.optim import Optimizer

from lockstep.internals.deepspeed_adam import CpuAdam
from lockstep.strategies.training.optimizers.elementwise import class_label
from lockstep.strategies.training.optimizers.kernels import user_chose_kernel


def can_take_over(optimizer: Optimizer) -> bool:
    """Variants that the kernel lacks stay with torch's own."""
    is_plain = not any(group.get("amsgrad") or group.get("maximize") for group in optimizer.param_groups)
    return (
        class_label(optimizer) in ("torch.Adam", "torch.AdamW")
        and is_plain
        and not user_chose_kernel(optimizer)
    )


class HostAdam:
    """Reads the optimizer's groups and keeps its state in the optimizer's own form."""

    def __init__(self) -> None:
        self._kernels = {decoupled: CpuAdam(decoupled=decoupled) for decoupled in (False, True)}

    def step(self, optimizer: Optimizer, factor: float) -> None:
        def take_over(*_: Any) -> None:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(parameter, group, optimizer.state[parameter], factor)
                        parameter.grad = None

        # The optimizer's own step then finds no gradients, but its hooks and schedulers see a step.
        with optimizer.register_step_pre_hook(take_over):
            optimizer.step()

    def _update(
        self, parameter: torch.Tensor, group: dict[str, Any], state: dict[str, Any], factor: float
    ) -> None:
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        state["step"] += 1
        if parameter.numel():
            self._kernels[bool(group["decoupled_weight_decay"])].update(parameter, group, state, factor)
