"""One load. All is read and checked on all ranks before any live state changes."""

import math
from collections.abc import Sequence

import torch

from lockstep.checkpointing.format.faults import on_coordinator, together
from lockstep.checkpointing.format.reader import Reader, read_manifest
from lockstep.checkpointing.parts import AveragePart, ModelPart, ObjectPart, Part, Restoration
from lockstep.checkpointing.parts.live import LiveJob
from lockstep.checkpointing.storage import Folder
from lockstep.errors import CheckpointError, ConfigError
from lockstep.ranks.communicator import Communicator
from lockstep.transfers import wait_for_stream

KIND_NAMES = {
    "model": "a prepared model",
    "optimizer": "a prepared optimizer",
    "object": "an ordinary object",
    "per_rank": "a per_rank object",
}

# How much more than an even share a rank may read, and still count as holding a shard of everything.
UNEVEN_SHARDS = 1.25

LoadPlan = list[tuple[Part, Restoration]]


def open_together(comm: Communicator, call: str, folder: Folder) -> Reader:
    """Only the coordinator reads the manifest and checks the sizes, so that all ranks see the same."""
    raw = on_coordinator(comm, call, lambda: read_manifest(folder))
    reader = together(comm, call, lambda: Reader.open(folder, raw))
    together(comm, call, lambda: None if comm.rank else reader.check_sizes())
    reader.is_known_whole = True
    return reader


def restore(job: LiveJob, folder: Folder, parts: Sequence[Part]) -> int:
    return restore_from(job, open_together(job.comm, "load", folder), parts)


def restore_from(job: LiveJob, reader: Reader, parts: Sequence[Part]) -> int:
    comm, folder = job.comm, reader.folder
    plan = together(comm, "load", lambda: _prepare(reader, parts))
    # The reading threads don't wait for this stream, which may still be using memory that `plan` just got.
    wait_for_stream(comm.device)
    together(comm, "load", lambda: _read(reader, plan, comm.local_size))
    # Objects come first: they are the ones that may refuse a state, and they can be put back. And an
    # optimizer that comes later has the last word on learning rates, whatever a scheduler did to them.
    objects = [(part, step) for part, step in plan if isinstance(part, ObjectPart)]
    objects.sort(key=lambda pair: isinstance(pair[0].target, torch.optim.Optimizer))
    _apply_or_undo(comm, folder, [*objects])
    job.discard_gradients()
    rest = [step for part, step in plan if not isinstance(part, ObjectPart)]
    try:
        together(comm, "load", lambda: [step.apply() for step in rest])
    except (CheckpointError, ConfigError) as error:
        raise _partly_loaded(folder, error) from error
    finally:
        for part in parts:
            if isinstance(part, ModelPart) and not isinstance(part, AveragePart):
                part.model.publish()
    return reader.manifest.step


def _prepare(reader: Reader, parts: Sequence[Part]) -> LoadPlan:
    for part in parts:
        if part.name not in reader.manifest.parts:
            held = [name for name in reader.manifest.parts if not name.startswith(".")]
            raise CheckpointError(
                f"The checkpoint at {reader.folder} has no part {part.name!r}, and nothing was changed. It "
                f"holds {held}. Name the parts to load with only=[...]."
            )
        if (kind := reader.part(part.name).kind) != part.kind:
            raise CheckpointError(
                f"The checkpoint at {reader.folder} holds {part.name!r} as {KIND_NAMES[kind]}, but the "
                f"handle has {KIND_NAMES[part.kind]}. Nothing was changed. "
                "lockstep.read_state_dict reads any part."
            )
    wanted = {part.name: document for part in parts if (document := part.document(reader))}
    states = reader.read_documents(wanted, {part.name: part.state_device() for part in parts})
    # Models first: that it is another model says more than what follows from it for the optimizer.
    ordered = sorted(parts, key=lambda part: not isinstance(part, ModelPart))
    return [(part, part.prepare(reader, states.get(part.name))) for part in ordered]


def _read(reader: Reader, plan: LoadPlan, local_ranks: int) -> None:
    requests = [request for _, step in plan for request in step.requests]
    whole = sum(math.prod(request.tensor.shape) * request.out.itemsize for request in requests)
    # Ranks that hold replicas read the same bytes, which the page cache then gets from the disk only once.
    is_sole = sum(request.out.nbytes for request in requests) * local_ranks <= UNEVEN_SHARDS * whole
    # Another library's checkpoint has only a path, and that library's way to read it.
    if is_sole and isinstance(reader.folder, Folder):
        reader.folder = reader.folder.for_sole_reader()
    reader.read(requests)


def _apply_or_undo(comm: Communicator, folder: Folder, plan: LoadPlan) -> None:
    touched: list[Restoration] = []

    def apply() -> None:
        for part, step in plan:
            touched.append(step)
            try:
                step.apply()
            except Exception as error:
                raise CheckpointError(
                    f"{part.name!r} refused its state: {type(error).__name__}: {error}"
                ) from error

    try:
        together(comm, "load", apply)
    except CheckpointError as error:
        try:
            together(comm, "load", lambda: [step.undo() for step in touched if step.undo])
        except (CheckpointError, ConfigError):
            raise _partly_loaded(folder, error) from error
        raise CheckpointError(
            f"The checkpoint at {folder} was not loaded, and nothing was changed. {error}"
        ) from error


def _partly_loaded(folder: Folder, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint at {folder} was PARTLY loaded: the live state is now a mixture. Load another "
        f"checkpoint or start again before you train. {error}"
    )
