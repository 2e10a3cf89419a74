"""Tells where every rank is when a collective fails or stalls.

A thread posts this rank's position to the job's key-value store. The training thread only sets an
attribute, so being watched costs it no synchronisation.
"""

import collections
import contextlib
import json
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any

import torch
import torch.distributed as dist

from lockstep.errors import RankMismatchError
from lockstep.internals.transport_errors import is_transport_failure
from lockstep.ranks.communicator import describe_by_rank
from lockstep.ranks.stacks import LAST_COLLECTIVES, describe_rank
from lockstep.spans import Span

logger = logging.getLogger("lockstep")

# NCCL ends the process at the timeout, so the diagnosis has to be out before then.
STALL_FRACTION = 0.75
ADVICE = (
    "Every rank must make the same collective calls in the same order, and under FSDP and ZeRO-3 join "
    "every forward and backward pass. Look at the log of a rank that is gone; raise `timeout` if one is "
    "only slow."
)
LEFT = "left the job, by shutdown or exit"
STORE_IS_LOST = "rank 0, or the launcher that holds the job's store: gone, frozen or cut off"
OUT_OF_MEMORY = (
    "To see which strategy and options fit, run `lockstep plan MODEL --devices N --memory 80GB --tokens T` with "
    "your figures. MODEL is a transformers name, folder or config.json, or file.py:function. It needs no GPU."
)


def point_to_plan(error: BaseException) -> None:
    """Add a note to an out-of-memory error, once however many calls it passes through."""
    if isinstance(error, torch.OutOfMemoryError) and OUT_OF_MEMORY not in getattr(error, "__notes__", ()):
        error.add_note(OUT_OF_MEMORY)


@contextlib.contextmanager
def pointing_to_plan() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        point_to_plan(error)
        raise


