"""Copies of the master weights in the compute type, which a model holds during a pass."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from lockstep.internals.torch import copy_all, run_as_soon_as_ready, version
from lockstep.models.parameters import ParamInfo, laid_out
from lockstep.transfers import upload

# In place of a parameter's version.
STALE = -1


class ComputeWeights:
    """Swaps in a compute copy of each master weight during a pass, as FSDP does with all-gathered weights.

    Autocast alone would leave embeddings and norms in fp32, and so compute other numbers than FSDP and
    ZeRO. It would also cast every weight again for each micro-batch.
    """

    def __init__(self, params: list[ParamInfo], device: torch.device, *, lasting: bool) -> None:
        self._all_params = params
        self._device = device
        self._lasting = lasting
        self._kept: list[torch.Tensor] = []
        self._kept_for: list[tuple[int, bool]] = []
        self._are_in_place = False
        self.params: list[ParamInfo] = []
        self._layouts: list[tuple[ParamInfo, Any]] = []
        self.choose_params()

    def choose_params(self) -> None:
        """Call this again once a parameter's `strides` have changed."""
        params = [info for info in self._all_params if _needs_copy(info, self._device)]
        layouts = [(info, info.strides) for info in params]
        if layouts != self._layouts:
            self.params, self._layouts, self._kept = params, layouts, []

    def in_place(self) -> contextlib.AbstractContextManager[None]:
        if not self.params or self._are_in_place:
            return contextlib.nullcontext()
        states = [(version(info.parameter), info.parameter.requires_grad) for info in self.params]
        if self._kept and states == self._kept_for:
            return self._swapped_in(self._kept)
        if self._kept and self._can_refill(states):
            with torch.no_grad():
                copy_all(self._kept, [info.parameter for info in self.params])
            self._kept_for = states
            return self._swapped_in(self._kept)
        self.drop()
        pinned = [info for info in self.params if info.is_pinned]
        uploaded = dict(
            zip(pinned, upload([info.parameter.data for info in pinned], self._device), strict=True)
        )
        copies = [self._copy(uploaded.get(info, info.parameter), info) for info in self.params]
        if self._lasting and torch.is_grad_enabled():
            self._kept, self._kept_for = copies, states
        return self._swapped_in(copies)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.in_place():
            return function(*args, **kwargs)

    def in_place_if_kept(self) -> contextlib.AbstractContextManager[None]:
        """For a backward pass, in which activation checkpointing runs parts of the forward pass again."""
        needed = self._kept and not self._are_in_place and self._kept_for[0][0] != STALE
        return self._swapped_in(self._kept) if needed else contextlib.nullcontext()

    def tensors(self) -> list[torch.Tensor]:
        """The copies that are kept for the rest of the update."""
        return list(self._kept)

    def drop(self) -> None:
        self._kept = []

    def mark_stale(self) -> None:
        """The next pass refills the copies with one kernel, where new ones would take one each."""
        self._kept_for = [(STALE, requires_grad) for _, requires_grad in self._kept_for]

    def _can_refill(self, states: list[tuple[int, bool]]) -> bool:
        is_stale = self._kept_for == [(STALE, requires_grad) for _, requires_grad in states]
        return is_stale and all(info.parameter.device == self._device for info in self.params)

    def _copy(self, weight: torch.Tensor, info: ParamInfo) -> torch.Tensor:
        copy = weight.to(self._device, info.compute_dtype, non_blocking=True)
        run_as_soon_as_ready(copy)
        if info.strides:
            copy = laid_out(copy, info.strides)
            run_as_soon_as_ready(copy)
        return copy

    @contextlib.contextmanager
    def _swapped_in(self, copies: list[torch.Tensor]) -> Iterator[None]:
        for info, copy in zip(self.params, copies, strict=True):
            info.swap(info.parameter, copy)
        self._are_in_place = True
        try:
            yield
        finally:
            self._are_in_place = False
            for info, copy in zip(self.params, copies, strict=True):
                info.swap(copy, info.parameter)


def _needs_copy(info: ParamInfo, device: torch.device) -> bool:
    if info.parameter.device != device or info.strides not in (None, info.parameter.stride()):
        return True
    # cuDNN re-points a recurrent layer's weights into one buffer, and has its own rule under autocast.
    is_cudnn_weight = device.type == "cuda" and isinstance(info.places[0][0], nn.RNNBase)
    if is_cudnn_weight and info.parameter.dtype == torch.float32:
        return False
    return info.parameter.dtype != info.compute_dtype
