"""Parts that are plain values: schedulers, loaders, the user's own objects, random generators."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lockstep.checkpointing import values
from lockstep.checkpointing.live import LiveJob, Stateful
from lockstep.checkpointing.manifest import PartKind
from lockstep.checkpointing.parts.base import Capture, Part, Restoration
from lockstep.checkpointing.reader import SHARED_DOCUMENT, Reader, rank_document
from lockstep.data.batches import tensors_in
from lockstep.randomness import CPU, capture_generators, derive_seed, restore_generators, seed_generators
from lockstep.ranks.team import Team


class ObjectPart(Part):
    """Anything with a state dict that is equal on all ranks."""

    kind: PartKind = "object"

    def __init__(self, name: str, team: Team, target: Stateful) -> None:
        super().__init__(name, team)
        self.target = target

    def state_device(self) -> torch.device:
        # A module copies into its parameters and buffers, so their values need not lie on the GPU twice.
        module = self.target
        if isinstance(module, nn.Module) and type(module).load_state_dict is nn.Module.load_state_dict:
            own = [
                *module.named_parameters(remove_duplicate=False),
                *module.named_buffers(remove_duplicate=False),
            ]
            if module.state_dict().keys() <= dict(own).keys():
                return CPU
        return super().state_device()

    def capture(self) -> Capture:
        document = values.encode(self.target.state_dict(), self.name)
        items = []
        for item in self._items(SHARED_DOCUMENT, document):
            # The text follows each rank's order of keys, so it can't be written in slices.
            if item.bulk and item.name != SHARED_DOCUMENT:
                shard = dataclasses.replace(item.shard, replica=self.team.rank, replicas=self.team.size)
                items.append(item._replace(shard=shard))
            elif self.team.rank == 0:
                items.append(item)
        return Capture(items, document.fingerprint() if self.team.size > 1 else "")

    def prepare(self, reader: Reader, state: Any) -> Restoration:
        before = _snapshot_on_host(self.target.state_dict())
        return Restoration(
            lambda: self.target.load_state_dict(state), undo=lambda: self.target.load_state_dict(before())
        )


def _snapshot_on_host(state: Any) -> Callable[[], Any]:
    """Returns a function that gives `state` as it is now. Until then the copy takes no GPU memory."""
    on_gpu = [tensor for tensor in tensors_in(state) if tensor.is_cuda]
    parked = [(tensor.detach().cpu(), tensor.device) for tensor in on_gpu]
    snapshot = copy.deepcopy(
        state, {id(tensor): host for tensor, (host, _) in zip(on_gpu, parked, strict=True)}
    )
    return lambda: copy.deepcopy(snapshot, {id(host): host.to(device) for host, device in parked})


class PerRankPart(ObjectPart):
    kind: PartKind = "per_rank"

    def capture(self) -> Capture:
        document = values.encode(self.target.state_dict(), self.name)
        return Capture(self._items(rank_document(self.team.rank), document))

    def document(self, reader: Reader) -> str | None:
        if reader.manifest.world_size != self.team.size:
            raise self._misfit(
                reader,
                f"That part has a state for each of {reader.manifest.world_size} ranks, and there are now "
                f"{self.team.size}. Leave it out of the handle to resume at another world size.",
            )
        return rank_document(self.team.rank)


class GeneratorsPart(Part):
    kind: PartKind = "per_rank"

    def __init__(self, name: str, job: LiveJob) -> None:
        super().__init__(name, job.team)
        self._job = job

    def capture(self) -> Capture:
        document = values.encode(capture_generators(self.team.device), self.name)
        return Capture(self._items(rank_document(self.team.rank), document))

    def document(self, reader: Reader) -> str | None:
        saved = (reader.manifest.world_size, reader.manifest.data_parallel_size)
        return (
            rank_document(self.team.rank)
            if saved == (self.team.size, self._job.data_parallel_size())
            else None
        )

    def prepare(self, reader: Reader, state: Any) -> Restoration:
        def apply() -> None:
            seed = reader.manifest.seed if self._job.seed is None else self._job.seed
            # First in any case: the checkpoint may lack the generator of this kind of device.
            seed_generators(
                derive_seed(seed, reader.manifest.step, self._job.data_parallel_rank()), self.team.device
            )
            if state is not None:
                restore_generators(state, self.team.device)

        return Restoration(apply)
