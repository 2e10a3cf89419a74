"""Gathering and freeing the parameters of one block under ZeRO-3."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from lockstep.internals import deepspeed as internals
from lockstep.strategies.models.slots import Slot


class Gatherable:
    """Parameters that are gathered in one collective.

    Autograd saves views of a weight, which would keep it alive after DeepSpeed lets go of it. So freeing
    shrinks the memory behind those views to nothing, and the next gather refills the same memory.
    """

    def __init__(self, slots: list[Slot]) -> None:
        self.slots = slots
        self.numel = sum(slot.numel for slot in slots)
        self.is_gathered = False
        self._parameters = [slot.parameter for slot in slots]
        self._in_flight: Callable[[], None] | None = None
        self._homes: list[torch.Tensor] = []

    def prefetch(self) -> None:
        if self.slots and not self.is_gathered and self._in_flight is None:
            with torch.inference_mode(False), torch.no_grad(), _no_autocast(self._parameters[0]):
                self._in_flight = internals.start_gather(self._parameters)

    def gather(self) -> None:
        self.prefetch()
        if self._in_flight is None:
            return
        with torch.inference_mode(False), torch.no_grad(), _no_autocast(self._parameters[0]):
            self._in_flight()
            if not self._homes:
                self._homes = self._make_homes()
            for parameter, home in zip(self._parameters, self._homes, strict=True):
                if home.untyped_storage().nbytes() == 0:
                    home.untyped_storage().resize_(int(home.storage_offset() + home.numel()) * home.itemsize)
                    home.copy_(parameter.data)
                parameter.data = home
        self._in_flight = None
        self.is_gathered = True

    def _make_homes(self) -> list[torch.Tensor]:
        """Each is freed and refilled by itself, so those that arrived in one buffer get memory of their own."""
        sharing = Counter(_buffer_of(parameter.data) for parameter in self._parameters)
        return [
            slot.parameter.data.to(
                slot.compute_dtype,
                copy=sharing[_buffer_of(slot.parameter.data)] > 1
                and not _is_piece(slot.parameter.data, slot.parameter),
            )
            for slot in self.slots
        ]

    def free(self, *, for_good: bool = False) -> None:
        """`for_good` says that no backward pass will need the memory again."""
        if self._in_flight is not None:
            self.gather()
        if self.is_gathered:
            with torch.inference_mode(False):
                internals.free(self._parameters)
            self.is_gathered = False
            for parameter, home in zip(self._parameters, [] if for_good else self._homes, strict=False):
                if not _is_piece(home, parameter):
                    home.untyped_storage().resize_(0)
        if for_good:
            self._homes = []


def _buffer_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_piece(whole: torch.Tensor, parameter: torch.Tensor) -> bool:
    """On one rank, gathering hands out the piece itself."""
    return _buffer_of(whole) == _buffer_of(internals.piece_of(parameter))


def _no_autocast(parameter: torch.Tensor) -> Any:
    # Autocast has a rule for `cat`, which refuses the other half type.
    return torch.autocast(parameter.device.type, enabled=False)


class GatheredUnit:
    """A block, or the rest of the model, and how far its passes have come."""

    def __init__(self, slots: list[Slot], *, persistence_threshold: int) -> None:
        self.trained = [slot.parameter for slot in slots if slot.is_trained]
        self.numel = sum(slot.numel for slot in slots)
        # Small parameters stay gathered until the next update.
        small = [slot for slot in slots if slot.numel < persistence_threshold]
        self._small = Gatherable(small)
        self._large = Gatherable([slot for slot in slots if slot.numel >= persistence_threshold])
        # Whether it stays gathered from one pass to the next, within an update.
        self.is_resident = False
        # When its earliest call that awaits a backward pass began, on the engine's clock.
        self.first_call: int | None = None
        # The unit that came next the last time, in a forward and in a backward pass.
        self.successors: dict[str, GatheredUnit | None] = {}

    def prefetch(self) -> None:
        self._small.prefetch()
        self._large.prefetch()

    def gather(self) -> None:
        self._small.gather()
        self._large.gather()

    def rest(self) -> None:
        if not self.is_resident:
            self._large.free()

    def free(self, *, for_good: bool) -> None:
        self._small.free(for_good=for_good)
        self._large.free(for_good=for_good)
