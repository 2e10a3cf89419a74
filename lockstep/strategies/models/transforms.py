"""The options that change how each repeated block runs: `activation_checkpointing` and `compile`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lockstep.errors import warn
from lockstep.overrides import override
from lockstep.strategies.models.language_models import holds_cache


def checkpoint_activations(model: nn.Module, blocks: list[nn.Module]) -> list[Any]:
    """Returns the changes, to be removed when the model is released."""
    # transformers must do it itself, as it also has to turn off the key-value cache.
    covered: set[nn.Module] = set()
    for module in model.modules():
        if module not in covered and getattr(type(module), "supports_gradient_checkpointing", False):
            covered.update(module.modules())
            _enable_own_checkpointing(module)
    if not blocks and not covered:
        warn(
            f"activation_checkpointing found no repeated blocks in {type(model).__name__} and applies to the "
            "whole of it, which saves little. Keep the layers in an nn.ModuleList or nn.Sequential."
        )
    return [
        override(block, "forward", functools.partial(_recomputed, block, block.forward))
        for block in blocks or ([] if covered else [model])
        if block not in covered
    ]


def _enable_own_checkpointing(model: Any) -> None:
    # transformers is renaming these two.
    kind = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    if not getattr(model, f"is_{kind}_checkpointing"):
        getattr(model, f"{kind}_checkpointing_enable")({"use_reentrant": False})


def _recomputed(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    contexts = {"context_fn": lambda: (_KeptBuffers(None), _KeptBuffers(block))}
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False, **contexts)  # type: ignore[arg-type]


class _KeptBuffers:
    """Undoes what a recomputation does to running statistics, which would count each batch twice."""

    def __init__(self, block: nn.Module | None) -> None:
        tracking = [m for m in block.modules() if getattr(m, "track_running_stats", False)] if block else []
        self._buffers = [buffer for module in tracking for buffer in module.buffers(recurse=False)]

    def __enter__(self) -> None:
        self._values = [buffer.clone() for buffer in self._buffers]

    def __exit__(self, *_: object) -> None:
        for buffer, value in zip(self._buffers, self._values, strict=True):
            buffer.data.copy_(value)


def compile_blocks(model: nn.Module, blocks: list[nn.Module]) -> list[Any]:
    """Blocks of one class share their compiled code. Engines' hooks stay outside it."""
    return [
        override(
            block,
            "forward",
            functools.partial(_run_compiled, block, torch.compile(block.forward), block.forward),
        )
        for block in blocks or [model]
    ]


def _run_compiled(
    block: nn.Module, compiled: Callable[..., Any], plain: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not holds_cache(args, kwargs):
        return compiled(*args, **kwargs)
    if block.training and torch.is_grad_enabled():
        warn(
            "compile=True has no effect on a training pass that fills a key-value cache. Call the model with "
            "use_cache=False, which also keeps packed documents apart."
        )
    return plain(*args, **kwargs)
