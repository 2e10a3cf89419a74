"""transformers' private names, other than those of its attention functions."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from lockstep.environment import changed_environment
from lockstep.internals.shared_patches import SharedPatches
from lockstep.patches import Hook, Patches, patched

# transformers is renaming the second to the first.
CACHE_ARGUMENTS = ("cache", "past_key_values")

# Each model that uses `register_attention` acquires this.
attention_registrations = SharedPatches()


@contextlib.contextmanager
def opening_weights_with(opener: Callable[..., Any]) -> Iterator[None]:
    """Make `from_pretrained` open its safetensors files with `opener`."""
    from transformers import modeling_utils

    # Under `accelerate launch` it would leave most ranks' buffers at zero, for Accelerate to fill in.
    no_skipping = changed_environment({"FSDP_CPU_RAM_EFFICIENT_LOADING": None})
    with patched(modeling_utils, "safe_open", opener), no_skipping:
        yield


def before_quantizing(prepare: Callable[[Iterable[Any]], None]) -> contextlib.AbstractContextManager[None]:
    """Have `from_pretrained` pass its files' slices to `prepare`, where a quantizer is about to read them."""
    from transformers import modeling_utils

    load = modeling_utils.convert_and_load_state_dict_in_model

    def prepared_load(*, state_dict: Any, load_config: Any, **rest: Any) -> Any:
        if load_config.hf_quantizer is not None:
            prepare(state_dict.values())
        return load(state_dict=state_dict, load_config=load_config, **rest)

    return patched(modeling_utils, "convert_and_load_state_dict_in_model", prepared_load)


def register_attention(name: str, attend: Callable[..., Any], mask: Callable[..., Any]) -> None:
    """Add an attention implementation, for as long as `attention_registrations` has a user."""
    from transformers import AttentionInterface, AttentionMaskInterface

    for interface, function in [(AttentionInterface, attend), (AttentionMaskInterface, mask)]:
        interface.register(name, function)
        attention_registrations.on_undo(interface._global_mapping.pop, name, None)


def no_split_classes(module: Any) -> Iterable[str]:
    """The names of the classes that a transformers or diffusers model has as its blocks."""
    return getattr(module, "_no_split_modules", None) or ()


def uses_the_standard_loss(model: Any) -> bool:
    from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

    return not hasattr(model, "_loss_function") and LOSS_MAPPING.get(model.loss_type) is ForCausalLMLoss


def replace_loss(model: Any, loss: Callable[..., Any], patches: Patches) -> None:
    """A copy of the model has the usual loss."""
    patches.set(model, "_loss_function", Hook(loss, copied_as=model.loss_function))


def as_it_saves(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """The tensors that `save_pretrained` writes for the state dict `state`."""
    from transformers.core_model_loading import revert_weight_conversion

    ignored = model._keys_to_ignore_on_save or ()
    return revert_weight_conversion(
        model, {key: tensor for key, tensor in state.items() if key not in ignored}
    )


def is_cache(value: Any) -> bool:
    return hasattr(type(value), "get_seq_length")


def captured_outputs() -> dict[str, Any]:
    """The live lists into which the running model records each block's hidden states, attentions or router logits."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    collected = capturing._active_collector.get() if capturing else None
    return {} if collected is None else collected


def place_of_wanted_attentions(output: Any, kwargs: dict[str, Any]) -> int | None:
    """Where an attention layer's output has its weights, if they were asked for. Eager layers always return them."""
    members = output[1:] if isinstance(output, tuple) else ()
    places = [n for n, each in enumerate(members, 1) if isinstance(each, torch.Tensor) and each.ndim == 4]
    if places and (kwargs.get("output_attentions") or any("attentions" in key for key in captured_outputs())):
        return places[0]
    return None
