"""A model's buffers, which every rank holds whole. The coordinator's count."""

import torch
from torch import nn

from lockstep.deferred import Deferred
from lockstep.internals.torch import is_persistent, own_buffers, put_buffer, version
from lockstep.ranks.team import Team
from lockstep.strategies.models.slots import HALF_TYPES


class Buffers:
    """Modules may replace a buffer at any time, so it is looked up by place."""

    def __init__(self, model: nn.Module, team: Team) -> None:
        self._team = team
        self._owners = {
            path: module
            for path, module in model.named_modules(remove_duplicate=False)
            if own_buffers(module)
        }
        self.arrival_dtypes = {key: buffer.dtype for key, buffer in self.persistent().items()}
        self._states: list[tuple[int, int]] = []

    def persistent(self) -> dict[str, torch.Tensor]:
        return {
            f"{path}.{name}".removeprefix("."): buffer
            for path, module in self._owners.items()
            for name, buffer in own_buffers(module).items()
            if is_persistent(module, name)
        }

    def arrive(self) -> None:
        """Move to the device with the coordinator's values. Half types widen, as running sums need. Collective."""
        moved: dict[int, torch.Tensor] = {}
        places = [(module, *item) for module in self._owners.values() for item in own_buffers(module).items()]
        for module, name, buffer in places:
            if id(buffer) not in moved:
                dtype = torch.float32 if buffer.dtype in HALF_TYPES else buffer.dtype
                real = buffer.compute() if isinstance(buffer, Deferred) else buffer
                moved[id(buffer)] = real.to(self._team.device, dtype)
                # A fixed random projection is as much a part of the model as a weight.
                self._team.broadcast_(moved[id(buffer)])
            put_buffer(module, name, moved[id(buffer)])
        self._states = self._read_states()

    def have_changed(self) -> bool:
        return self._team.size > 1 and self._read_states() != self._states

    def follow_coordinator(self) -> None:
        """One broadcast for all persistent buffers. Collective."""
        buffers = [buffer.detach() for buffer in self.persistent().values() if buffer.numel()]
        if buffers and self._team.size > 1:
            # The widest first, so that every piece starts at a multiple of its own width.
            buffers.sort(key=lambda buffer: -buffer.itemsize)
            packed = torch.cat([buffer.reshape(-1).contiguous().view(torch.uint8) for buffer in buffers])
            self._team.broadcast_(packed)
            for buffer, piece in zip(buffers, packed.split([b.nbytes for b in buffers]), strict=True):
                buffer.data.copy_(piece.view(buffer.dtype).view(buffer.shape))
        self._states = self._read_states()

    def _read_states(self) -> list[tuple[int, int]]:
        return [(id(buffer), version(buffer)) for buffer in self.persistent().values()]
