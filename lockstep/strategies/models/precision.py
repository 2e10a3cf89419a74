"""What `mixed_precision` means for a call of the model, the same on every backend."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from lockstep.data.batches import replace_tensors
from lockstep.internals.torch import RunningNorm, forward_pre_hooks, own_parameters
from lockstep.overrides import Hook, override
from lockstep.strategies.models.parameters import HALF_TYPES


def widen(value: Any) -> Any:
    """`value` with its half-precision tensors in fp32."""
    return replace_tensors(lambda tensor: tensor.float() if tensor.dtype in HALF_TYPES else tensor, value)


def autocast(device: torch.device, compute: torch.dtype) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device.type, compute) if compute in HALF_TYPES else contextlib.nullcontext()


def adapt_layers(model: nn.Module, device: torch.device) -> list[Any]:
    """Let layers take half-precision weights, which autocast doesn't expect. Returns what to remove."""
    changes: list[Any] = []
    for module in model.modules():
        if isinstance(module, RunningNorm) and module.affine:
            changes.append(override(module, "forward", functools.partial(_in_fp32, module, module.forward)))
        elif isinstance(module, ParametrizationList):
            forward = functools.partial(_reparametrized, module, device, module.forward)
            changes.append(override(module, "forward", forward))
        elif isinstance(module, nn.LayerNorm | nn.GroupNorm) and device.type == "cpu":
            changes.append(module.register_forward_pre_hook(Hook(_input_like_weight)))
        elif isinstance(module, nn.LSTM) and device.type == "cpu":
            changes.append(module.register_forward_pre_hook(Hook(_sequence_like_weight), with_kwargs=True))
        for hook in forward_pre_hooks(module):
            if hasattr(hook, "compute_weight"):
                compute = functools.partial(_reparametrized, module, device, hook.compute_weight)
                changes.append(override(hook, "compute_weight", compute))
    return changes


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
