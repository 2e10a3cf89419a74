"""Parts that are plain values: schedulers, loaders, the user's own objects, random generators."""

import copy
import dataclasses
from typing import Any

from lockstep.checkpointing import values
from lockstep.checkpointing.live import LiveJob, Stateful
from lockstep.checkpointing.manifest import PartKind
from lockstep.checkpointing.parts.base import Capture, Part, Restoration
from lockstep.checkpointing.reader import SHARED_DOCUMENT, Reader, rank_document
from lockstep.randomness import capture_generators, derive_seed, restore_generators, seed_generators
from lockstep.ranks.team import Team


class ObjectPart(Part):
    """Anything with a state dict that is equal on all ranks."""

    kind: PartKind = "object"

    def __init__(self, name: str, team: Team, target: Stateful) -> None:
        super().__init__(name, team)
        self.target = target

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
        before = copy.deepcopy(self.target.state_dict())
        return Restoration(
            lambda: self.target.load_state_dict(state), undo=lambda: self.target.load_state_dict(before)
        )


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
