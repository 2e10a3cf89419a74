"""What can be known of a transformers language model: how it takes its labels, and how far its rows may be moved."""

import math
from typing import Any

from torch import nn

from lockstep.data import images, rows
from lockstep.internals.transformers import is_cache
from lockstep.models.kinds import (
    is_transformers_model,
    outermost_transformers_models,
    without_peft,
)

SHIFTED_HEADS = ("ForCausalLM", "LMHeadModel")
UNSHIFTED_HEADS = ("ForMaskedLM", "ForTokenClassification")


def has_unshifted_labels(model: nn.Module) -> bool:
    """Whether its outermost transformers model takes its loss over every label, the first one too."""
    module = next(outermost_transformers_models(model), None)
    return module is not None and (module.config.is_encoder_decoder or _has_head(module, UNSHIFTED_HEADS))


def has_shifted_labels(model: nn.Module) -> bool:
    """Whether that model predicts each label from the positions before it."""
    module = next(outermost_transformers_models(model), None)
    if module is None or module.config.is_encoder_decoder:
        return False
    return _has_head(module, SHIFTED_HEADS) or (module.can_generate() and not has_unshifted_labels(module))


def _has_head(module: nn.Module, heads: tuple[str, ...]) -> bool:
    return any(kind.__name__.endswith(heads) for kind in type(module).__mro__)


def traits_of(models: list[nn.Module], *, sees_padding: bool) -> rows.ModelTraits:
    """How far their rows may be moved. A module of the user's own around a model may do anything with them."""
    inner = list(map(without_peft, models))
    if not inner or not all(map(is_transformers_model, inner)):
        return rows.ModelTraits(trims_up_to=0 if sees_padding else math.inf)
    configs = [model.config for model in inner]
    # Recurrent and convolutional layers see the padding, and prompts are put before it.
    is_plain = all(map(has_only_attention, inner)) and not any(
        getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False) for model in models
    )
    from lockstep.internals.transformers_attention import plain_name

    attention = {plain_name(config) for config in configs}
    return rows.ModelTraits(
        has_relative_positions=is_plain and all(map(_has_plain_rotary_positions, configs)),
        isolates_padding=is_plain and attention == {"sdpa"},
        encodes_and_decodes=any(config.is_encoder_decoder for config in configs),
        trims_up_to=0 if sees_padding else min(map(longest_with_fixed_positions, configs)),
        most_positions=min(getattr(c, "max_position_embeddings", None) or 0 for c in configs) or None,
        pad_token=getattr(configs[0], "pad_token_id", None) or 0,
        media_tokens={each.token: getattr(configs[0], each.token, None) for each in images.MEDIA},
    )


def longest_with_fixed_positions(config: Any) -> float:
    """Beyond it, LongRoPE and dynamic scaling change all positions' frequencies, which no short trial shows."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [math.inf]
    # Some models have parameters for each type of layer.
    for each in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if each.get("rope_type") == "longrope":
            limits.append(each.get("original_max_position_embeddings") or config.max_position_embeddings)
        elif "dynamic" in each.get("rope_type", ""):
            limits.append(config.max_position_embeddings)
    return min(limits)


def has_only_attention(model: Any) -> bool:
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
