"""What TRL's trainers keep to themselves: the settings of their fused output layer, and its result's class."""

import inspect
from typing import Any, NamedTuple

from torch import nn


class FusedHead(NamedTuple):
    temperature: float
    # The scores that its result has.
    outputs: tuple[str, ...]
    is_in_fp32: bool
    result_class: Any


def fused_head_of(model: nn.Module) -> FusedHead | None:
    """None where TRL hasn't given this model's `forward` the argument `fused_lm_head`."""
    method = inspect.unwrap(model.forward, stop=inspect.ismethod)
    function = getattr(method, "__func__", None)
    if function is None or function.__code__.co_name != "_fused_forward":
        return None
    held, names = inspect.getclosurevars(function).nonlocals, function.__globals__
    return FusedHead(
        held["temperature"], held["outputs"], held["cast_lm_head_to_fp32"], names["FusedCausalLMOutput"]
    )
