"""Lockstep's checkpoints as Ray's. Workers write straight into the run's folder, and Ray keeps the list."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lockstep import spans
from lockstep.checkpointing import CheckpointHandle
from lockstep.checkpointing.capture import check_step
from lockstep.checkpointing.export import ExportOption
from lockstep.checkpointing.history import History
from lockstep.checkpointing.run import Run, require_new_root
from lockstep.errors import ConfigError, LockstepError, require_extra, warn
from lockstep.integrations.ray.series import RaySeries
from lockstep.internals.ray import run_storage
from lockstep.monitoring.stats import as_figures
from lockstep.ranks.agreement import on_coordinator, together

# What errors tell the user to write.
ADVICE = "resume(handle, {})", "another RunConfig(name=...)"


@spans.CHECKPOINT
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
        metrics: Numbers, tensors or strings. Ray keeps the coordinator's. With `log_with`, the figures of
            `strategy.stats` since the last report are added.
        wait: With False, return once the state is copied. Ray learns of the checkpoint when it is complete.
        export: As for `CheckpointHandle.save`.

    Raises:
        LockstepError: This is no Ray Train worker.
        ConfigError: Ray can't store a metric.
        CheckpointError: The save failed, or the folder holds a run that this job doesn't continue.
    """
    run, series = _run_of(handle, "report(handle, step, metrics)")
    import ray.train

    comm = handle.comm
    comm.roll_call("report")
    step, metrics = together(comm, "report", lambda: (check_step(step), _check_metrics(metrics)))
    job: Any = handle.job
    if job.monitor.reports.sinks:
        metrics = as_figures(job.monitor.stats("report")) | metrics
    if not wait and comm.for_background() is None:
        warn("This strategy can't commit a checkpoint in the background, so report waits for it.")
        wait = True
    on_coordinator(comm, "report", series.remove_orphans)
    entry = comm.broadcast_object(series.entry(step))
    checkpoint = series.checkpoint(entry.name)
    committed = run.save(entry, wait=wait, export=export)

    def once_committed(*_: Any) -> Any:
        committed.result()
        return checkpoint

    modes = ray.train.CheckpointUploadMode
    ray.train.report(
        {"step": step, **metrics},
        checkpoint,
        checkpoint_dir_name=entry.name,
        checkpoint_upload_mode=modes.NO_UPLOAD if wait else modes.ASYNC,
        checkpoint_upload_fn=None if wait else once_committed,
        # What Ray takes for a local copy is the checkpoint itself.
        delete_local_checkpoint_after_upload=False,
    )


def snapshot(handle: CheckpointHandle, step: int) -> None:
    """Keep the state of `handle` as `step` in shared memory, as `CheckpointManager.snapshot` does. Collective.

    Raises:
        LockstepError: This is no Ray Train worker.
        CheckpointError: Shared memory is too small, or as for `report`.
    """
    _run_of(handle, "snapshot(handle, step)")[0].snapshot(step)


def resume(handle: CheckpointHandle, step: int | None = None, *, hyperparameters: str = "saved") -> int:
    """Load the run's latest good snapshot or checkpoint into `handle`, and return its step, or 0. Collective.

    `step` and `hyperparameters` are those of `CheckpointManager.resume`.

    Raises:
        LockstepError: This is no Ray Train worker.
        CheckpointError: All checkpoints are damaged, or the latest doesn't fit the parts.
    """
    run, series = _run_of(handle, "resume(handle)")
    handle.comm.roll_call("resume")
    handle.wait()
    on_coordinator(handle.comm, "resume", series.fetch_reported)
    return run.resume(step, hyperparameters)


def check_before_first_update(history: History) -> None:
    """So that a forgotten `resume` costs no more than that."""

    def check() -> None:
        if storage and not history.knows((series := RaySeries(storage)).root.identity):
            require_new_root(series, *ADVICE)

    storage = run_storage()
    history.checks.append(check)


def _run_of(handle: CheckpointHandle, right_call: str) -> tuple[Run, RaySeries]:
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
    if storage.path not in handle.runs:
        handle.runs[storage.path] = Run(handle, RaySeries(storage), *ADVICE)
    return handle.runs[storage.path], handle.runs[storage.path].series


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
