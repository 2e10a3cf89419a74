"""transformers' private names and unwritten rules around attention."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils, modeling_utils

from lockstep.internals.shared_patches import SharedPatches
from lockstep.patches import do_nothing, patched

# Before the name of an attention implementation: that one, between two all-to-alls.
PREFIX = "lockstep_"

_PREPROCESS_SIGNATURE = inspect.signature(masking_utils._preprocess_mask_arguments)
# The function that `observing_mask_builders` has replaced, and whom to tell. Other threads get the default.
_observer: contextvars.ContextVar[tuple[Callable[..., Any], Callable[[bool], None]]] = contextvars.ContextVar(
    "mask_observer", default=(masking_utils._preprocess_mask_arguments, do_nothing)
)


_interception = SharedPatches()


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


@contextlib.contextmanager
def observing_mask_builders(note: Callable[[bool], None]) -> Iterator[None]:
    """Before each mask is built, `note` is told whether the model lets transformers look for packed documents.

    Some families don't in some releases, as gpt_oss in 5.17, and no argument of a mask function tells.
    """
    token = _observer.set((masking_utils._preprocess_mask_arguments, note))
    try:
        with patched(masking_utils, "_preprocess_mask_arguments", _observed_preprocess):
            yield
    finally:
        _observer.reset(token)


@torch.compiler.disable
def _observed_preprocess(*args: Any, **kwargs: Any) -> Any:
    """One function for all passes, since compiled code is guarded on it."""
    preprocess, note = _observer.get()
    note(_PREPROCESS_SIGNATURE.bind(*args, **kwargs).arguments.get("position_ids") is not None)
    return preprocess(*args, **kwargs)


def within_documents(mask_function: Callable[..., Any], positions: torch.Tensor) -> Any:
    """The mask function for packed documents, as transformers builds it, or None if none are packed."""
    documents = masking_utils.find_packed_sequence_indices(positions)
    if documents is None:
        return None
    # Older releases measure windows and chunks along the row, and newer ones within each document.
    if remap := getattr(masking_utils, "remap_positions_for_packed_sequence", None):
        mask_function = remap(mask_function, positions)
    return masking_utils.and_masks(mask_function, masking_utils.packed_sequence_mask_function(documents))


@contextlib.contextmanager
def told_by_the_host(mask: Any, *, has_padding: bool | None, is_packed: bool | None) -> Iterator[None]:
    """Answer what transformers would wait for the device to learn about one call's inputs. None is not known."""
    preprocess, find_documents = (
        masking_utils._preprocess_mask_arguments,
        masking_utils.find_packed_sequence_indices,
    )
    # What transformers has made of `mask`. A model may also build other masks.
    converted: list[Any] = []

    def preprocessed(*args: Any, **kwargs: Any) -> Any:
        result = preprocess(*args, **kwargs)
        if any(argument is mask for argument in (*args, *kwargs.values())):
            converted.append(result[1])
        return result

    def may_skip_mask(usual: Callable[..., bool], padding_mask: Any, *args: Any, **kwargs: Any) -> bool:
        if any(padding_mask is each for each in converted):
            return not has_padding and usual(None, *args, **kwargs)
        return usual(padding_mask, *args, **kwargs)

    def is_all_set(usual: Callable[..., Any], tensor: torch.Tensor) -> Any:
        return not has_padding if any(tensor is each for each in converted) else usual(tensor)

    def documents(positions: torch.Tensor) -> torch.Tensor | None:
        return (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(-1) if is_packed else None

    answers: dict[str, Any] = {
        "find_packed_sequence_indices": find_documents if is_packed is None else documents
    }
    if has_padding is not None:
        answers["_preprocess_mask_arguments"] = preprocessed
        answers["fast_all"] = functools.partial(is_all_set, masking_utils.fast_all)
        for name in ("_ignore_causal_mask_sdpa", "_ignore_bidirectional_mask_sdpa"):
            answers[name] = functools.partial(may_skip_mask, getattr(masking_utils, name))
    with contextlib.ExitStack() as patches:
        for name, answer in answers.items():
            patches.enter_context(patched(masking_utils, name, answer))
        yield


@contextlib.contextmanager
def isolating_masked_queries() -> Iterator[None]:
    """Inside, `sdpa` gives 0 for a query that may see no key, as on a CPU. cuDNN's kernel lets it see other keys."""
    functions = AttentionInterface._global_mapping
    usual = functions["sdpa"]
    # A block must be computed again just as it was the first time, however many models ask for this.
    functions["sdpa"] = usual if hasattr(usual, "isolates") else _isolating(usual)
    try:
        yield
    finally:
        functions["sdpa"] = usual


@functools.cache
def _isolating(attend: Callable[..., Any]) -> Callable[..., Any]:
    """Cached, since compiled blocks are guarded on the function."""

    def isolating(
        layer: Any, query: Any, key: Any, value: Any, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if attention_mask is None or attention_mask.dtype != torch.bool:
            return attend(layer, query, key, value, attention_mask, *args, **kwargs)
        sees_nothing = ~attention_mask.any(-1, keepdim=True)
        output, weights = attend(layer, query, key, value, attention_mask | sees_nothing, *args, **kwargs)
        return output.masked_fill(sees_nothing.transpose(1, 2), 0), weights

    vars(isolating)["isolates"] = True
    return isolating


def intercept_attention(attend: Callable[..., Any]) -> Callable[[], None]:
    """Each layer's call goes to `attend`, with the usual function first. Returns what ends that."""
    functions = modeling_utils.ALL_ATTENTION_FUNCTIONS

    def find(name: str, default: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(attend, type(functions).get_interface(functions, name, default))

    return _interception.acquire(lambda: _interception.set(functions, "get_interface", find))


def building_masks_with(config: Any, build: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    functions = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    return patched(functions, "_local_mapping", functions._local_mapping | {plain_name(config): build})


def window_of(mask_function: Any) -> tuple[int, int]:
    """How many keys a query sees to its left and to its right, or -1 for all. No short trial would show a window."""
    if mask_function is masking_utils.causal_mask_function:
        return -1, 0
    if mask_function is masking_utils.bidirectional_mask_function:
        return -1, -1
    maker, held = (
        mask_function.__qualname__.partition(".")[0],
        inspect.getclosurevars(mask_function).nonlocals,
    )
    if maker == "sliding_window_overlay":
        return held["sliding_window"] - 1, -1
    if maker == "sliding_window_bidirectional_overlay":
        return held["sliding_window"], held["sliding_window"]
    if maker == "and_masks":
        sides = zip(*map(window_of, held["mask_functions"]), strict=True)
        left, right = (min((each for each in side if each >= 0), default=-1) for side in sides)
        return left, right
    raise NotImplementedError(f"The mask of {maker} is no window.")


def is_causal(model: nn.Module) -> bool:
    return any(getattr(module, "is_causal", False) is True for module in model.modules())


def _forward_of(module: nn.Module) -> Any:
    return inspect.unwrap(type(module).forward)
