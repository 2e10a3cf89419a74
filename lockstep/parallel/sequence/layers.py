"""The parts of a transformers model that need the whole sequence: attention, masks and rotary tables.

The model's own attention and mask functions still do the work. They only get other arguments.
"""

import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface

from lockstep.errors import ConfigError
from lockstep.internals import transformers_attention as internals
from lockstep.internals.transformers import attention_registrations, register_attention
from lockstep.parallel.sequence import query_blocks, ulysses
from lockstep.parallel.sequence.group import SequenceGroup
from lockstep.patches import Patches

# The keyword under which a `SharedPass` is passed to each layer, so that a recomputation finds it too.
KEYWORD = "lockstep_shared_pass"

_running: contextvars.ContextVar[Any] = contextvars.ContextVar("shared_pass", default=None)


@dataclasses.dataclass(eq=False)
class SharedPass:
    """One forward pass on slices."""

    group: SequenceGroup
    lengths: list[int]
    positions: torch.Tensor
    may_be_packed: bool
    # Whether each layer's mask lives until the backward pass.
    keeps_masks: bool
    # Whether the mask that is being built is to keep packed documents apart.
    separates_documents: bool = False
    _biases: dict[tuple[torch.Tensor, torch.dtype], torch.Tensor] = dataclasses.field(default_factory=dict)
    _blocks: dict[torch.Tensor, list[query_blocks.Block]] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def running(self, config: Any) -> Iterator[None]:
        observing = (
            internals.observing_mask_builders(self._note_mask)
            if self.may_be_packed
            else contextlib.nullcontext()
        )
        token = _running.set(self)
        try:
            with internals.redirected(config), observing:
                yield
        finally:
            _running.reset(token)

    def _note_mask(self, has_positions: bool) -> None:
        self.separates_documents = has_positions

    def as_bias(self, mask: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
        """sdpa would convert a boolean mask in each layer, and keep every copy, on every rank."""
        kind = query.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype
        if (mask, dtype) not in self._biases:
            self._biases[mask, dtype] = torch.full_like(mask, -math.inf, dtype=dtype).masked_fill_(mask, 0)
        return self._biases[mask, dtype]

    def blocks_of(self, mask: torch.Tensor) -> list[query_blocks.Block]:
        if mask not in self._blocks:
            self._blocks[mask] = query_blocks.find_blocks(mask)
        return self._blocks[mask]


def adapt(model: nn.Module, patches: Patches) -> None:
    patches.on_undo(attention_registrations.acquire())
    for layer in internals.attention_layers(model):
        patches.set(layer, "config", internals.RedirectedConfig(layer.config))
    for module in model.modules():
        kinds = str(vars(module).get("rope_type"))
        if "dynamic" in kinds or "longrope" in kinds:
            patches.wrap(module, "forward", _rotary_tables)


def register(config: Any) -> None:
    """Before each pass, since the model's kind of attention may be switched at any time."""
    name = internals.plain_name(config)
    if internals.PREFIX + name not in AttentionInterface():
        register_attention(internals.PREFIX + name, _attention_for(name), functools.partial(_full_mask, name))


def _rotary_tables(forward: Callable[..., Any], x: Any, position_ids: Any, *args: Any, **kwargs: Any) -> Any:
    """These tables' frequencies depend on the last position of the whole sequence."""
    shared = _running.get()
    if shared is None:
        return forward(x, position_ids, *args, **kwargs)
    extended = torch.cat([position_ids, shared.positions.max().expand(len(position_ids), 1)], dim=1)
    return tuple(table[:, :-1] for table in forward(x, extended, *args, **kwargs))


def _full_mask(name: str, *, mask_function: Callable[..., Any], **arguments: Any) -> Any:
    shared = _running.get()
    length = sum(shared.lengths)
    arguments |= {"q_length": length, "kv_length": length}
    positions = shared.positions.expand(arguments["batch_size"], -1)
    if shared.separates_documents and (within := internals.within_documents(mask_function, positions)):
        mask_function, arguments["allow_is_causal_skip"] = within, False
    return AttentionMaskInterface()[name](mask_function=mask_function, **arguments)


def _attention_for(name: str) -> Callable[..., Any]:
    @torch.compiler.disable
    def attend(
        module: nn.Module, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
    ) -> Any:
        plain = internals.attention_function(module, name)
        shared = options.pop(KEYWORD, None)
        if shared is None and _running.get() is None:
            return plain(internals.LayerView(module), query, key, value, attention_mask, **options)
        if shared is None or options.get("position_bias") is not None:
            raise ConfigError(
                f"Sequence parallelism can't serve {type(module).__name__}: it adds a position bias, or "
                "doesn't pass keyword arguments on to its attention function. Leave out "
                "sequence_parallel_size."
            )
        group, mask, blocks = shared.group, attention_mask, None
        query, key, value = ulysses.to_heads(query, key, value, group, shared.lengths)
        if isinstance(mask, torch.Tensor) and mask.ndim == 4:
            if name == "sdpa" and mask.dtype == torch.bool:
                if shared.keeps_masks:
                    mask = shared.as_bias(mask, query)
                elif query_blocks.is_worthwhile(mask):
                    blocks = shared.blocks_of(mask)
            mask = ulysses.own_heads(mask, -3, group)
        if "position_ids" in options:
            options["position_ids"] = shared.positions
        changed = {"num_key_value_groups": query.shape[1] // key.shape[1]}
        if options.get("s_aux") is not None:
            # Attention sinks, one for each head.
            options["s_aux"] = changed["sinks"] = ulysses.own_heads(options["s_aux"], -1, group)
        layer = internals.LayerView(module, **changed)

        def run(*tensors: Any) -> torch.Tensor:
            return plain(layer, *tensors, **options)[0]

        tensors = query, key, value, mask
        output = query_blocks.attend(run, *tensors, blocks) if blocks else run(*tensors)
        return ulysses.to_slices(output, group, shared.lengths), None

    return attend
