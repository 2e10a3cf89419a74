"""Reading while another job saves and prunes: a failure counts only if nothing changed meanwhile."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, TypeVar

from lockstep.checkpointing.format import layout
from lockstep.checkpointing.storage import Folder
from lockstep.errors import CheckpointError
from lockstep.ranks.agreement import on_coordinator
from lockstep.ranks.communicator import Communicator

T = TypeVar("T")

ATTEMPTS = 100
SHORTEST_HOLD_SECONDS = 60


def until_steady(
    comm: Communicator, folder: Folder, view: Callable[[], Any], read: Callable[[float], T]
) -> T:
    """Call `read` again for as long as it fails and the coordinator's `view()` has changed. Collective.

    `read` is told for how many seconds to hold its files: none at first, so that most readers write nothing.
    """
    began, seconds = time.monotonic(), 0.0
    before = on_coordinator(comm, "load", view)
    for _ in range(ATTEMPTS):
        try:
            return read(seconds)
        except CheckpointError:
            if (now := on_coordinator(comm, "load", view)) == before:
                raise
        before, seconds = now, SHORTEST_HOLD_SECONDS + 4 * (time.monotonic() - began)
    raise CheckpointError(
        f"Another job replaced the checkpoint at {folder} {ATTEMPTS} times while it was being read. Let that job "
        "keep more checkpoints, or give this one the right to write there, so that it can hold one."
    )


def read_consistently(comm: Communicator, folder: Folder, read: Callable[[], T], seconds: float = 0) -> T:
    """`read`, which opens the checkpoint anew each time. Collective."""

    def attempt(needed: float) -> T:
        with contextlib.ExitStack() as holds:
            if comm.rank == 0 and (needed or seconds):
                # A reader may have no right to write.
                with contextlib.suppress(CheckpointError):
                    if save_id := layout.current_id(folder):
                        holds.enter_context(layout.holding(folder, save_id, max(needed, seconds)))
            return read()

    result = until_steady(comm, folder, lambda: layout.current_id(folder), attempt)
    if comm.rank == 0:
        layout.repair_export_link(folder)
    return result
