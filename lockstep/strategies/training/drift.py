"""Finding out what is amiss, once the checksum in a step's collective has shown that something is."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from lockstep.errors import LockstepError, RankMismatchError, abridge
from lockstep.ranks.agreement import are_alike
from lockstep.ranks.communicator import Communicator, describe_by_rank


@dataclasses.dataclass(kw_only=True)
class StepFacts:
    """One rank's view of an update that is about to be taken."""

    # Parameters whose compute copy was written to.
    lost_writes: list[str]
    # A checksum of the passes of sharded models, which differ between the stages of a pipeline.
    passes: int
    stage: int
    settings: dict[str, Any]
    # Of each weight that every rank holds whole, its norm. Of each other one, whether it was written to.
    weights: dict[str, float]
    has_late_gradients: bool


def require_agreement(comm: Communicator, call: str, mine: StepFacts) -> bool:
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
    if names := _differing([theirs.weights for theirs in everyone]):
        raise RankMismatchError(
            f"The ranks have changed weights in different ways ({abridge(names)}): in the loop, in the optimizer, "
            "or in a layer that writes to its weights, as Embedding(max_norm=...) does. Nothing was updated. "
            "Change weights inside `with strategy.edit(model):`, which gives all ranks the coordinator's values."
        )
    return any(theirs.has_late_gradients for theirs in everyone)


def lost_write_error(names: Iterable[str]) -> LockstepError:
    return LockstepError(
        f"A parameter was changed in place ({abridge(names)}), but on this backend the model computes with a "
        "copy of the master weights, so the change would be lost. Make it after step, "
        "inside `with strategy.edit(model):`. That also goes for a layer that writes to its weights in the "
        "forward pass, as Embedding(max_norm=...) does."
    )


def _differing(everyone: list[dict[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for theirs in everyone for name in theirs)
    first = everyone[0]
    return [
        name for name in names if not all(are_alike(first.get(name), other.get(name)) for other in everyone)
    ]
