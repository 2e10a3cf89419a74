"""Computing with a copy of each weight in the compute type, where the model holds the master itself."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from lockstep.internals.torch import run_as_soon_as_ready, version
from lockstep.strategies.models.slots import Slot
from lockstep.transfers import upload


class WorkingCopies:
    """Stands the copies in for the parameters during a pass, as FSDP does with the weights that it gathers.

    Autocast alone would leave embeddings and norms in fp32, and so compute other numbers than FSDP and
    ZeRO. It would also cast every weight again for each micro-batch.
    """

    def __init__(self, slots: list[Slot], device: torch.device, *, lasting: bool) -> None:
        self._slots = [slot for slot in slots if _needs_copy(slot, device)]
        self._device = device
        self._lasting = lasting
        self._kept: list[torch.Tensor] = []
        self._kept_for: list[tuple[int, bool]] = []
        self._are_in_place = False

    def in_place(self) -> contextlib.AbstractContextManager[None]:
        if not self._slots or self._are_in_place:
            return contextlib.nullcontext()
        states = [(version(slot.parameter), slot.parameter.requires_grad) for slot in self._slots]
        if self._kept and states == self._kept_for:
            return self._standing_in(self._kept)
        self.drop()
        pinned = [slot for slot in self._slots if slot.is_pinned]
        uploaded = dict(
            zip(pinned, upload([slot.parameter.data for slot in pinned], self._device), strict=True)
        )
        copies = [self._copy(uploaded.get(slot, slot.parameter), slot.compute_dtype) for slot in self._slots]
        if self._lasting and torch.is_grad_enabled():
            self._kept, self._kept_for = copies, states
        return self._standing_in(copies)

    def in_place_if_kept(self) -> contextlib.AbstractContextManager[None]:
        """For a backward pass, in which activation checkpointing runs parts of the forward pass again."""
        needed = self._kept and not self._are_in_place
        return self._standing_in(self._kept) if needed else contextlib.nullcontext()

    def drop(self) -> None:
        self._kept = []

    def _copy(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        copy = weight.to(self._device, dtype, non_blocking=True)
        run_as_soon_as_ready(copy)
        return copy

    @contextlib.contextmanager
    def _standing_in(self, copies: list[torch.Tensor]) -> Iterator[None]:
        for slot, copy in zip(self._slots, copies, strict=True):
            slot.put(copy)
        self._are_in_place = True
        try:
            yield
        finally:
            self._are_in_place = False
            for slot in self._slots:
                slot.put(slot.parameter)


def _needs_copy(slot: Slot, device: torch.device) -> bool:
    if slot.parameter.device != device:
        return True
    # cuDNN re-points a recurrent layer's weights into one buffer, and has its own rule under autocast.
    is_cudnn_weight = device.type == "cuda" and isinstance(slot.places[0][0], nn.RNNBase)
    if is_cudnn_weight and slot.parameter.dtype == torch.float32:
        return False
    return slot.parameter.dtype != slot.compute_dtype
