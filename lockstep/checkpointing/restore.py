"""One load. All is read and checked on all ranks before any live state changes."""

import logging
import math
from collections.abc import Sequence

import torch

from lockstep.checkpointing.format.manifest import Manifest
from lockstep.checkpointing.format.reader import Reader, read_manifest
from lockstep.checkpointing.parts import AveragePart, ModelPart, ObjectPart, Part, Restoration
from lockstep.checkpointing.parts.base import LoadOptions
from lockstep.checkpointing.parts.live import LiveJob
from lockstep.checkpointing.parts.optimizer import OptimizerPart
from lockstep.checkpointing.storage import Folder
from lockstep.errors import CheckpointError, ConfigError, abridge
from lockstep.ranks.agreement import on_coordinator, together
from lockstep.ranks.communicator import Communicator
from lockstep.transfers import wait_for_stream

logger = logging.getLogger("lockstep")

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
    reader.is_known_complete = True
    return reader


def restore(job: LiveJob, reader: Reader, parts: Sequence[Part], options: LoadOptions) -> Manifest:
    comm, folder = job.comm, reader.folder
    for part in parts:
        part.options = options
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
    if comm.rank == 0:
        _log_differences(folder, plan)
    return reader.manifest


def _log_differences(folder: Folder, plan: LoadPlan) -> None:
    if replaced := [f"{part.name}'s {each}" for part, step in plan for each in dict.fromkeys(step.replaced)]:
        logger.warning(
            "The checkpoint at %s replaced this job's settings: %s. To keep them, pass hyperparameters='current'.",
            folder,
            abridge(replaced),
        )
    for part, step in plan:
        if step.skipped:
            logger.warning("Not loaded into %r from %s: %s", part.name, folder, " ".join(step.skipped))


def _prepare(reader: Reader, parts: Sequence[Part]) -> LoadPlan:
    held = [part for part in parts if _is_held(reader, part)]
    wanted = {part.name: document for part in held if (document := part.document(reader))}
    states = reader.read_documents(wanted, {part.name: part.state_device() for part in held})
    plan, names = LoadPlan(), {part.name for part in held}
    # Models first: that it is another model says more than what follows from it for the optimizer.
    for part in sorted(parts, key=lambda part: not isinstance(part, ModelPart)):
        if isinstance(part, OptimizerPart):
            models = [
                each for each, _ in plan if isinstance(each, ModelPart) and not isinstance(each, AveragePart)
            ]
            part.fresh = {
                key for each in models if each.model is part.optimizer.model for key in each.left_out
            }
        if part.name in names or not part.needs_saved_state:
            plan.append((part, part.prepare(reader, states.get(part.name))))
        else:
            plan.append((part, Restoration(lambda: None, skipped=["anything, since it has no such part."])))
    return plan


def _is_held(reader: Reader, part: Part) -> bool:
    """Raises where the checkpoint lacks the part, and the load needs it."""
    saved = reader.manifest.parts.get(part.name)
    if saved and saved.kind == part.kind:
        return True
    if not part.options.strict or not part.needs_saved_state:
        return False
    if saved:
        raise CheckpointError(
            f"The checkpoint at {reader.folder} holds {part.name!r} as {KIND_NAMES[saved.kind]}, but the "
            f"handle has {KIND_NAMES[part.kind]}. Nothing was changed. "
            "lockstep.read_state_dict reads any part."
        )
    held = [name for name in reader.manifest.parts if not name.startswith(".")]
    raise CheckpointError(
        f"The checkpoint at {reader.folder} has no part {part.name!r}, and nothing was changed. It "
        f"holds {held}. Name the parts to load with only=[...]."
    )


def _read(reader: Reader, plan: LoadPlan, local_ranks: int) -> None:
    requests = [request for _, step in plan for request in step.requests]
    full = sum(math.prod(request.tensor.shape) * request.out.itemsize for request in requests)
    # Ranks that hold replicas read the same bytes, which the page cache then gets from the disk only once.
    is_sole = sum(request.out.nbytes for request in requests) * local_ranks <= UNEVEN_SHARDS * full
    if is_sole:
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
