"""Parts that hold only some of a model's tensors: the trained ones, or an average of them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from lockstep.checkpointing.format.reader import Reader
from lockstep.checkpointing.parts.base import Restoration
from lockstep.checkpointing.parts.live import LiveAverage
from lockstep.checkpointing.parts.model import ModelPart
from lockstep.errors import CheckpointError, abridge
from lockstep.shards import Shard
from lockstep.transfers import as_bytes

# Elements that are hashed at a time.
CHUNK = 2**20
ODD = 0x9E3779B97F4A7C15 - 2**64


def fingerprint_term(shard: Shard) -> torch.Tensor:
    """This rank's term of a sum that depends on each element and its place, and not on how the tensor is sharded."""
    flat = shard.data.detach().reshape(-1)
    total = torch.zeros((), dtype=torch.int64, device=flat.device)
    first, last = (len(flat) * replica // shard.replicas for replica in (shard.replica, shard.replica + 1))
    for start in range(first, last, CHUNK):
        values = flat[start : min(start + CHUNK, last)]
        # Equal values count as equal in any floating-point type.
        bits = values.float().view(torch.int32) if values.is_floating_point() else values.real
        places = shard.places(start, start + len(values))
        places.add_(1).mul_(ODD)
        total += places.bitwise_xor_(places >> 29).bitwise_or_(1).mul_(bits.long()).sum()
    return total


@dataclasses.dataclass
class TrainedOnlyPart(ModelPart):
    """Trained parameters, buffers and extra state, with a fingerprint of each frozen tensor."""

    _fingerprints: dict[str, int] = dataclasses.field(default_factory=dict)

    def exchange_facts(self, *, loads: bool) -> None:
        comm, model = self.comm, self.model
        # A checkpoint may be from before a parameter was unfrozen.
        names = model.arrival_dtypes.keys() - model.buffer_names if loads else model.frozen_names
        frozen = {key: shard for key, shard in model.shards().items() if key in names}
        for key, scales in model.frozen_extra_state().items():
            frozen[key] = Shard(
                shape=(scales.nbytes,), data=as_bytes(scales), replica=comm.rank, replicas=comm.size
            )
        terms = [fingerprint_term(shard).to(comm.device) for shard in frozen.values()]
        sums = torch.stack([torch.zeros((), dtype=torch.int64, device=comm.device), *terms])
        comm.roll_call(f"the fingerprints of {len(frozen)} frozen tensors")
        comm.allreduce_(sums)
        self._fingerprints = dict(zip(frozen, sums.tolist()[1:], strict=True))

    def _saved(self, shards: Mapping[str, Shard]) -> dict[str, Shard]:
        return {key: shard for key, shard in shards.items() if key not in self._fingerprints}

    def _extra_state(self) -> dict[str, Any]:
        return {
            key: value for key, value in self.model.extra_state().items() if key not in self._fingerprints
        }

    def _notes(self) -> dict[str, Any]:
        return {"frozen": self._fingerprints}

    def prepare(self, reader: Reader, state: Any) -> Restoration:
        if "frozen" not in state:
            full = ModelPart(self.name, self.comm, self.model, options=self.options)
            restoration, self.left_out = full.prepare(reader, state), full.left_out
            return restoration
        theirs, ours = state["frozen"], self._fingerprints
        # What it holds is loaded, even if that is still frozen here.
        loaded = reader.named_tensors(self.name).keys() | (
            self.model.arrival_dtypes.keys() - self.model.frozen_names
        )
        ours = self._fingerprints = {
            key: each for key, each in ours.items() if key in theirs or key not in loaded
        }
        odd = [key for key in theirs | ours if theirs.get(key) != ours.get(key)]
        if odd and self.options.strict:
            raise self._misfit(
                reader,
                f"It holds only what was trained, on other frozen weights than this model's ({abridge(odd)}). Build "
                "the model from the same base, in the same dtype and quantization.",
            )
        restoration = self._restoration(reader, state)
        if odd:
            restoration.skipped.append(f"Frozen weights that it was not trained on: {abridge(odd)}.")
        return restoration


@dataclasses.dataclass
class AveragePart(ModelPart):
    """An average. The model's buffers go with it, so that it reads and exports as a model."""

    average: LiveAverage = dataclasses.field(kw_only=True)

    def _saved(self, shards: Mapping[str, Shard]) -> dict[str, Shard]:
        buffers = {key: shard for key, shard in shards.items() if key in self.model.buffer_names}
        return self.average.shards() | buffers

    def _extra_state(self) -> dict[str, Any]:
        return {}

    def trained_since(self, reader: Reader) -> list[str]:
        return sorted(self.model.frozen_names & reader.named_tensors(self.name).keys())

    def _notes(self) -> dict[str, Any]:
        return {"updates": self.average.updates}

    def exchange_facts(self, *, loads: bool) -> None:
        counts = {
            count for (count,) in self.comm.roll_call("counting an average's updates", [self.average.updates])
        }
        if len(counts) > 1:
            raise CheckpointError(
                f"The ranks have updated {self.name!r} different numbers of times. Update it on all."
            )

    def prepare(self, reader: Reader, state: Any) -> Restoration:
        if "updates" not in state:
            raise self._misfit(reader, "It holds a model under that name, not an average.")
        weights = self._restoration(reader, state, leave=self.model.buffer_names)

        def apply() -> None:
            weights.apply()
            self.average.updates = state["updates"]

        return dataclasses.replace(weights, apply=apply)
