"""Methods of a prepared model that would cut it off from its engine."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from lockstep.errors import LockstepError
from lockstep.internals.torch import CONVERSION_METHOD, own_buffers, put_buffer
from lockstep.models.parameters import ParamInfo, unusual_strides
from lockstep.patches import Patches


def guard_conversion(
    model: nn.Module,
    patches: Patches,
    device: torch.device,
    params: Sequence[ParamInfo],
    after_new_layout: Callable[[], None],
) -> None:
    """`model.to(strategy.device)` is a harmless habit. Any real move or cast would cut the model off its engine."""

    def convert(function: Any, recurse: bool = True) -> nn.Module:
        probe = function(torch.empty(0, dtype=torch.float32, device=device))
        if (probe.dtype, probe.device) != (torch.float32, device):
            raise LockstepError(
                f"A prepared model can't be converted to {probe.dtype} on {probe.device}. Set mixed_precision "
                "and device in create_strategy, or take a copy with strategy.extract_model_for_serialization."
            )
        for info in params:
            if len(info.shape) in (4, 5):
                info.strides = _converted_strides(info, function, device)
        after_new_layout()
        # What the model has gained since `prepare` may lie elsewhere.
        known = {id(info.parameter) for info in params}
        for parameter in model.parameters():
            if id(parameter) not in known:
                parameter.data = function(parameter.data)
        for module in model.modules():
            for name, buffer in own_buffers(module).items():
                put_buffer(module, name, buffer.to(device))
        return model

    patches.replace(model, CONVERSION_METHOD, convert)


def _converted_strides(info: ParamInfo, function: Any, device: torch.device) -> tuple[int, ...] | None:
    """What `model.to(memory_format=...)` would give, told from what it does to two small tensors."""
    channels_last = torch.channels_last if len(info.shape) == 4 else torch.channels_last_3d
    for old, new in itertools.permutations([torch.contiguous_format, channels_last]):
        probe = torch.empty([2] * len(info.shape), dtype=torch.float32, device=device, memory_format=old)
        if function(probe).is_contiguous(memory_format=new):
            return unusual_strides(torch.empty(info.shape, device="meta", memory_format=new))
    return info.strides
