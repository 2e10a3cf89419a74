"""Finishing a save on another thread."""

import logging
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future

from lockstep.checkpointing.writer import Save
from lockstep.errors import CheckpointError, LockstepError
from lockstep.internals.python import before_executors_stop
from lockstep.ranks.communicator import Communicator

logger = logging.getLogger("lockstep")

# Runs on all ranks after a commit, with a communicator that it may use.
Afterwards = Callable[[Communicator], None]

# All handles of a job share its background connections, so their saves take turns.
_running: weakref.WeakKeyDictionary[Communicator, threading.Thread] = weakref.WeakKeyDictionary()


def join_writer(comm: Communicator) -> None:
    """Wait for this job's background thread. It is not collective, and raises nothing."""
    # A callback of the save's future runs on that very thread.
    if (thread := _running.get(comm)) and thread is not threading.current_thread():
        thread.join()


def _join_all_writers() -> None:
    for comm in list(_running):
        join_writer(comm)


# Clients of remote storage look up host names on a thread pool, so the last save has to end before pools do.
before_executors_stop(_join_all_writers)


class PendingSave:
    """A save from the moment that its content is fixed. `committed` gets its location, or its error."""

    def __init__(self, save: Save, comm: Communicator, afterwards: Afterwards | None) -> None:
        self.committed: Future[str] = Future()
        self.committed.set_running_or_notify_cancel()
        self._save = save
        self._comm = comm
        self._afterwards = afterwards
        self._is_written = False

    def start(self) -> None:
        """Go on in the background. Collective."""
        background = self._comm.for_background()
        if background is None and not self._save.has_begun:
            self._save.begin(self._comm)
        self.committed.add_done_callback(self._log_failure)
        target = self._write if background is None else lambda: self._complete(background)
        # Not a daemon, so that the interpreter waits for it.
        thread = threading.Thread(target=target, name="lockstep-save", daemon=False)
        thread.start()
        _running[self._comm] = thread

    def finish(self) -> None:
        """Do whatever is left on this thread, and raise the save's error."""
        join_writer(self._comm)
        if not self.committed.done():
            self._complete(self._comm)
        self.committed.result()

    def _log_failure(self, committed: Future[str]) -> None:
        # The call that raises it may be hours away.
        if self._comm.rank == 0 and (error := committed.exception()):
            logger.error("A background save failed. The next save, wait or shutdown raises this: %s", error)

    def _write(self) -> None:
        if not self._is_written:
            self._save.write()
            self._is_written = True

    def _complete(self, comm: Communicator) -> None:
        outcome = "did not finish"
        try:
            if not self._save.has_begun:
                self._save.begin(comm)
            self._write()
            self._save.commit(comm)
            outcome = "is committed, but what follows it failed"
            if self._afterwards:
                self._afterwards(comm)
        except LockstepError as error:
            self.committed.set_exception(error)
        except Exception as error:
            failure = CheckpointError(f"The save to {self._save.folder} {outcome}: {error}")
            failure.__cause__ = error
            self.committed.set_exception(failure)
        else:
            self.committed.set_result(self._save.folder.location)
