"""`max_tokens` inside a transformers model: its layers compute on a batch's tokens alone.

The caller's batch and the outputs keep their padded shapes, so any loss and any library's loop works unchanged.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lockstep.data.host_copies import read_on_host, remember
from lockstep.errors import ConfigError
from lockstep.internals import transformers_attention as internals
from lockstep.internals.transformers import CACHE_ARGUMENTS
from lockstep.models.kinds import transformers_models
from lockstep.models.language_models import longest_with_fixed_positions
from lockstep.parallel.sequence.causal_lm import NoCache
from lockstep.patches import Patches
from lockstep.pytree import map_tensors
from lockstep.transforms import read_positions
from lockstep.transforms.packed_rows import PackedRows, attend
from lockstep.transforms.read_positions import Reads, reading

PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids")
# These pass through a backbone on their way to the loss.
UNREAD = ("labels", "shift_labels", "num_items_in_batch")


class Unpadding:
    """`is_wanted` says whether the current call is to skip its padding, and `notify` is told why one can't."""

    def __init__(self, is_wanted: Callable[[], bool], notify: Callable[[str], None], limit: float) -> None:
        self._is_wanted, self._notify, self._limit = is_wanted, notify, limit
        self._is_first = True

    def apply(self, model: nn.Module, backbones: list[nn.Module], patches: Patches) -> None:
        patches.on_undo(internals.intercept_attention(attend))
        for module in transformers_models(model):
            names = list(inspect.signature(type(module).forward).parameters)[1:]
            if module in backbones:
                call = torch.compiler.disable(self._call, recursive=False)
                patches.wrap(module, "forward", call, module, names)
            elif "labels" in names:
                patches.wrap(
                    module, "forward", torch.compiler.disable(_noting_labels, recursive=False), names
                )

    def _call(self, backbone: Any, names: list[str], forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        rows = self._rows(backbone, given)
        return forward(*args, **kwargs) if rows is None else call_packed(backbone, forward, given, rows)

    @torch.compiler.disable
    def _rows(self, backbone: Any, given: dict[str, Any]) -> PackedRows | None:
        mask, reads = given.get("attention_mask"), read_positions.current.get() or Reads()
        if any(isinstance(given.get(name), NoCache) for name in CACHE_ARGUMENTS):
            raise ConfigError(
                "The call that returned this cache skipped its padding under max_tokens, and so filled none. Give it "
                "use_cache=True."
            )
        if not (torch.is_tensor(mask) and mask.ndim == 2 and (reads.are_all or self._is_wanted())):
            return None
        if given.get("use_cache") or any(given.get(name) is not None for name in CACHE_ARGUMENTS):
            return None
        is_real = read_on_host(mask) != 0
        if cause := _obstacle(backbone, given, is_real, reads):
            self._notify(f"max_tokens can't skip the padding of a call {cause}.")
            return None
        if int(is_real.sum()) > self._limit and len(is_real) > 1:
            self._notify(
                "A batch has more tokens than max_tokens. Its padding is skipped, but this loop decides the batches, "
                "so it runs in one piece. To use less memory, make the batches smaller."
            )
        if not is_real.any():
            return None
        rows = PackedRows.of(is_real, mask.device, internals.plain_name(backbone.config))
        if self._is_first and torch.is_grad_enabled() and not is_real.all():
            self._is_first, rows = False, dataclasses.replace(rows, may_wait=True)
        return rows


def _noting_labels(names: list[str], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with reading(Reads.of_call(dict(zip(names, args, strict=False)) | kwargs)):
        return forward(*args, **kwargs)


def _obstacle(backbone: Any, given: dict[str, Any], is_real: torch.Tensor, reads: Reads) -> str | None:
    known = ("attention_mask", "position_ids", *PER_TOKEN, *UNREAD)
    if other := next(
        (name for name, value in given.items() if torch.is_tensor(value) and name not in known), None
    ):
        return f"that has {other}"
    if given.get("output_attentions", getattr(backbone.config, "output_attentions", False)):
        return "that returns its attention weights"
    if is_real.shape[1] > longest_with_fixed_positions(backbone.config):
        return "whose rotary frequencies depend on its width"
    if any(torch.is_tensor(given.get(name)) and given[name].shape[:2] != is_real.shape for name in PER_TOKEN):
        return "whose mask has another shape than its tokens"
    is_read = reads.on_host(shifts=internals.is_causal(backbone))
    if is_read is not None and is_read.shape == is_real.shape and (is_read & ~is_real).any():
        return "with labels on padding, or right after it. Set those to -100"
    return None


def call_packed(backbone: Any, forward: Callable[..., Any], given: dict[str, Any], rows: PackedRows) -> Any:
    with internals.building_masks_with(backbone.config, functools.partial(_as_mask, rows)):
        output = forward(**_packed_arguments(backbone, given, rows))
    as_dict = backbone.config.return_dict if given.get("return_dict") is None else given["return_dict"]
    output = _unpacked(backbone, output, rows)
    if internals.is_causal(backbone) and internals.would_cache(backbone, given.get("use_cache")):
        output = internals.with_cache(output, NoCache())
    return output if as_dict else output.to_tuple()


@torch.compiler.disable
def _as_mask(rows: PackedRows, *, mask_function: Any, **_: Any) -> PackedRows:
    return dataclasses.replace(rows, window=internals.window_of(mask_function))


@torch.compiler.disable
def _packed_arguments(backbone: Any, given: dict[str, Any], rows: PackedRows) -> dict[str, Any]:
    count, width = rows.is_real.shape
    packed = {name: rows.pack(given[name]) for name in PER_TOKEN if given.get(name) is not None}
    # Each token keeps its position, and some models have several.
    if (positions := given.get("position_ids")) is None:
        packed["position_ids"] = (rows.places % width)[None]
    else:
        packed["position_ids"] = rows.pack(
            positions.expand(*positions.shape[:-2], count, width), positions.ndim - 2
        )
    # With a mask, transformers doesn't ask the device whether rows are packed.
    packed["attention_mask"] = mask = torch.ones_like(rows.places)[None]
    remember(mask, torch.ones(mask.shape, dtype=mask.dtype, device="cpu"))
    takes_cache = "use_cache" in inspect.signature(type(backbone).forward).parameters
    return given | packed | {"return_dict": True} | ({"use_cache": False} if takes_cache else {})


@torch.compiler.disable
def _unpacked(backbone: Any, output: Any, rows: PackedRows) -> Any:
    def unpack(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape[:2] == (1, len(rows.places)) and tensor.ndim > 2:
            return rows.unpack(tensor[0])
        # A router's logits are flat.
        if tensor.shape[:1] == rows.places.shape:
            return rows.unpack(tensor).flatten(0, 1)
        raise NotImplementedError(f"An output of shape {tuple(tensor.shape)} has no value for each token.")

    fields = {name: map_tensors(unpack, value) for name, value in output.items() if name != "pooler_output"}
    if output.get("pooler_output") is not None:
        fields["pooler_output"] = backbone.pooler(fields["last_hidden_state"])
    return type(output)(**fields)
