"""transformers' private names and unwritten rules around attention."""

import contextlib
import dataclasses
import inspect
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from lockstep.overrides import patched

# Before the name of an attention implementation: that one, between two all-to-alls.
PREFIX = "lockstep_"


def plain_name(config: Any) -> str:
    return (config._attn_implementation or "eager").removeprefix(PREFIX)


def has_mask_function(config: Any) -> bool:
    return plain_name(config) in AttentionMaskInterface()


def redirected(config: Any) -> contextlib.AbstractContextManager[None]:
    """Only for one pass: other models may share the config, and it is saved with the model."""
    return patched(config, "_attn_implementation_internal", PREFIX + plain_name(config))


class RedirectedConfig:
    """A layer's view of the config, which also holds while it is recomputed. A copy is the plain config."""

    def __init__(self, config: Any, prefix: str = PREFIX) -> None:
        self._config = config
        self._prefix = prefix

    @property
    def _attn_implementation(self) -> str:
        return self._prefix + plain_name(self._config)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _first, ([self._config],)


def _first(values: list[Any]) -> Any:
    return values[0]


class LayerView:
    """An attention layer as its attention function must see it: with the plain name, and fewer heads."""

    def __init__(self, layer: nn.Module, **changed: Any) -> None:
        vars(self).update(changed, _layer=layer, config=RedirectedConfig(layer.config, prefix=""))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def attention_layers(model: nn.Module) -> list[Any]:
    """The modules that look their attention function up by the name in their config."""
    return [
        module
        for module in model.modules()
        if hasattr(module, "config") and "ALL_ATTENTION_FUNCTIONS" in _forward_of(module).__code__.co_names
    ]


def attention_function(layer: nn.Module, name: str) -> Callable[..., Any]:
    # Eager attention is not registered: each model's file has its own.
    if name == "eager":
        return _forward_of(layer).__globals__["eager_attention_forward"]
    return AttentionInterface()[name]


def is_stock(model: nn.Module) -> bool:
    """Whether the forward pass and the loss are those that transformers ships."""
    home = _forward_of(model).__globals__["__name__"]
    return home.startswith("transformers.models.") and not hasattr(model, "_loss_function")


def recomputes(decoder: Any) -> bool:
    return getattr(decoder, "gradient_checkpointing", False) and decoder.training and torch.is_grad_enabled()


def would_cache(decoder: Any, use_cache: bool | None) -> bool:
    """Whether a plain pass would fill a cache. transformers then doesn't look for packed documents."""
    wanted = getattr(decoder.config, "use_cache", False) if use_cache is None else use_cache
    return bool(wanted) and not recomputes(decoder)


def cache_name(output: Any) -> str:
    """What an output, and the argument that takes it back, call the key-value cache. transformers renamed it."""
    return "cache" if "cache" in [field.name for field in dataclasses.fields(output)] else "past_key_values"


def with_cache(output: Any, cache: object) -> Any:
    # Built anew, so that the cache has its usual place in the tuple.
    return type(output)(**output, **{cache_name(output): cache})


def mask_builder_has_positions() -> bool:
    """From inside a mask function: whether the model lets transformers look for packed documents at all.

    Some families don't in some releases, as gpt_oss in 5.17, and no argument of the mask function tells.
    """
    callers = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    builder = next(frame for frame in callers if frame.f_globals is vars(masking_utils))
    return builder.f_locals.get("position_ids") is not None


def within_documents(mask_function: Callable[..., Any], positions: torch.Tensor) -> Any:
    """The mask function for packed documents, as transformers builds it, or None if none are packed."""
    documents = masking_utils.find_packed_sequence_indices(positions)
    if documents is None:
        return None
    # Older releases measure windows and chunks along the row, and newer ones within each document.
    if remap := getattr(masking_utils, "remap_positions_for_packed_sequence", None):
        mask_function = remap(mask_function, positions)
    return masking_utils.and_masks(mask_function, masking_utils.packed_sequence_mask_function(documents))


def _forward_of(module: nn.Module) -> Any:
    return inspect.unwrap(type(module).forward)
