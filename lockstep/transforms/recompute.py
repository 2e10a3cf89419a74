"""`activation_checkpointing`: repeated blocks run again in the backward pass, all or a share, fully or selectively."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lockstep.errors import warn
from lockstep.internals.recompute import checkpoint_through, is_forced_eager
from lockstep.internals.torch import is_persistent, own_buffers, put_buffer
from lockstep.models.blocks import repeated_blocks
from lockstep.models.transform import ModelTransform
from lockstep.patches import Patches
from lockstep.pytree import tensors_in
from lockstep.rng import CPU, capture_rng_state, restore_rng_state
from lockstep.transforms.selective import KeepResults, ReuseResults, Trial


class ActivationCheckpointing(ModelTransform):
    def __init__(
        self, how: bool | float | str = True, *, compiles: bool = False, blocks: list[nn.Module] | None = None
    ) -> None:
        """Give it the `blocks` where an engine comes first: under ZeRO-3, their parameters then have no elements."""
        self._blocks = blocks
        self._is_selective = how == "selective"
        self._share = 1.0 if self._is_selective else float(how)
        self._compiles = compiles
        self._trials: dict[type, Trial] = collections.defaultdict(Trial)

    def apply(self, model: nn.Module, patches: Patches) -> None:
        blocks = repeated_blocks(model) if self._blocks is None else self._blocks
        spared = {module for block in _spared(blocks, self._share) for module in block.modules()}
        compiled = {module for block in blocks if self._compiles for module in block.modules()}
        # transformers must do it itself, as it also has to turn off the key-value cache.
        covered: set[nn.Module] = set()
        for module in model.modules():
            if module not in covered and getattr(type(module), "supports_gradient_checkpointing", False):
                covered.update(module.modules())
                _enable_own_checkpointing(module, patches)
                if self._is_selective or spared:
                    checkpoint_through(module, self._in_place_of_own(spared, compiled), patches)
        if not blocks and not covered:
            warn(
                f"activation_checkpointing found no repeated blocks in {type(model).__name__} and applies to the "
                "whole of it, which saves little. Keep the layers in an nn.ModuleList or nn.Sequential."
            )
        for block in blocks or ([] if covered else [model]):
            if block not in covered and block not in spared:
                patches.wrap(block, "forward", self._choose(block, is_compiled=block in compiled))

    def _choose(self, block: nn.Module, *, is_compiled: bool) -> Callable[..., Any]:
        if not self._is_selective:
            return functools.partial(_recomputed, block, None)
        recomputed = _unless_compiled if is_compiled else _recomputed
        return functools.partial(recomputed, block, self._trials[type(block)])

    def _in_place_of_own(self, spared: set[nn.Module], compiled: set[nn.Module]) -> Callable[..., Any]:
        def choose(layer: nn.Module, own: Callable[..., Any]) -> Callable[..., Any]:
            if self._is_selective:
                return self._choose(layer, is_compiled=not compiled.isdisjoint(layer.modules()))
            if layer in spared:
                return _call
            return (
                own if spared.isdisjoint(layer.modules()) else functools.partial(_unless_spared, spared, own)
            )

        return choose


def _spared(blocks: list[nn.Module], share: float) -> list[nn.Module]:
    """Evenly spread, so that each stage of a pipeline has its share. The count of the others is rounded up."""
    chosen = [math.ceil(round(count * share, 9)) for count in range(len(blocks) + 1)]
    return [block for index, block in enumerate(blocks) if chosen[index + 1] == chosen[index]]


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _unless_spared(
    spared: set[nn.Module],
    own: Callable[..., Any],
    function: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """In older model code, the module that holds the blocks checkpoints each one's `__call__`."""
    return (_call if getattr(function, "__self__", None) in spared else own)(function, *args, **kwargs)


def _enable_own_checkpointing(model: Any, patches: Patches) -> None:
    # transformers is renaming these.
    kind = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    if not getattr(model, f"is_{kind}_checkpointing"):
        getattr(model, f"{kind}_checkpointing_enable")({"use_reentrant": False})
        patches.on_undo(getattr(model, f"{kind}_checkpointing_disable"))


def _unless_compiled(
    block: nn.Module, trial: Trial, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Compiled code recomputes by itself. Tensor parallelism runs its first update in eager mode."""
    if torch.compiler.is_compiling() or not is_forced_eager():
        return forward(*args, **kwargs)
    return _recomputed(block, trial, forward, *args, **kwargs)


def _recomputed(
    block: nn.Module, trial: Trial | None, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """With a `trial`, selectively."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # PyTorch's own replay knows neither Python's and NumPy's RNGs, nor a device that only keyword arguments lie on.
    device = next((tensor.device for tensor in tensors_in((args, kwargs)) if tensor.is_cuda), CPU)
    keeping = KeepResults(trial, device) if trial else None

    def contexts() -> Any:
        return keeping or contextlib.nullcontext(), _Replay(block, device, keeping)

    function = functools.partial(forward, **kwargs)
    output = checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False, context_fn=contexts)
    if keeping:
        keeping.finish(output)
    return output


class _Replay:
    """A recomputation draws the same numbers, and doesn't count its batch again in any buffer."""

    def __init__(self, block: nn.Module, device: torch.device, keeping: KeepResults | None) -> None:
        self._block, self._device, self._keeping = block, device, keeping
        self._rng_state = capture_rng_state(device)
        self._reusing = contextlib.ExitStack()

    def __enter__(self) -> None:
        self._outer = capture_rng_state(self._device)
        restore_rng_state(self._rng_state, self._device)
        self._buffers = [
            (module, name, buffer, buffer.detach().clone())
            for module in self._block.modules()
            for name, buffer in own_buffers(module).items()
            if is_persistent(module, name)
        ]
        if self._keeping:
            self._reusing.enter_context(ReuseResults(self._keeping, self._device))

    def __exit__(self, *_: object) -> None:
        self._reusing.close()
        restore_rng_state(self._outer, self._device)
        for module, name, buffer, value in self._buffers:
            if buffer.shape == value.shape:
                buffer.data.copy_(value)
                put_buffer(module, name, buffer)
