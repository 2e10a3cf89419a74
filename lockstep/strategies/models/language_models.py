"""What makes a transformers language model train faster, and changes no number."""

import functools
import inspect
import sys
from typing import Any

import torch
from torch import nn

from lockstep.internals.transformers import replace_loss, uses_the_standard_loss
from lockstep.overrides import Hook

CACHE_ARGUMENTS = ("use_cache", "cache", "past_key_values")


def tune_language_models(model: nn.Module, *, compiles: bool) -> list[Any]:
    """Returns the changes, to be removed when the model is released."""
    if "transformers" not in sys.modules:
        return []
    changes = []
    for module in model.modules():
        if hasattr(type(module), "can_generate") and module.can_generate():  # type: ignore[operator]
            names = list(inspect.signature(type(module).forward).parameters)[1:]
            if "use_cache" in names:
                first = min(names.index(name) for name in CACHE_ARGUMENTS if name in names)
                hook = Hook(functools.partial(_without_cache, first, compiles))
                # peft calls the inner model's `forward`, which skips its hooks.
                owners = [module, model] if hasattr(model, "peft_config") else [module]
                changes += [
                    o.register_forward_pre_hook(hook, with_kwargs=True) for o in dict.fromkeys(owners)
                ]
            if compiles and uses_the_standard_loss(module):
                # Compiled, it never holds the logits or their softmax in fp32.
                changes.append(replace_loss(module, torch.compile(module.loss_function)))  # type: ignore[arg-type]
    return changes


def _without_cache(
    first_position: int, compiles: bool, module: nn.Module, args: Any, kwargs: dict[str, Any]
) -> Any:
    """By default a training pass fills a key-value cache that nobody reads."""
    is_training = (
        module.training and torch.is_grad_enabled() and (compiles or kwargs.get("labels") is not None)
    )
    is_asked_for = len(args) > first_position or any(kwargs.get(name) is not None for name in CACHE_ARGUMENTS)
    return (args, kwargs | {"use_cache": False}) if is_training and not is_asked_for else None


def holds_cache(args: Any, kwargs: dict[str, Any]) -> bool:
    """A cache is indexed by layer and grows, so compiled code would be made anew for each layer and length."""
    return any(hasattr(type(value), "get_seq_length") for value in (*args, *kwargs.values()))
