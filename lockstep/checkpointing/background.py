"""Finishing a save on another thread."""

import contextlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

from lockstep.checkpointing.writer import Save
from lockstep.errors import CheckpointError, LockstepError
from lockstep.ranks.communicator import Communicator

logger = logging.getLogger("lockstep")

# Runs on all ranks after a commit, with a communicator that it may use.
AfterCommit = Callable[[Communicator], None]


class PendingSave:
    """A save from the moment that its content is fixed. `committed` gets its location, or its error."""

    def __init__(self, save: Save, comm: Communicator, after_commit: AfterCommit | None) -> None:
        self.committed: Future[str] = Future()
        self.committed.set_running_or_notify_cancel()
        self._save = save
        self._comm = comm
        self._after_commit = after_commit

    def start(self) -> threading.Thread:
        """Go on in the background. Without a background communicator, the commit waits for `finish`. Collective."""
        background = self._comm.for_background()
        if background is None:
            self._save.begin(self._comm)
        self.committed.add_done_callback(self._log_failure)
        target = self._save.write if background is None else lambda: self._complete(background)
        # Not a daemon, so that the interpreter waits for it.
        thread = threading.Thread(target=target, name="lockstep-save", daemon=False)
        thread.start()
        return thread

    def finish(self) -> None:
        """Do whatever is left on this thread, and raise the save's error. Its own thread must have ended."""
        if not self.committed.done():
            self._complete(self._comm)
        self.committed.result()

    def _log_failure(self, committed: Future[str]) -> None:
        # The call that raises it may be hours away.
        if self._comm.rank == 0 and (error := committed.exception()):
            logger.error("A background save failed. The next save, wait or shutdown raises this: %s", error)

    def _complete(self, comm: Communicator) -> None:
        outcome = "did not finish"
        try:
            self._save.complete(comm)
            outcome = "is committed, but what follows it failed"
            if self._after_commit:
                self._after_commit(comm)
        except LockstepError as error:
            self.committed.set_exception(error)
        except Exception as error:
            failure = CheckpointError(f"The save to {self._save.folder} {outcome}: {error}")
            failure.__cause__ = error
            self.committed.set_exception(failure)
        else:
            self.committed.set_result(self._save.folder.location)


class BackgroundSaves:
    """One strategy's saves with `wait=False`. They share its background process group, so they take turns."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        # Until a call has raised their errors.
        self._pending: list[PendingSave] = []

    def start(self, save: PendingSave) -> None:
        """Collective, after `join`."""
        self._thread = save.start()
        self._pending.append(save)

    def join(self) -> None:
        """Wait for the thread. It is not collective, and raises nothing."""
        # A callback of the save's future runs on that very thread.
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def finish_one(self, save: PendingSave | None) -> None:
        """Wait for the thread, and raise the error of `save` unless a call has done so. Collective."""
        self.join()
        if save in self._pending:
            self._pending.remove(save)
            save.finish()

    def finish(self) -> None:
        """Finish all, oldest first, even after one has failed. Collective."""
        with contextlib.ExitStack() as rest:
            for save in self._pending[::-1]:
                rest.callback(self.finish_one, save)
