"""A model's buffers, which every rank holds whole. The coordinator's values are the ones that count."""

import itertools
from typing import Any

import torch
from torch import nn

from lockstep.deferred import Deferred
from lockstep.errors import abridge, warn
from lockstep.internals.torch import (
    forward_pre_hooks,
    is_persistent,
    may_hold_buffers,
    own_buffers,
    plain_name,
    put_buffer,
)
from lockstep.ranks.communicator import Communicator
from lockstep.strategies.models.parameters import HALF_TYPES
from lockstep.transfers import as_bytes


class Buffers:
    """Modules may replace a buffer at any time, so it is looked up by place."""

    def __init__(self, model: nn.Module, comm: Communicator, sources: dict[nn.Module, int]) -> None:
        """`sources` has the rank that stands in for the coordinator, for modules on another pipeline stage."""
        self._comm = comm
        self._sources = sources
        self._model = model
        self.find_owners()
        self.arrival_dtypes = {key: buffer.dtype for key, buffer in self.persistent().items()}
        # The values that all ranks last agreed on. A write through `data` leaves no other trace.
        self._agreed: torch.Tensor | None = None
        self._has_warned = False

    def find_owners(self) -> None:
        modules = self._model.named_modules(remove_duplicate=False)
        self._owners = {path: module for path, module in modules if may_hold_buffers(module)}

    def persistent(self) -> dict[str, torch.Tensor]:
        return {
            plain_name(f"{path}.{name}"): buffer
            for path, module in self._owners.items()
            for name, buffer in own_buffers(module).items()
            if is_persistent(module, name)
        }

    def materialize(self) -> None:
        """Move to the device with the coordinator's values. Half types widen, as running sums need. Collective."""
        moved: dict[int, torch.Tensor] = {}
        places = [(module, *item) for module in self._owners.values() for item in own_buffers(module).items()]
        for module, name, buffer in places:
            if id(buffer) not in moved:
                dtype = torch.float32 if buffer.dtype in HALF_TYPES else buffer.dtype
                real = buffer.compute() if isinstance(buffer, Deferred) else buffer
                moved[id(buffer)] = real.to(self._comm.device, dtype)
                # A fixed random projection is as much a part of the model as a weight.
                self._comm.broadcast_(moved[id(buffer)])
            put_buffer(module, name, moved[id(buffer)])
        self._agreed = self._pack() if self._comm.size > 1 else None

    def have_changed(self) -> Any:
        """A truth value that may lie on the device, so that asking doesn't wait for it."""
        now, agreed = self._pack(), self._agreed
        if now is None or agreed is None or len(now) != len(agreed):
            return now is not None
        return (now != agreed).any()

    def warn_of_sums(self) -> None:
        """Call this once they have changed. Batch statistics and power iterations lose nothing that matters."""
        if self._has_warned or self._comm.rank or self._agreed is None:
            return
        expected = {
            id(b) for m in self._owners.values() if _keeps_estimates(m) for b in own_buffers(m).values()
        }
        buffers = self._widest_first()
        names = {id(buffer): name for name, buffer in self.persistent().items()}
        if all(id(buffer) in expected for buffer in buffers) or sum(b.nbytes for b in buffers) != len(
            self._agreed
        ):
            return
        pairs = zip(buffers, self._agreed.split([buffer.nbytes for buffer in buffers]), strict=True)
        others = [(buffer, old) for buffer, old in pairs if id(buffer) not in expected]
        differences = [(as_bytes(buffer).to(old.device) != old).any() for buffer, old in others]
        flags = torch.stack(differences).tolist()
        if changed := [names[id(buffer)] for (buffer, _), flag in zip(others, flags, strict=True) if flag]:
            self._has_warned = True
            warn(
                f"Buffers changed during an update ({abridge(changed)}), and all ranks now get the coordinator's. "
                "If they add up what the batches hold, as counts or a codebook do, the other ranks' part is lost: "
                "sum each increment over the ranks first, with strategy.allreduce."
            )

    def follow_coordinator(self) -> None:
        """One broadcast for all persistent buffers, or one for each stretch of a pipeline stage's. Collective."""
        packed = self._pack()
        # Buffers that grow on their own can't be shared, and must not be sent as if they could.
        self._comm.roll_call(f"step, with {0 if packed is None else len(packed)} bytes of buffers")
        if packed is not None:
            buffers, start = self._widest_first(), 0
            source_of = {
                id(b): self._sources.get(m, 0) for m in self._owners.values() for b in own_buffers(m).values()
            }
            for source, stretch in itertools.groupby(buffers, lambda buffer: source_of[id(buffer)]):
                size = sum(buffer.nbytes for buffer in stretch)
                self._comm.broadcast_(packed[start : start + size], source)
                start += size
            for buffer, piece in zip(buffers, packed.split([b.nbytes for b in buffers]), strict=True):
                buffer.data.copy_(piece.view(buffer.dtype).view(buffer.shape))
        self._agreed = packed

    def _widest_first(self) -> list[torch.Tensor]:
        """So that each one's bytes start at a multiple of its own width."""
        buffers = [buffer for buffer in self.persistent().values() if buffer.numel()]
        return sorted(buffers, key=lambda buffer: -buffer.itemsize)

    def _pack(self) -> torch.Tensor | None:
        pieces = [
            buffer.detach().reshape(-1).contiguous().view(torch.uint8) for buffer in self._widest_first()
        ]
        return torch.cat([piece.to(self._comm.device) for piece in pieces]) if pieces else None


def _keeps_estimates(module: nn.Module) -> bool:
    has_spectral_norm = any(
        "SpectralNorm" in type(part).__name__ for part in (module, *forward_pre_hooks(module))
    )
    return has_spectral_norm or "running_var" in own_buffers(module)
