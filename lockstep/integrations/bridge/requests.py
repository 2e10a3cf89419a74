"""Calls that a script makes on some ranks only, though they need all: the others serve them when they next meet.

Under DDP it is usual to save or to sample inside `if accelerator.is_main_process:`. So each collective call of a bridge
begins with a roll call, in which a rank either asks for something or has simply arrived.
"""

import contextlib
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from lockstep.ranks.communicator import Communicator


class RankRequest(NamedTuple):
    """Of several, the one with the lowest `kind` is served first."""

    kind: int
    name: str
    argument: Any


class RequestServer:
    def __init__(self, comm: Communicator, serve: Callable[[RankRequest, contextlib.ExitStack], Any]) -> None:
        self._comm = comm
        self._serve = serve
        self._is_serving = False
        # What has been lent to some ranks, until all are in step again.
        self._gathered = contextlib.ExitStack()

    def sync(self) -> None:
        """Return once every rank has arrived. Collective."""
        self.ask(None)

    def ask(self, request: RankRequest | None, *, if_alone: bool = False) -> Any:
        """What serving it returns. With `if_alone`, nothing is served where all ranks ask for the same."""
        if self._is_serving:
            return None
        code = [request.kind, zlib.crc32(repr(request).encode())] if request else [0, 0]
        while True:
            codes = self._comm.roll_call("the script's next collective call", code)
            if all(theirs == code for theirs in codes) and (if_alone or not request):
                if not request:
                    self._gathered.close()
                return None
            chosen = min(theirs for theirs in codes if theirs[0])
            self._is_serving = True
            try:
                theirs: Any = self._comm.broadcast_object(request, codes.index(chosen))
                result = self._serve(theirs, self._gathered)
            finally:
                self._is_serving = False
            if chosen == code:
                return result
