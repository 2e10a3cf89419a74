"""`activation_checkpointing`: each repeated block runs again in the backward pass."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lockstep.errors import warn
from lockstep.internals.torch import is_persistent, own_buffers, put_buffer
from lockstep.models.blocks import repeated_blocks
from lockstep.models.transform import ModelTransform
from lockstep.patches import Patches
from lockstep.pytree import tensors_in
from lockstep.rng import CPU, capture_rng_state, restore_rng_state


class ActivationCheckpointing(ModelTransform):
    def apply(self, model: nn.Module, patches: Patches) -> None:
        # transformers must do it itself, as it also has to turn off the key-value cache.
        covered: set[nn.Module] = set()
        for module in model.modules():
            if module not in covered and getattr(type(module), "supports_gradient_checkpointing", False):
                covered.update(module.modules())
                _enable_own_checkpointing(module, patches)
        blocks = repeated_blocks(model)
        if not blocks and not covered:
            warn(
                f"activation_checkpointing found no repeated blocks in {type(model).__name__} and applies to the "
                "whole of it, which saves little. Keep the layers in an nn.ModuleList or nn.Sequential."
            )
        for block in blocks or ([] if covered else [model]):
            if block not in covered:
                patches.wrap(block, "forward", _recomputed, block)


def _enable_own_checkpointing(model: Any, patches: Patches) -> None:
    # transformers is renaming these.
    kind = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    if not getattr(model, f"is_{kind}_checkpointing"):
        getattr(model, f"{kind}_checkpointing_enable")({"use_reentrant": False})
        patches.on_undo(getattr(model, f"{kind}_checkpointing_disable"))


def _recomputed(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # PyTorch's own replay knows neither Python's and NumPy's RNGs, nor a device that only keyword arguments lie on.
    device = next((tensor.device for tensor in tensors_in((args, kwargs)) if tensor.is_cuda), CPU)

    def contexts() -> Any:
        return contextlib.nullcontext(), _Replay(block, device)

    function = functools.partial(forward, **kwargs)
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False, context_fn=contexts)


class _Replay:
    """A recomputation draws the same numbers, and doesn't count its batch again in any buffer."""

    def __init__(self, block: nn.Module, device: torch.device) -> None:
        self._block, self._device = block, device
        self._rng_state = capture_rng_state(device)

    def __enter__(self) -> None:
        self._outer = capture_rng_state(self._device)
        restore_rng_state(self._rng_state, self._device)
        self._buffers = [
            (module, name, buffer, buffer.detach().clone())
            for module in self._block.modules()
            for name, buffer in own_buffers(module).items()
            if is_persistent(module, name)
        ]

    def __exit__(self, *_: object) -> None:
        restore_rng_state(self._outer, self._device)
        for module, name, buffer, value in self._buffers:
            if buffer.shape == value.shape:
                buffer.data.copy_(value)
                put_buffer(module, name, buffer)