class Watchdog:
    def __init__(self, store: dist.Store, *, rank: int, size: int, timeout: float) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._timeout = timeout
        self._interval = min(1.0, timeout / 25)
        self._position = ("outside Lockstep", time.monotonic(), False)
        self._beats = 0
        # The last one that this rank has passed.
        self.milestone = 0
        # The last stage of an update that it has begun: see `Communicator.post_progress`.
        self.progress = [0, 0]
        self._has_store = True
        # When the watching thread began the requests that it is in. They last for `timeout` if the store is frozen.
        self._asking_since: float | None = None
        self._is_store_lost = False
        self._verdict: str | None = None
        self._training_thread = threading.get_ident()
        self._last_calls: collections.deque[str] = collections.deque(maxlen=LAST_COLLECTIVES)
        self._stopped = threading.Event()
        self._post()
        self._thread = threading.Thread(target=self._watch, name="lockstep-watchdog", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def inside(self, call: str) -> Iterator[None]:
        (place, _, was_inside), self._position = self._position, (f"in {call}", time.monotonic(), True)
        self._training_thread = self._training_thread if was_inside else threading.get_ident()
        self._last_calls.append(call)
        try:
            with Span(call):
                yield
        except RuntimeError as error:
            self._raise_explained(call, error)
            raise
        finally:
            self._position = (
                place if was_inside else f"in its own code, after {call}",
                time.monotonic(),
                was_inside,
            )

    @contextlib.contextmanager
    def explaining(self, call: str) -> Iterator[None]:
        """`inside` for a background thread, whose position is not the rank's."""
        try:
            yield
        except RuntimeError as error:
            self._raise_explained(f"{call}, in the background", error)
            raise

    def _raise_explained(self, call: str, error: RuntimeError) -> None:
        point_to_plan(error)
        if is_transport_failure(error):
            reported = str(error).strip().partition("\n")[0]
            raise RankMismatchError(f"{self.explain(call)} The collective failed with: {reported}") from error

    def explain(self, call: str) -> str:
        """Why a collective in `call` may have failed. It is passed on to ranks that are stuck."""
        with self._asking_store():
            if self._verdict is None and self._can_ask_store():
                verdict = f"The ranks did not all reach {call} ({self._shared_survey('failure')}). {ADVICE}"
                self._verdict = self._store.compare_set("verdict", "", verdict).decode()
                # The store may die with this process: leave the others time to read it.
                time.sleep(2 * self._interval)
        other = STORE_IS_LOST if self._has_store else f"rank 0: {LEFT}"
        return (
            self._verdict
            or f"The ranks did not all reach {call} ({other}; rank {self._rank}: in {call}). {ADVICE}"
        )

    def _can_ask_store(self) -> bool:
        since = self._asking_since
        if since is not None and time.monotonic() - since > self._timeout / 4 and not self._is_store_lost:
            # It may be this process that has just been woken.
            time.sleep(3 * self._interval)
            self._is_store_lost |= self._asking_since == since
        return self._has_store and not self._is_store_lost

    @contextlib.contextmanager
    def _asking_store(self) -> Iterator[None]:
        """After one failure, each further request could take the whole timeout again."""
        try:
            yield
        except RuntimeError:
            self._is_store_lost = True

    def meet_before_milestone(self, number: int, complaint: str, ranks: Sequence[int]) -> None:
        """Through the store, since a rank that has gone on waits in some other collective."""
        deadline = time.monotonic() + self._timeout
        key = f"meeting/{ranks[0]}/{number}"
        arrived = self._store.add(key, 1)
        is_first = arrived == 1
        while arrived < len(ranks):
            time.sleep(self._interval * min(1.0, max(self._size, 20) / 1000))
            positions = self._read_positions() if is_first else {}
            has_gone_on = any(passed >= number and rank in ranks for rank, (*_, passed) in positions.items())
            if has_gone_on or self._verdict or time.monotonic() > deadline:
                self._verdict = self._store.compare_set("verdict", "", complaint).decode()
                # As in `explain`.
                time.sleep(2 * self._interval)
                raise RankMismatchError(self._verdict)
            arrived = self._store.add(key, 0)

    def run_unless_overtaken(
        self, meeting: int, stage: int, complaint: str, collective: Callable[..., Any], /, *args: Any
    ) -> Any:
        """On a thread, since a collective can't be interrupted. Each rank looks at the next one only."""
        outcome: futures.Future[Any] = futures.Future()

        def run() -> None:
            try:
                outcome.set_result(collective(*args))
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        key = f"position/{(self._rank + 1) % self._size}"
        while futures.wait([outcome], self._interval).not_done:
            with self._asking_store():
                if self._can_ask_store() and self._store.check([key]):
                    _, _, _, theirs, _ = json.loads(self._store.get(key))
                    if theirs[0] == meeting and theirs[1] > stage:
                        self._verdict = self._store.compare_set("verdict", "", complaint).decode()
                        # As in `explain`.
                        time.sleep(2 * self._interval)
                        raise RankMismatchError(self._verdict)
        return outcome.result()

    def leave_note(self, number: int, note: Any) -> None:
        """For `read_notes` on another rank. It waits for no answer. The note before the last is overwritten."""
        if self._is_store_prompt():
            with self._asking_store():
                self._store.set(f"note/{number % 2}/{self._rank}", json.dumps([number, note]))

    def read_notes(self, number: int) -> list[Any] | None:
        """Every rank's note of that `number`, or None where one has not arrived."""
        keys = [f"note/{number % 2}/{rank}" for rank in range(self._size)]
        with self._asking_store():
            if self._is_store_prompt() and self._store.check(keys):
                numbers, notes = zip(*map(json.loads, self._store.multi_get(keys)), strict=True)
                return list(notes) if set(numbers) == {number} else None
        return None

    def _is_store_prompt(self) -> bool:
        """Requests take turns, so one would otherwise be stuck behind the watching thread's."""
        since = self._asking_since
        return self._has_store and not self._is_store_lost and (since is None or time.monotonic() - since < 1)

    def close(self) -> None:
        if self._stopped.is_set():
            return
        self._stopped.set()
        if self._can_ask_store():
            self._thread.join(timeout=min(5, self._timeout))
        self._position = (LEFT, time.monotonic(), False)
        with self._asking_store():
            if self._can_ask_store():
                self._post(final=True)
                self._leave_store()
            if self._rank == 0 and not self._is_store_lost:
                self._wait_for_others_to_leave()

    def _leave_store(self) -> None:
        self._has_store = False
        self._store.add("gone", 1)

    def _wait_for_others_to_leave(self) -> None:
        """The store may end with rank 0, and PyTorch prints a stack trace for each later use of it."""
        self._store.set("closing", "")
        deadline = time.monotonic() + 1 + 2 * self._interval
        while self._store.add("gone", 0) < self._size and time.monotonic() < deadline:
            time.sleep(0.01)

    def _post(self, final: bool = False) -> None:
        self._beats += 1
        position = [self._position[0], self._beats, final, self.progress, self.milestone]
        self._store.set(f"position/{self._rank}", json.dumps(position))

    def _read_positions(self) -> dict[int, tuple[str, int, bool, list[int], int]]:
        keys = {rank: f"position/{rank}" for rank in range(self._size)}
        if not self._store.check(list(keys.values())):
            keys = {rank: key for rank, key in keys.items() if self._store.check([key])}
        return dict(zip(keys, map(json.loads, self._store.multi_get(list(keys.values()))), strict=True))

    def _shared_survey(self, occasion: str) -> str:
        """One rank makes it for all. If each did, the store's work would grow with the square of their number."""
        key, turn = f"survey/{occasion}", self._store.add(f"surveyors/{occasion}", 1) - 1
        # The next in turn takes over from one that has died.
        deadline = time.monotonic() + min(turn * 10 * self._interval, self._timeout)
        while not self._store.check([key]):
            if time.monotonic() >= deadline:
                self._store.set(key, self._survey())
            else:
                time.sleep(self._interval / 4)
        return self._store.get(key).decode()

    def _survey(self) -> str:
        # Two readings tell the living from the dead without comparing the clocks of different hosts.
        before = self._read_positions()
        time.sleep(3 * self._interval)
        facts = dict.fromkeys(range(self._size), "never arrived")
        for rank, (place, beats, final, *_) in self._read_positions().items():
            alive = final or rank not in before or beats != before[rank][1]
            facts[rank] = place if alive else f"died or frozen, last seen {place}"
        facts[self._rank] = self._position[0]
        return describe_by_rank(facts)

    def _watch(self) -> None:
        reported, stalls, described_at = None, 0, -math.inf
        # Without the store there is nobody left to tell.
        with self._asking_store():
            while not self._stopped.wait(self._interval):
                self._asking_since = time.monotonic()
                self._post()
                position = place, since, is_inside = self._position
                if self._verdict is None and self._store.check(["verdict"]):
                    self._verdict = self._store.get("verdict").decode()
                    logger.error("RankMismatchError on rank %d: %s", self._rank, self._verdict)
                # The rank that is to blame is seldom one that waits, so all say where they are.
                stalls, earlier_stalls = self._store.add("stalls", 0), stalls
                if stalls > earlier_stalls and time.monotonic() > described_at + self._timeout / 2:
                    described_at = time.monotonic()
                    self._describe_self()
                if self._store.check(["closing"]):
                    self._leave_store()
                    return
                self._asking_since = None
                stalled = is_inside and time.monotonic() - since > STALL_FRACTION * self._timeout
                if stalled and position != reported:
                    reported = position
                    threading.Thread(target=self._report_stall, args=(place,), daemon=True).start()

    def _describe_self(self) -> None:
        details = describe_rank(self._training_thread, self._last_calls.copy())
        logger.error(
            "The job is near its timeout, and rank %d is %s.\n%s", self._rank, self._position[0], details
        )

    def _report_stall(self, place: str) -> None:
        with self._asking_store():
            self._store.add("stalls", 1)
            survey = self._shared_survey(f"stall {time.time() // (self._timeout / 4)}")
            logger.error(
                "Rank %d has waited %s for most of its timeout of %g s (%s). %s",
                *(self._rank, place, self._timeout, survey, ADVICE),
            )
