"""What makes a transformers language model train faster, and changes no number."""

import functools
import inspect
import sys
from typing import Any

import torch
from torch import nn

from lockstep.data import rows
from lockstep.internals.transformers import is_cache, replace_loss, uses_the_standard_loss
from lockstep.overrides import Hook

CACHE_ARGUMENTS = ("use_cache", "cache", "past_key_values")
UNSHIFTED_HEADS = ("ForMaskedLM", "ForTokenClassification")


def tune_language_models(model: nn.Module, *, compiles: bool, fuses_loss: bool = False) -> list[Any]:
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
            if compiles and not fuses_loss and uses_the_standard_loss(module):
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


def traits_of(models: list[nn.Module]) -> rows.ModelTraits:
    """How far their rows may be moved. A module of the user's own around a model may do anything with them."""
    inner: list[Any] = [m.get_base_model() if hasattr(m, "get_base_model") else m for m in models]  # type: ignore[operator]
    if not inner or not all(hasattr(type(model), "can_generate") for model in inner):
        return rows.ModelTraits()
    configs = [model.config for model in inner]
    # Recurrent and convolutional layers see the padding, and prompts are put before it.
    is_plain = all(map(_has_only_attention, inner)) and not any(
        getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False) for model in models
    )
    from lockstep.internals.transformers_attention import plain_name

    attention = {plain_name(config) for config in configs}
    is_known = is_plain and all(config.model_type in rows.PACKING_FAMILIES for config in configs)
    return rows.ModelTraits(
        has_relative_positions=is_plain and all(map(_has_plain_rotary_positions, configs)),
        isolates_padding=is_plain and attention == {"sdpa"},
        keeps_packed_rows_apart=is_known and attention <= set(rows.PACKING_ATTENTION),
        has_two_sequences=any(config.is_encoder_decoder for config in configs),
        pad_token=getattr(configs[0], "pad_token_id", None) or 0,
    )


def _has_only_attention(model: Any) -> bool:
    kinds = set(getattr(model.config, "layer_types", None) or ())
    has_convolutions = any(isinstance(module, nn.Conv1d) for module in model.modules())
    return not has_convolutions and kinds <= {"full_attention", "sliding_attention"}


def _has_plain_rotary_positions(config: Any) -> bool:
    """Some kinds change with the longest position, and some models also scale attention by position."""
    rope = getattr(config, "rope_parameters", None) or {}
    is_fixed = (
        rope.get("rope_type") in ("default", "linear", "llama3", "yarn")
        and "llama_4_scaling_beta" not in rope
    )
    return is_fixed and not getattr(config, "attention_chunk_size", None)


def holds_cache(args: Any, kwargs: dict[str, Any]) -> bool:
    """A cache is indexed by layer and grows, so compiled code would be made anew for each layer and length."""
    return any(map(is_cache, (*args, *kwargs.values())))
