"""Taking a `Snapshot` of a job's parts, and checking that all ranks save the same thing."""

import operator
from collections.abc import Mapping
from typing import Any

import torch

from lockstep.checkpointing.format.manifest import checksum, new_header
from lockstep.checkpointing.parts import ObjectPart, Part
from lockstep.checkpointing.parts.live import LiveJob
from lockstep.checkpointing.snapshot import Snapshot
from lockstep.errors import CheckpointError, ConfigError, RankMismatchError
from lockstep.ranks.agreement import together
from lockstep.ranks.communicator import Communicator, describe_by_rank, name_ranks


def capture(
    job: LiveJob, parts: Mapping[str, Part], call: str, step: int, arguments: Mapping[str, Any]
) -> Snapshot:
    """Collective."""
    comm = job.comm
    rows = comm.roll_call(call, [job.is_mid_update()])
    if busy := [rank for rank, (is_busy,) in enumerate(rows) if is_busy]:
        raise CheckpointError(
            f"{call} was called between backward and step on {name_ranks(busy)}, and a checkpoint holds no "
            "gradients. Save after strategy.step, or drop them with strategy.zero_grad."
        )
    for part in parts.values():
        part.exchange_facts(loads=False)
    step, captures = together(
        comm, call, lambda: (check_step(step), {name: part.capture() for name, part in parts.items()})
    )
    fingerprints = {name: each.fingerprint for name, each in captures.items()}
    _require_agreement(comm, call, {"step": step, **arguments}, parts, fingerprints)
    header = new_header(
        step,
        f"torch {torch.__version__}",
        world_size=comm.size,
        data_parallel_size=job.mesh.data.size,
        seed=torch.initial_seed() if job.seed is None else job.seed,
    )
    items = [item for each in captures.values() for item in each.items]
    return Snapshot(header, {name: part.kind for name, part in parts.items()}, items)


def _require_agreement(
    comm: Communicator,
    call: str,
    arguments: dict[str, Any],
    parts: Mapping[str, Part],
    fingerprints: dict[str, str],
) -> None:
    digest = int(checksum(ascii([arguments, sorted(fingerprints.items())]).encode())[:12], 16)
    if len({theirs for (theirs,) in comm.roll_call(call, [digest])}) == 1:
        return
    everyone = comm.allgather_object((arguments, fingerprints))
    for key in arguments:
        seen = [repr(theirs[key]) for theirs, _ in everyone]
        if len(set(seen)) > 1:
            raise RankMismatchError(
                f"The ranks differ in {call}'s {key} ({describe_by_rank(seen)}). Give every rank the same."
            )
    for name, first in sorted(everyone[0][1].items()):
        if odd := [rank for rank, (_, theirs) in enumerate(everyone) if theirs[name] != first]:
            advice = "Give it the same settings on every rank"
            if isinstance(parts.get(name), ObjectPart):
                advice = f"If each rank has its own, pass {name}=lockstep.per_rank(...)"
            raise CheckpointError(
                f"The state of {name!r} on {name_ranks(odd)} differs from rank 0's, "
                f"so nothing was saved. {advice}."
            )


def check_step(step: Any) -> int:
    try:
        if not isinstance(step, bool) and 0 <= operator.index(step) <= 2**62:
            return operator.index(step)
    except TypeError:
        pass
    raise ConfigError(
        f"A step is a whole number from 0 up, but got {step!r}. Call handle.save(path, "
        "step) or manager.save(step)."
    )
