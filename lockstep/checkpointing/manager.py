"""A series of checkpoints: saving by step, resuming from the newest good one, and stopping when asked."""

import dataclasses
import functools
import math
import numbers
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import torch

from lockstep import spans
from lockstep.checkpointing.capture import check_step
from lockstep.checkpointing.export import ExportOption, ExportOptions
from lockstep.checkpointing.handle import CheckpointHandle
from lockstep.checkpointing.history import History
from lockstep.checkpointing.retention import Retention, prune
from lockstep.checkpointing.run import Run
from lockstep.checkpointing.series import Series
from lockstep.checkpointing.signals import stop_signals
from lockstep.checkpointing.storage import Folder, Location, open_folder
from lockstep.checkpointing.writer import tidy_up
from lockstep.errors import ConfigError, warn
from lockstep.ranks.agreement import together
from lockstep.ranks.communicator import Communicator


class CheckpointManager:
    """A series of checkpoints, one folder for each step. Building one is not collective.

    If the root holds checkpoints and the job doesn't resume, its first update or save raises `CheckpointError`.

    Args:
        handle: What `strategy.create_checkpoint_handle` returned.
        root: The folder or fsspec URL that holds the series.
        keep: How many good checkpoints to keep. None keeps all.
        keep_every: Also keep the steps that this divides.
        keep_best: Also keep so many with the lowest `score`.
        storage_options: For the URL's fsspec file system.
        export: As for `CheckpointHandle.save`, at every save.

    Raises:
        ConfigError: An argument is malformed.

    Examples:
        >>> handle = strategy.create_checkpoint_handle(strategy.prepare_eval(torch.nn.Linear(4, 2)))
        >>> checkpoints = CheckpointManager(handle, "series", keep=2)
        >>> checkpoints.resume()
        0
        >>> _ = checkpoints.save(100)
        >>> checkpoints.resume()
        100
    """

    def __init__(
        self,
        handle: CheckpointHandle,
        root: Location,
        keep: int | None = None,
        *,
        keep_every: int | None = None,
        keep_best: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        export: ExportOption = None,
    ) -> None:
        if not isinstance(handle, CheckpointHandle):
            raise ConfigError(
                f"Expected a checkpoint handle, but got a {type(handle).__name__}. "
                "Call CheckpointManager(strategy.create_checkpoint_handle(model, ...), root)."
            )
        self._retention = Retention(keep, keep_every, keep_best)
        ExportOptions.parse(export)
        self.handle = handle
        self.keep = keep
        self._comm = handle.comm
        self._export = export
        self._series = Series(open_folder(root, storage_options))
        self._run = Run(handle, self._series)
        self._run.check_before_first_update()
        self._is_listening = False
        self._stop_requested = False

    def save(self, step: int, wait: bool = False, *, score: float | None = None) -> Future[str]:
        """Save as `step`, in the background unless `wait`. Older checkpoints go only after the commit. Collective.

        The first save of a job that went back sets the later checkpoints aside.

        Args:
            step: What `resume` will return.
            wait: Whether to return only after the commit.
            score: For `keep_best` and `best`. Lower is better, NaN counts as none, and the coordinator's is kept.

        Raises:
            CheckpointError: As for `CheckpointHandle.save`, or the root holds a run that this job doesn't continue.
        """
        entry, score = together(
            self._comm, "save", lambda: (self._series.entry(check_step(step)), _check_score(score))
        )
        retention = dataclasses.replace(self._retention, keep=self.keep)

        def after_commit(comm: Communicator) -> None:
            tidy_up(lambda: prune(self._series, comm, entry, retention))

        return self._run.save(entry, wait=wait, export=self._export, score=score, after_commit=after_commit)

    def snapshot(self, step: int) -> None:
        """Keep the state as `step` in shared memory, on this machine and on one other, for `resume`. Collective.

        It returns after one copy of this rank's shard, and is cheap enough for every update.

        Raises:
            CheckpointError: Shared memory is too small, or as for `save`.
        """
        self._run.snapshot(step)

    @spans.CHECKPOINT
    def wait(self) -> None:
        """Wait until a background save is committed, and the last snapshot is complete. Collective.

        Raises:
            CheckpointError: On every rank, where it failed.
        """
        self.handle.wait()
        self._run.snapshots.wait()

    def resume(self, step: int | None = None, *, hyperparameters: str = "saved") -> int:
        """Load the newest good snapshot or checkpoint and return its step, or 0 where there is none. Collective.

        Args:
            step: Go back to this checkpoint, or with 0 start afresh. It goes back once: when the job is restarted,
                the same call continues from what it has saved since.
            hyperparameters: As for `CheckpointHandle.load`.

        Raises:
            CheckpointNotFoundError: There is no checkpoint of `step`.
            CheckpointError: All checkpoints are damaged, the newest doesn't fit the parts, or storage fails.
        """
        return self._run.resume(step, hyperparameters)

    def latest(self) -> str | None:
        """The path of the newest complete checkpoint that is not known to be damaged, or None. Not collective."""
        return self._locate(self._series.latest)

    def best(self) -> str | None:
        """The path of the complete checkpoint with the lowest `score`, or None where none has one. Not collective."""
        return self._locate(self._series.best)

    def _locate(self, find: Callable[[], Folder | None]) -> str | None:
        self.handle.job.background_saves.join()
        folder = self._series.steadily(find)
        return folder.location if folder else None

    def should_stop(self) -> bool:
        """Whether any rank has had SIGTERM, SIGUSR1 or `request_stop()`. Collective, with one answer for all.

        The first call takes over those two signals, until the strategy shuts down.
        """
        if not self._is_listening:
            self._is_listening = True
            self.handle.job.on_shutdown(functools.partial(_stop_listening, self.handle.job.history))
            if not stop_signals.listen():
                warn(
                    "should_stop() can't listen for signals off the main thread. "
                    "Only request_stop() turns it true."
                )
        rows = self._comm.roll_call("should_stop", [self._stop_requested or stop_signals.received])
        must_stop = any(stop for (stop,) in rows)
        self.handle.job.history.was_asked_to_stop |= must_stop
        return must_stop

    def request_stop(self) -> None:
        """Turn `should_stop()` true on all ranks, from any one rank or thread. Not collective."""
        self._stop_requested = self.handle.job.history.was_asked_to_stop = True


def _stop_listening(history: History) -> None:
    history.was_asked_to_stop |= stop_signals.received
    stop_signals.stop_listening()


def _check_score(score: Any) -> float | None:
    if isinstance(score, torch.Tensor) and score.numel() == 1:
        score = score.item()
    if score is not None and (isinstance(score, bool) or not isinstance(score, numbers.Real)):
        raise ConfigError(f"score is a number, such as a validation loss, but got {score!r}.")
    if score is None or math.isnan(score):
        return None
    # JSON has no infinity.
    return max(-sys.float_info.max, min(float(score), sys.float_info.max))
