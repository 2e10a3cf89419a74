"""A model's buffers, which every rank holds whole."""

from collections.abc import Container

import torch
from torch import nn

from lockstep.deferred import Deferred
from lockstep.internals.torch import is_persistent, may_hold_buffers, own_buffers, plain_name, put_buffer
from lockstep.models.parameters import HALF_TYPES
from lockstep.ranks.communicator import Communicator

# A module, and the name of one of its own buffers.
Place = tuple[nn.Module, str]


class Buffers:
    """Modules may replace a buffer at any time, so it is looked up by place."""

    def __init__(self, model: nn.Module, comm: Communicator, sources: dict[nn.Module, int]) -> None:
        """`sources` has the rank that stands in for the coordinator, for modules on another pipeline stage."""
        self._comm = comm
        self._sources = sources
        self._model = model
        self.find_owners()
        self.arrival_dtypes = {key: buffer.dtype for key, buffer in self.persistent().items()}

    def find_owners(self) -> None:
        modules = self._model.named_modules(remove_duplicate=False)
        self._owners = {path: module for path, module in modules if may_hold_buffers(module)}

    def source_of(self, module: nn.Module) -> int:
        return self._sources.get(module, 0)

    def places(self) -> dict[str, Place]:
        """Of the persistent ones, by their keys in a state dict."""
        return {
            plain_name(f"{path}.{name}"): (module, name)
            for path, module in self._owners.items()
            for name in own_buffers(module)
            if is_persistent(module, name)
        }

    def unsaved_places(self) -> set[Place]:
        return {
            (m, name) for m in self._owners.values() for name in own_buffers(m) if not is_persistent(m, name)
        }

    def persistent(self) -> dict[str, torch.Tensor]:
        return {key: own_buffers(module)[name] for key, (module, name) in self.places().items()}

    def materialize(self, own: Container[Place] = ()) -> None:
        """Move to the device, with the coordinator's values except in the places `own`. Collective.

        Half types widen, as running sums need.
        """
        moved: dict[int, torch.Tensor] = {}
        places = [(module, *item) for module in self._owners.values() for item in own_buffers(module).items()]
        for module, name, buffer in places:
            if id(buffer) not in moved:
                dtype = torch.float32 if buffer.dtype in HALF_TYPES else buffer.dtype
                real = buffer.compute() if isinstance(buffer, Deferred) else buffer
                moved[id(buffer)] = real.to(self._comm.device, dtype)
                # A fixed random projection is as much a part of the model as a weight.
                if (module, name) not in own:
                    self._comm.broadcast_(moved[id(buffer)])
            put_buffer(module, name, moved[id(buffer)])
