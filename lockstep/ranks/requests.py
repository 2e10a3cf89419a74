"""Collective work that some ranks ask for, and the others join when they next meet.

Under DDP it is usual to save or to sample inside `if accelerator.is_main_process:`. So each collective call of a bridge
begins with a roll call, in which a rank either has a request or has simply arrived. In Lockstep's own loop nobody
serves, and a request is an ordinary collective call.
"""

import contextlib
import enum
import itertools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from lockstep.errors import RankMismatchError
from lockstep.patches import Patches, patched
from lockstep.ranks.communicator import Communicator, different_calls

# Runs on all ranks, with a request's argument and the ranks that made it.
Handler = Callable[[Any, list[int]], Any]

MEETING = "a use of sharded state, or a call that serves one"
UNSERVED = (
    "Only some ranks made this call, and the others went on with the update without serving it: {call}. Make it on all "
    "ranks, or between two updates."
)


class RequestKind(enum.IntEnum):
    """The lowest is served first. So a rank that is sampling finishes with the weights that it has."""

    SAVE = 1
    STATE_DICT = 2
    INFERENCE = 3
    READ = 4
    WRITE = 5


class RankRequest(NamedTuple):
    kind: RequestKind
    handler: int
    argument: Any


class RequestServer:
    """One for each strategy."""

    def __init__(self, comm: Communicator) -> None:
        # Contexts that stay open for the ranks that asked, until all are in step again.
        self.until_synced = contextlib.ExitStack()
        self._comm = comm
        self._handlers: dict[int, Handler] = {}
        self._numbers = itertools.count(1)
        self._is_serving = False
        # Whether ranks may write different values to a sharded tensor. The first one's then count.
        self.takes_first_write = False
        # How often the ranks have met, and how many stages of an update this one has begun since.
        self._meetings = self._stages = 0
        # Between updates the others' next collective serves a request, so nobody need watch where they are.
        self.is_amid_update = False

    def register(
        self, kind: RequestKind, handler: Handler, patches: Patches, *, is_served: bool
    ) -> "Endpoint":
        """All ranks register in one order. With `is_served`, those in `sync` join a request that they didn't make."""
        self._handlers[number := next(self._numbers)] = handler
        patches.on_undo(self._handlers.pop, number)
        return Endpoint(self, kind, number, is_served)

    def sync(self) -> None:
        """Serve requests until every rank has come here. Collective."""
        if not self._is_serving:
            self._serve_until(None)
            self.until_synced.close()

    def all_here(self) -> contextlib.AbstractContextManager[None]:
        """For a stretch that all ranks run, in which a request is an ordinary collective call."""
        return patched(self, "_is_serving", True)

    def taking_first_write(self) -> contextlib.AbstractContextManager[None]:
        return patched(self, "takes_first_write", True)

    def go_on(self) -> None:
        """This rank begins a stage of an update, whose collectives serve no request. Not collective."""
        self._stages, self.is_amid_update = self._stages + 1, True
        self._comm.post_progress(self._meetings, self._stages)

    def submit(self, request: RankRequest, call: str, *, is_served: bool, if_alone: bool) -> Any:
        if is_served and not self._is_serving:
            return self._serve_until(request, call, if_alone)
        codes = self._comm.roll_call(call, _code(request))
        if any(code != codes[0] for code in codes):
            calls = self._comm.allgather_object(f"{call}, with {request.argument}"[:300])
            raise different_calls(dict(enumerate(calls)))
        return (
            None if if_alone else self._handlers[request.handler](request.argument, list(range(len(codes))))
        )

    def _serve_until(self, own: RankRequest | None, call: str = "", if_alone: bool = False) -> Any:
        while True:
            codes = self._ask(own, call) if own else self._comm.roll_call(MEETING, _code(None))
            self._meetings, self._stages = self._meetings + 1, 0
            chosen = min((code for code in codes if code[0]), default=codes[0])
            askers = [rank for rank, code in enumerate(codes) if code == chosen]
            is_unanimous = len(askers) == len(codes)
            if is_unanimous and (own is None or if_alone):
                return None
            request: Any = own if is_unanimous else self._comm.broadcast_object(own, askers[0])
            with self.all_here():
                result = self._handlers[request.handler](request.argument, askers)
            if self._comm.rank in askers:
                return result

    def _ask(self, request: RankRequest, call: str) -> list[list[float]]:
        complaint = UNSERVED.format(call=call)
        watch = self._comm.unless_overtaken(self._meetings, self._stages, complaint)
        try:
            with watch if self.is_amid_update else contextlib.nullcontext():
                return self._comm.roll_call(MEETING, _code(request))
        except RankMismatchError as error:
            if complaint not in str(error):
                error.add_note(complaint)
            raise


class Endpoint(NamedTuple):
    server: RequestServer
    kind: RequestKind
    handler: int
    is_served: bool

    def __call__(self, call: str, argument: Any = None, *, if_alone: bool = False) -> Any:
        """What the handler returns. With `if_alone`, it doesn't run where all ranks ask for the same. Collective."""
        request = RankRequest(self.kind, self.handler, argument)
        return self.server.submit(request, call, is_served=self.is_served, if_alone=if_alone)


def _code(request: RankRequest | None) -> list[float]:
    return (
        [request.kind, request.handler, zlib.crc32(repr(request.argument).encode())] if request else [0, 0, 0]
    )
