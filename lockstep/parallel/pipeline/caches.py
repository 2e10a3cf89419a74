"""transformers' key-value cache, of which each stage holds its own blocks' layers.

The model takes positions and mask sizes from a cache's first layers, so the other stages' layers must grow too.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from lockstep.errors import LockstepError

PLAIN_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer"}
# An attribute of the cache, so that a copy has it too.
IS_OUT_OF_STEP = "lockstep_is_out_of_step"


class StageCaches:
    def __init__(self, blocks: Sequence[nn.Module], own: range) -> None:
        self._count = len(blocks)
        self._others = [number for number in range(len(blocks)) if number not in own]
        self._are_numbered = all(_layer_numbers(block) == {number} for number, block in enumerate(blocks))

    def serves_generate(self, model: Any) -> bool:
        from transformers import DynamicCache

        return self._are_numbered and self._is_plain(DynamicCache(config=model.config))

    def _is_plain(self, cache: Any) -> bool:
        layers = getattr(cache, "layers", None)
        return (
            layers is not None
            and len(layers) in (0, self._count)
            and {type(layer).__name__ for layer in layers} <= PLAIN_LAYERS
        )

    def rewinder(self, cache: Any) -> Callable[[], None]:
        """What puts `cache` back as it is now, so that a pass can run again."""
        if not self._is_plain(cache) or any(layer.is_initialized for layer in cache.layers):
            return _refuse_to_rewind
        before = copy.deepcopy(vars(cache))

        def rewind() -> None:
            vars(cache).clear()
            vars(cache).update(before)

        return rewind

    def advance(self, cache: Any, hidden: torch.Tensor) -> None:
        """Add the positions of `hidden` to the other stages' layers, as one NaN each."""
        if getattr(cache, IS_OUT_OF_STEP, False):
            raise LockstepError(
                "Under a pipeline, a later call can continue only a cache of plain keys and values, with one layer "
                "for each block. Pass the whole sequence with use_cache=False."
            )
        if not (self._are_numbered and self._is_plain(cache) and hidden.ndim == 3):
            setattr(cache, IS_OUT_OF_STEP, True)
            return
        batch, length, _ = hidden.shape
        for number in self._others:
            likes = [hidden.new_empty(0, 1, 0, 1)] * 2
            # A learned prefix comes with real keys and values in all layers.
            if number < len(cache.layers) and (layer := cache.layers[number]).is_initialized:
                likes = [layer.keys, layer.values] if layer.keys.ndim == 4 else likes
            cache.update(
                *(t.new_full((batch, t.shape[1], length, t.shape[3]), math.nan) for t in likes), number
            )


def _refuse_to_rewind() -> None:
    raise LockstepError(
        "A stage of the pipeline turned out to read more of an earlier stage, so this call must run again, which "
        "its cache rules out. Make one such call with use_cache=False first."
    )


def _layer_numbers(block: nn.Module) -> set[int]:
    numbers = (getattr(module, "layer_idx", None) for module in block.modules())
    return {number for number in numbers if isinstance(number, int)}
