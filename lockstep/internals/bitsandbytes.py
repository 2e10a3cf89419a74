"""bitsandbytes' 4-bit layers, which keep their scales beside their parameters and buffers."""

from typing import Any

import torch
from torch import nn


def is_four_bit(module: nn.Module) -> bool:
    """By name, so that nothing is imported."""
    return any(
        base.__module__.startswith("bitsandbytes.") and base.__name__ == "Linear4bit"
        for base in type(module).__mro__
    )


def quantize(model: nn.Module, device: torch.device) -> None:
    """A layer that was built by hand waits with this for its first move to a device."""
    for layer in filter(is_four_bit, model.modules()):
        weight: Any = layer.weight
        if not getattr(weight, "bnb_quantized", True):
            weight.to(device)
        if getattr(weight, "quant_state", None) is not None:
            vars(layer)["quant_state"] = weight.quant_state
        # Recipes for FSDP1 store the packed bytes as bfloat16, and those must never be cast.
        if weight.is_floating_point():
            weight.data = weight.data.view(torch.uint8).view(-1, 1)
            weight.quant_storage = vars(layer)["quant_storage"] = torch.uint8


def scales_of(layer: Any) -> dict[str, torch.Tensor]:
    """Under the names that its state dict has for them."""
    return {f"weight.{key}": value for key, value in layer.quant_state.as_dict(packed=True).items()}


def live_scales(layer: Any) -> list[torch.Tensor]:
    """The tensors that grow with its weight. Layers may share the small tables beside them."""
    state = layer.quant_state
    return [state.absmax, state.state2.absmax] if state.nested else [state.absmax]


def load_scales(layer: Any, scales: dict[str, torch.Tensor], device: torch.device) -> None:
    """In place, since each copy of the weight refers to this one object."""
    loaded = type(layer.quant_state).from_dict({key: value.clone() for key, value in scales.items()}, device)
    vars(layer.quant_state).update(vars(loaded))


def dequantized(layer: Any) -> nn.Linear:
    """An ordinary layer that computes as this 4-bit one does. Given a meta weight, it has only the shapes."""
    from bitsandbytes.functional import dequantize_4bit

    plain, state = (
        nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta"),
        layer.quant_state,
    )
    if not layer.weight.is_meta:
        weight = dequantize_4bit(layer.weight.data.to(state.absmax.device), state)
        plain.weight = nn.Parameter(weight.to(layer.weight.device, torch.float32), requires_grad=False)
    plain.bias = layer.bias
    return plain


def was_transposed(layer: nn.Module) -> bool:
    """transformers turns GPT-2's Conv1D into such a layer."""
    return getattr(getattr(layer, "source_cls", None), "__name__", "") == "Conv1D"
