"""A series of checkpoints: saving by step, resuming from the newest good one, and stopping when asked."""

import functools
import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from lockstep.checkpointing.background import join_writer
from lockstep.checkpointing.export import ExportOption, ExportOptions
from lockstep.checkpointing.format import layout
from lockstep.checkpointing.format.faults import DamagedCheckpointError, on_coordinator, together
from lockstep.checkpointing.handle import CheckpointHandle, check_step
from lockstep.checkpointing.series import Series
from lockstep.checkpointing.signals import stop_signals
from lockstep.checkpointing.storage import Location, open_folder
from lockstep.checkpointing.writer import tidy_up
from lockstep.errors import CheckpointError, CheckpointNotFoundError, ConfigError, LockstepWarning
from lockstep.ranks.communicator import Communicator


class CheckpointManager:
    """Keeps a handle's checkpoints under `root`, one folder for each step, and at most `keep` good ones.

    `save`, `resume`, `wait` and `should_stop` are collective.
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
        """Save as `step`, by default in the background. Older checkpoints go only after the commit."""
        step, keep = check_step(step), self.keep

        def prune(comm: Communicator) -> None:
            tidy_up(lambda: self._series.prune(comm, step, comm.broadcast_object(keep)))
            if comm.rank == 0:
                tidy_up(lambda: self._warn_if_overshadowed(step))

        return self.handle.save_then(prune, self._series.folder(step), step, wait=wait, export=self._export)

    def _warn_if_overshadowed(self, step: int) -> None:
        if (later := self._series.latest(after=step)) is not None:
            warnings.warn(
                f"Step {step} is saved, but resume() would load the later {later}. If that belongs to "
                "another run, or to one that you rolled back, remove it or save under another root.",
                LockstepWarning,
                stacklevel=2,
            )

    def wait(self) -> None:
        """Wait until a background save is committed, or raise its error on every rank."""
        self.handle.wait()

    def resume(self) -> int:
        """Load the newest good checkpoint and return its step, or 0 where none was ever completed."""
        self._comm.roll_call("resume")
        self.handle.wait()
        damage = []
        for step in on_coordinator(self._comm, "resume", self._steps_to_resume):
            folder = self._series.folder(step)
            try:
                return self.handle.load(folder)
            except CheckpointNotFoundError as error:
                problem = f"Passing over the incomplete checkpoint of step {step}. {error}"
            except DamagedCheckpointError as error:
                problem = f"Passing over the DAMAGED checkpoint of step {step}. {error}"
                damage.append(str(error))
                together(self._comm, "resume", functools.partial(self._series.note_damage, step))
            warnings.warn(problem, LockstepWarning, stacklevel=2)
        if damage:
            raise CheckpointError(
                f"There are checkpoints under {self._series.root}, but none is good. {' '.join(damage[:3])} "
                "Restore one from a copy, or move them away to start from step 0."
            )
        return 0

    def _steps_to_resume(self) -> list[int]:
        steps, root = self._series.steps(), self._series.root
        if not steps and layout.save_ids(root):
            raise CheckpointError(
                f"{root} is one checkpoint, not the root of a series. Load it with handle.load(path), and "
                "give the manager the folder that holds step-* folders, or a new one."
            )
        return steps

    def latest(self) -> str | None:
        """The path of the newest complete checkpoint that is not known to be damaged. Any rank may ask."""
        join_writer(self._comm)
        folder = self._series.latest()
        return folder.location if folder else None

    def should_stop(self) -> bool:
        """Whether any rank has had SIGTERM, SIGUSR1 or `request_stop()`. All ranks get the same answer.

        The first call takes over those two signals, until the strategy shuts down.
        """
        if not self._is_listening:
            self._is_listening = True
            self.handle.job.on_shutdown(stop_signals.stop_listening)
            if not stop_signals.listen():
                warnings.warn(
                    "should_stop() can't listen for signals off the main thread. "
                    "Only request_stop() turns it true.",
                    LockstepWarning,
                    stacklevel=2,
                )
        rows = self._comm.roll_call("should_stop", [self._stop_requested or stop_signals.received])
        return any(stop for (stop,) in rows)

    def request_stop(self) -> None:
        """Turn `should_stop()` true on all ranks, from any one rank or thread."""
        self._stop_requested = True
