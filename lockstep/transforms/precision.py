"""What `mixed_precision` means for a call of the model, the same on every backend."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from lockstep.internals.torch import RunningNorm, forward_pre_hooks, own_parameters
from lockstep.models.parameters import HALF_TYPES
from lockstep.models.transform import ModelTransform
from lockstep.patches import Hook, Patches
from lockstep.pytree import replace_tensors


def widen(value: Any) -> Any:
    """`value` with its half-precision tensors in fp32."""
    return replace_tensors(lambda tensor: tensor.float() if tensor.dtype in HALF_TYPES else tensor, value)


def autocast(device: torch.device, compute: torch.dtype) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device.type, compute) if compute in HALF_TYPES else contextlib.nullcontext()


class HalfPrecisionLayers(ModelTransform):
    """Lets layers take half-precision weights, which autocast doesn't expect."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def apply(self, model: nn.Module, patches: Patches) -> None:
        device = self._device
        for module in model.modules():
            if isinstance(module, RunningNorm) and module.affine:
                patches.wrap(module, "forward", _in_fp32, module)
            elif isinstance(module, ParametrizationList):
                patches.wrap(module, "forward", _reparametrized, module, device)
            elif isinstance(module, nn.LayerNorm | nn.GroupNorm) and device.type == "cpu":
                patches.add_hook(module.register_forward_pre_hook(Hook(_input_like_weight)))
            elif isinstance(module, nn.LSTM) and device.type == "cpu":
                hook = Hook(_sequence_like_weight)
                patches.add_hook(module.register_forward_pre_hook(hook, with_kwargs=True))
            for own_hook in forward_pre_hooks(module):
                if hasattr(own_hook, "compute_weight"):
                    patches.wrap(own_hook, "compute_weight", _reparametrized, module, device)


def _reparametrized(
    module: nn.Module, device: torch.device, compute: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """`spectral_norm` mixes the weight with fp32 buffers, and `orthogonal` has no half-precision kernels."""
    dtype = next((weight.dtype for weight in module.parameters(recurse=False)), None)
    with torch.autocast(device.type, enabled=False):
        weight = _in_fp32(module, compute, *args, **kwargs)
    return weight.to(dtype) if dtype in HALF_TYPES else weight


def _in_fp32(norm: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # The kernels want weights of the running statistics' type.
    parameters = own_parameters(norm)
    narrow = dict(parameters)
    parameters.update(widen(narrow))
    try:
        return forward(*args, **kwargs)
    finally:
        parameters.update(narrow)


def _input_like_weight(norm: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if args and norm.weight is not None and norm.weight.dtype in HALF_TYPES:
        return (args[0].to(norm.weight.dtype), *args[1:])
    return None


def _sequence_like_weight(lstm: nn.LSTM, args: Any, kwargs: dict[str, Any]) -> Any:
    """PyTorch picks the kernel by the input's type, and many CPUs lack a half-precision one."""
    dtype = next(lstm.parameters()).dtype
    if dtype not in HALF_TYPES:
        return None
    return replace_tensors(
        lambda value: value.to(dtype) if value.is_floating_point() else value, (args, kwargs)
    )
