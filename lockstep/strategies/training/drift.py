"""Finding out what is amiss, once the checksum in a step's collective has shown that something is."""

import dataclasses
import zlib
from typing import Any

import torch

from lockstep.errors import CheckpointError, RankMismatchError
from lockstep.ranks.agreement import are_alike
from lockstep.ranks.communicator import Communicator, describe_by_rank
from lockstep.strategies.guards.audit import WriteAudit
from lockstep.strategies.guards.writes import different_writes_error, lost_write_error


@dataclasses.dataclass(kw_only=True)
class StepFacts:
    """One rank's view of an update that is about to be taken."""

    # Parameters whose change has missed their master weights.
    lost_writes: list[str]
    # A checksum of the passes of sharded models, which differ between the stages of a pipeline.
    passes: int
    stage: int
    settings: dict[str, Any]
    # Fingerprints, of the weights that were written to and at times of all that every rank holds whole.
    weights: dict[str, float]
    has_late_gradients: bool


def require_agreement(comm: Communicator, call: str, mine: StepFacts, audit: WriteAudit) -> bool:
    """Raise on all ranks for what would spoil the update. Returns whether a rank has late gradients. Collective."""
    everyone = comm.exchange(f"{call}, comparing the ranks", mine)
    if lost := dict.fromkeys(name for theirs in everyone for name in theirs.lost_writes):
        raise lost_write_error(lost)
    if len({(each.stage, each.passes) for each in everyone}) > len({each.stage for each in everyone}):
        raise RankMismatchError(
            "The ranks called different sharded models, or different parts of one, so their collectives mixed up "
            "blocks. Nothing was updated. Under FSDP and ZeRO-3, every rank must join each call of a model from "
            "outside; inside one, ranks may skip different blocks."
        )
    if names := _differing([theirs.settings for theirs in everyone]):
        values = describe_by_rank([repr(theirs.settings.get(names[0])) for theirs in everyone])
        raise RankMismatchError(
            f"The ranks have different values for {names[0]} ({values}), so their weights would drift apart. "
            "Nothing was updated. Step schedulers on every rank, and on a value that all share, such as "
            "strategy.mean(loss). strategy.sync_optimizer(optimizer) gives all ranks the coordinator's settings."
        )
    if names := _differing_weights([(theirs.stage, theirs.weights) for theirs in everyone], audit):
        raise different_writes_error(names)
    return any(theirs.has_late_gradients for theirs in everyone)


def require_same_weights(comm: Communicator, call: str, audit: WriteAudit, stage: int) -> None:
    """Before weights are saved: an alias that the user has kept can change a replica and leave no trace. Collective."""
    audit.collect()
    lost = [*audit.lost, *audit.former.written()]
    tensors = audit.written | audit.replicas(trained_only=False) if comm.size > 1 else {}
    values = (
        torch.stack([each.to(comm.device, torch.float64) for each in tensors.values()]).tolist()
        if tensors
        else []
    )
    mine = dict(zip(tensors, values, strict=True))
    found = comm.roll_call(call, [zlib.crc32(repr(mine).encode()), len(lost)])
    if all(theirs == [found[0][0], 0] for theirs in found):
        return
    everyone = comm.allgather_object((lost, (stage, mine)))
    if names := dict.fromkeys(name for theirs, _ in everyone for name in theirs):
        raise CheckpointError(str(lost_write_error(names)))
    if odd := _differing_weights([weights for _, weights in everyone], audit):
        raise CheckpointError(str(different_writes_error(odd)))


def _differing_weights(by_rank: list[tuple[int, dict[str, float]]], audit: WriteAudit) -> list[str]:
    """Within each pipeline stage. Collective."""
    stages = [[weights for own, weights in by_rank if own == stage] for stage in sorted(dict(by_rank))]
    if names := [name for stage in stages for name in _differing(stage)]:
        return names
    # A large weight's fingerprint hardly shows a difference that is far above its elements' rounding.
    unequal = {
        name for stage in stages for name in stage[0] if len({repr(each.get(name)) for each in stage}) > 1
    }
    return audit.even_out(unequal)


def _differing(everyone: list[dict[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for theirs in everyone for name in theirs)
    first = everyone[0]
    return [
        name for name in names if not all(are_alike(first.get(name), other.get(name)) for other in everyone)
    ]
