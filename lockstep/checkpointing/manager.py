"""A series of checkpoints: saving by step, resuming from the newest good one, and stopping when asked."""

import functools
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from lockstep.checkpointing.background import join_writer
from lockstep.checkpointing.export import ExportOption, ExportOptions
from lockstep.checkpointing.format import layout
from lockstep.checkpointing.format.faults import DamagedCheckpointError, on_coordinator, together
from lockstep.checkpointing.format.rereading import until_steady
from lockstep.checkpointing.handle import CheckpointHandle, check_step
from lockstep.checkpointing.series import Series
from lockstep.checkpointing.signals import stop_signals
from lockstep.checkpointing.storage import Location, open_folder
from lockstep.checkpointing.writer import tidy_up
from lockstep.errors import CheckpointError, CheckpointNotFoundError, ConfigError, warn
from lockstep.ranks.communicator import Communicator


class CheckpointManager:
    """A series of checkpoints, one folder for each step. Building one is not collective.

    Args:
        handle: What `strategy.create_checkpoint_handle` returned.
        root: The folder or fsspec URL that holds the series.
        keep: How many good checkpoints to keep. None keeps all.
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
        storage_options: Mapping[str, Any] | None = None,
        export: ExportOption = None,
    ) -> None:
        if not isinstance(handle, CheckpointHandle):
            raise ConfigError(
                f"Expected a checkpoint handle, but got a {type(handle).__name__}. "
                "Call CheckpointManager(strategy.create_checkpoint_handle(model, ...), root)."
            )
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ConfigError(f"keep is a number from 1 up, or None to keep all, but got {keep!r}.")
        ExportOptions.parse(export)
        self.handle = handle
        self.keep = keep
        self._comm = handle.comm
        self._export = export
        self._series = Series(open_folder(root, storage_options))
        self._is_listening = False
        self._stop_requested = False

    def save(self, step: int, wait: bool = False) -> Future[str]:
        """Save as `step`, in the background unless `wait`. Older checkpoints go only after the commit. Collective.

        Raises:
            CheckpointError: As for `CheckpointHandle.save`.
        """
        step, keep = check_step(step), self.keep

        def prune(comm: Communicator) -> None:
            tidy_up(lambda: self._series.prune(comm, step, comm.broadcast_object(keep)))
            if comm.rank == 0:
                tidy_up(lambda: self._warn_if_overshadowed(step))

        return self.handle.save_then(prune, self._series.folder(step), step, wait=wait, export=self._export)

    def _warn_if_overshadowed(self, step: int) -> None:
        if (later := self._series.latest(after=step)) is not None:
            warn(
                f"Step {step} is saved, but resume() would load the later {later}. If that belongs to "
                "another run, or to one that you rolled back, remove it or save under another root."
            )

    def wait(self) -> None:
        """Wait until a background save is committed. Collective.

        Raises:
            CheckpointError: On every rank, where it failed.
        """
        self.handle.wait()

    def resume(self) -> int:
        """Load the newest good checkpoint and return its step, or 0 where none was ever completed. Collective.

        Raises:
            CheckpointError: All checkpoints are damaged, the newest doesn't fit the parts, or storage fails.
        """
        self._comm.roll_call("resume")
        self.handle.wait()
        problems: list[str] = []
        try:
            return until_steady(
                self._comm,
                self._series.root,
                self._series.view,
                functools.partial(self._load_newest, problems),
            )
        except CheckpointNotFoundError:
            return 0
        finally:
            for problem in problems:
                warn(problem)

    def _load_newest(self, problems: list[str], hold_seconds: float) -> int:
        problems.clear()
        damage = []
        for step in on_coordinator(self._comm, "resume", self._steps_to_resume):
            try:
                return self.handle.load_holding(self._series.folder(step), hold_seconds)
            except CheckpointNotFoundError as error:
                problems.append(f"Passing over the incomplete checkpoint of step {step}. {error}")
            except DamagedCheckpointError as error:
                problems.append(f"Passing over the DAMAGED checkpoint of step {step}. {error}")
                damage.append(str(error))
                together(self._comm, "resume", functools.partial(self._series.note_damage, step))
        if damage:
            raise CheckpointError(
                f"There are checkpoints under {self._series.root}, but none is good. {' '.join(damage[:3])} "
                "Restore one from a copy, or move them away to start from step 0."
            )
        raise CheckpointNotFoundError

    def _steps_to_resume(self) -> list[int]:
        steps, root = self._series.steps(), self._series.root
        if not steps and layout.save_ids(root):
            raise CheckpointError(
                f"{root} is one checkpoint, not the root of a series. Load it with handle.load(path), and "
                "give the manager the folder that holds step-* folders, or a new one."
            )
        if not steps:
            root.require_reachable()
        return steps

    def latest(self) -> str | None:
        """The path of the newest complete checkpoint that is not known to be damaged, or None. Not collective."""
        join_writer(self._comm)
        folder = self._series.steadily(self._series.latest)
        return folder.location if folder else None

    def should_stop(self) -> bool:
        """Whether any rank has had SIGTERM, SIGUSR1 or `request_stop()`. Collective, with one answer for all.

        The first call takes over those two signals, until the strategy shuts down.
        """
        if not self._is_listening:
            self._is_listening = True
            self.handle.job.on_shutdown(stop_signals.stop_listening)
            if not stop_signals.listen():
                warn(
                    "should_stop() can't listen for signals off the main thread. "
                    "Only request_stop() turns it true."
                )
        rows = self._comm.roll_call("should_stop", [self._stop_requested or stop_signals.received])
        return any(stop for (stop,) in rows)

    def request_stop(self) -> None:
        """Turn `should_stop()` true on all ranks, from any one rank or thread. Not collective."""
        self._stop_requested = True
