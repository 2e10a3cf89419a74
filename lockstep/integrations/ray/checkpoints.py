"""Lockstep's checkpoints as Ray's. Workers write straight into the run's folder, and Ray keeps the list."""

import posixpath
import re
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lockstep.checkpointing import CheckpointHandle, open_folder
from lockstep.checkpointing.export import ExportOption
from lockstep.checkpointing.format import layout
from lockstep.checkpointing.format.faults import DamagedCheckpointError, on_coordinator, together
from lockstep.checkpointing.format.manifest import MANIFEST
from lockstep.checkpointing.handle import check_step
from lockstep.errors import CheckpointError, ConfigError, LockstepError, require_extra, warn
from lockstep.internals.ray import RunStorage, run_storage

# A step may be reported twice, and Ray deletes by name, so each save gets a name of its own.
NAME = re.compile(r"step-(?P<step>[0-9]{8,})-(?P<run>[0-9a-f]{8})-[0-9a-f]{8}")


def report(
    handle: CheckpointHandle,
    step: int,
    metrics: Mapping[str, Any] | None = None,
    *,
    wait: bool = True,
    export: ExportOption = None,
) -> None:
    """Save a checkpoint into the Ray run's storage, and report it. Collective.

    Args:
        handle: What `strategy.create_checkpoint_handle` returned.
        step: What `resume` will return. It is also reported as a metric.
        metrics: Numbers, tensors or strings. Ray keeps the coordinator's.
        wait: With False, return once the state is copied. Ray learns of the checkpoint when it is whole.
        export: As for `CheckpointHandle.save`.

    Raises:
        LockstepError: This is no Ray Train worker.
        ConfigError: Ray can't store a metric.
        CheckpointError: The save failed.
    """
    storage = _worker_storage(handle, "report(handle, step, metrics)")
    import ray.train

    comm = handle.comm
    comm.roll_call("report")
    step, metrics = together(comm, "report", lambda: (check_step(step), _check_metrics(metrics)))
    if not wait and comm.for_background() is None:
        warn("This strategy can't commit a checkpoint in the background, so report waits for it.")
        wait = True
    name = comm.broadcast_object(f"step-{step:08d}-{storage.run_id[:8]}-{secrets.token_hex(4)}")
    checkpoint = _checkpoint(storage, name)
    committed = handle.save(checkpoint, step, wait=wait, export=export)

    def once_committed(*_: Any) -> Any:
        committed.result()
        return checkpoint

    modes = ray.train.CheckpointUploadMode
    ray.train.report(
        {"step": step, **metrics},
        checkpoint,
        checkpoint_dir_name=name,
        checkpoint_upload_mode=modes.NO_UPLOAD if wait else modes.ASYNC,
        checkpoint_upload_fn=None if wait else once_committed,
        # What Ray takes for a local copy is the checkpoint itself.
        delete_local_checkpoint_after_upload=False,
    )


def resume(handle: CheckpointHandle) -> int:
    """Load the run's latest good checkpoint into `handle`, and return its step, or 0 where Ray has none. Collective.

    Raises:
        LockstepError: This is no Ray Train worker.
        CheckpointError: All checkpoints are damaged, or the latest doesn't fit the parts.
    """
    storage = _worker_storage(handle, "resume(handle)")
    handle.comm.roll_call("resume")
    handle.wait()
    names = on_coordinator(handle.comm, "resume", lambda: _take_stock(storage))
    damage = []
    for name in names:
        try:
            return handle.load(_checkpoint(storage, name))
        except DamagedCheckpointError as error:
            damage.append(str(error))
            warn(f"Passing over the DAMAGED checkpoint {name}. {error}")
    if damage:
        raise CheckpointError(
            f"The Ray run in {storage.path} has checkpoints, but none is good. {' '.join(damage[:3])} "
            "Restore one from a copy, or start from step 0 under another RunConfig(name=...)."
        )
    return 0


def _take_stock(storage: RunStorage) -> list[str]:
    """Remove what dead workers left, and return the names of Ray's checkpoints, latest first."""
    import ray.train

    def name_of(checkpoint: Any) -> str:
        return posixpath.relpath(checkpoint.path, storage.path)

    # This waits until Ray has taken in all earlier reports.
    kept = ray.train.get_all_reported_checkpoints(ray.train.CheckpointConsistencyMode.COMMITTED)
    names = [name_of(entry.checkpoint) for entry in kept]
    try:
        _remove_orphans(storage, names)
    except (CheckpointError, OSError) as error:
        warn(f"Unreported checkpoints remain. {error}")
    if (latest := ray.train.get_checkpoint()) is None:
        return []
    earlier = sorted(filter(NAME.fullmatch, names), reverse=True)
    return list(dict.fromkeys([name_of(latest), *earlier]))


def _remove_orphans(storage: RunStorage, known: list[str]) -> None:
    """Ray never deletes what it was not told of. A whole checkpoint of another `fit` stays in any case."""
    root = open_folder(_checkpoint(storage, ""))
    for name in root.entries().keys() - known:
        if match := NAME.fullmatch(name):
            folder = root.child(name)
            if match["run"] == storage.run_id[:8] or not (
                folder.exists(MANIFEST)
                or any(layout.was_committed(folder, i) for i in layout.save_ids(folder))
            ):
                storage.filesystem.delete_dir(posixpath.join(storage.path, name))


def _checkpoint(storage: RunStorage, name: str) -> Any:
    import ray.train

    return ray.train.Checkpoint(posixpath.join(storage.path, name), storage.filesystem)


def _worker_storage(handle: object, right_call: str) -> RunStorage:
    require_extra("ray", "ray", "Ray Train")
    if not isinstance(handle, CheckpointHandle):
        raise ConfigError(
            f"Expected a checkpoint handle, not a {type(handle).__name__}. Call it as {right_call}, with "
            "what strategy.create_checkpoint_handle returned."
        )
    if (storage := run_storage()) is None:
        raise LockstepError(
            f"{right_call} works only in a Ray Train worker, such as one that create_trainer starts. "
            "Elsewhere, use lockstep.CheckpointManager."
        )
    return storage


def _check_metrics(metrics: Any) -> dict[str, Any]:
    if not isinstance(metrics, Mapping | None):
        raise ConfigError(
            f"report's metrics are a dict, not a {type(metrics).__name__}. Call it as "
            'report(handle, step, {"loss": loss}).'
        )
    return _plain(metrics or {}, "metrics")


def _plain(value: Any, label: str) -> Any:
    """Ray refuses tensors, and its controller fails on what it can't write as JSON."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item, f"{label}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, label) for item in value]
    if not isinstance(value, str | int | float | None):
        raise ConfigError(
            f"report's {label} is a {type(value).__name__}, which Ray can't store. Pass numbers, tensors or "
            "strings, such as result.loss."
        )
    return value
