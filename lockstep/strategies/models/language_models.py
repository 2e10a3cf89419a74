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
UNSHIFTED_HEADS = ("ForMaskedLM", "ForTokenClassification")


def tune_language_models(model: nn.Module, *, compiles: bool) -> list[Any]:
    """Returns the changes, to be removed when the model is released."""
    if "transformers" not in sys.modules:
        return []
    changes = []
    for module in model.modules():
        if hasattr(type(module), "can_generate") and module.can_generate():  # type: ignore[operator]
            names = list(inspect.signature(type(module).forward).parameters)[1:]
            if "use_cache" in names:
                hook = Hook(functools.partial(_without_cache, names, compiles))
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
    names: list[str], compiles: bool, module: nn.Module, args: Any, kwargs: dict[str, Any]
) -> Any:
    """By default a training pass fills a key-value cache that nobody reads."""
    positional = names[: len(args)]
    given = {*positional, *(name for name, value in kwargs.items() if value is not None)}
    if not module.training or not torch.is_grad_enabled() or given.intersection(CACHE_ARGUMENTS):
        return None
    # Only without a cache does transformers keep packed documents apart, so dropping it would change numbers.
    may_be_packed = "position_ids" in given and kwargs.get("attention_mask") is None
    if may_be_packed or not (compiles or "labels" in given):
        return None
    return args, kwargs | {"use_cache": False}


def has_unshifted_labels(model: nn.Module) -> bool:
    """Whether its outermost transformers model takes its loss over every label, the first one too."""
    module: Any
    for module in model.modules():
        if hasattr(type(module), "can_generate"):
            heads = [kind.__name__ for kind in type(module).__mro__]
            return module.config.is_encoder_decoder or any(name.endswith(UNSHIFTED_HEADS) for name in heads)
    return False


def holds_cache(args: Any, kwargs: dict[str, Any]) -> bool:
    """A cache is indexed by layer and grows, so compiled code would be made anew for each layer and length."""
    return any(hasattr(type(value), "get_seq_length") for value in (*args, *kwargs.values()))
