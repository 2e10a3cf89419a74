"""Keeping the all-gathers and reduce-scatters of sharded models in one order on all ranks.

Ranks may run different blocks, yet each must join every collective. So the first pass of a kind is negotiated:
before each collective the ranks say on the host what they need. If all needed the same, and that was every block,
later passes replay that list with no negotiation, and a rank that skips a block joins its collectives in passing.
"""

import abc
import contextlib
import dataclasses
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from lockstep import spans
from lockstep.internals.torch import outside_torch_functions
from lockstep.models.hooks import CallOrderChecksum
from lockstep.ranks.communicator import Communicator

DONE = -1
OFF_PLAN = (
    "Some ranks called the blocks of a sharded model in another order, or more often, than all ranks did in earlier "
    "passes. Nothing was updated. Pass dynamic_graph=True to create_strategy, so that the ranks agree on each "
    "block as they go."
)


class Unit(abc.ABC):
    """Parameters that are all-gathered and reduce-scattered together."""

    # Its place among the units of all models.
    number: int

    def __init__(self, numel: int, device: torch.device, *, stays_unsharded: bool) -> None:
        self.numel = numel
        self.device = device
        # Whether an all-gather leaves it held: whole on all ranks, until its engine lets go.
        self.stays_unsharded = stays_unsharded
        self.is_held = False
        # These three differ between ranks.
        self.is_unsharded = False
        self.users = 0
        self.has_gradient = False

    @abc.abstractmethod
    def start_gather(self, is_backward: bool) -> None: ...

    @abc.abstractmethod
    def finish_gather(self, is_backward: bool) -> None:
        """A rank that is using the unit calls this sooner than the others, so it must start no collective."""

    def flush_gradients(self) -> None:  # noqa: B027
        """Reduce what `reduce` only queued, before the unit gets new gradients. Collective."""

    @abc.abstractmethod
    def reshard(self) -> None:
        """Free the whole weights. The next all-gather refills the same memory, of which autograd has views."""

    @abc.abstractmethod
    def reduce(self) -> None:
        """Reduce-scatter this rank's gradients, whole weights or not. A missing one counts as zero."""

    @abc.abstractmethod
    def prefetch_size(self, is_backward: bool) -> float:
        """How many elements to all-gather ahead while this unit computes."""

    @contextlib.contextmanager
    def moving(self) -> Iterator[None]:
        """The engines' own work, which none of the caller's modes may reach."""
        autocast = torch.autocast(self.device.type, enabled=False)
        with spans.ENGINE, torch.inference_mode(False), torch.no_grad(), autocast, outside_torch_functions():
            yield


class Collective(NamedTuple):
    unit: Unit
    is_gather: bool = True


@dataclasses.dataclass
class PassPlan:
    """What the last negotiated pass of one kind did. It is equal on all ranks."""

    collectives: list[Collective] = dataclasses.field(default_factory=list)
    is_replayed: bool = False
    # Once ranks or passes have differed, the next ones may too.
    varies: bool = False


class CollectiveSchedule:
    """One for all sharded models of a strategy, since one backward pass may cross several."""

    def __init__(self, comm: Communicator, *, replays: bool) -> None:
        self.order = CallOrderChecksum()
        self.is_in_pass = False
        self._comm = comm
        self._allows_replay = replays
        self._units: dict[int, Unit] = {}
        self._numbers = itertools.count()
        self._plans: dict[str, PassPlan] = {}
        # Units whose all-gather is under way, and whole ones that are not held.
        self._started: list[Unit] = []
        self._transient: list[Unit] = []
        self._passes = 0
        self._is_backward = False

    def add(self, unit: Unit) -> None:
        unit.number = next(self._numbers)
        self._units[unit.number] = unit

    def remove(self, units: list[Unit]) -> None:
        self._started = [unit for unit in self._started if unit not in units]
        self._transient = [unit for unit in self._transient if unit not in units]
        self._plans.clear()
        for unit in units:
            del self._units[unit.number]

    def begin(self, call: str, kind: str, *, is_backward: bool, fixed: list[Collective] | None) -> None:
        """Start a pass. `fixed` is a list that serves whatever the ranks do, where there is one."""
        self.settle()
        kind = f"{call} {kind} {fixed is None}"
        self._call = f"{call} (kind {zlib.crc32(kind.encode()):x})"
        self._plan = plan = self._plans.setdefault(kind, PassPlan())
        self._is_replaying = plan.is_replayed
        self._expected = plan.collectives
        if fixed is not None and not plan.varies:
            self._is_replaying, self._expected = True, fixed
        self._cursor = 0
        self._served: list[Collective] = []
        self._is_backward = is_backward
        self._is_counted = bool(self._expected) or not self._is_replaying
        # Whether this rank joined an all-gather that it had no use for.
        self.has_skipped = False
        self.is_in_pass = True
        if self._is_counted:
            self._passes += 1
            self.order.note(kind, 0)

    def gather(self, unit: Unit) -> None:
        """Make `unit` whole on this rank."""
        if unit.is_unsharded:
            return
        while self._is_replaying and self._cursor < len(self._expected):
            if self._run_next() == (unit, True):
                return
            self.has_skipped |= self._expected[self._cursor - 1].is_gather
        if self._is_replaying:
            self._leave_plan()
        self._negotiate(Collective(unit))

    def reduce_ready(self, unreduced: list[Unit], is_ready: Callable[[Unit], bool]) -> None:
        """Reduce gradients that are complete, as far as the order allows."""
        if not self._is_replaying:
            for unit in unreduced:
                if unit.has_gradient and is_ready(unit):
                    self._negotiate(Collective(unit, is_gather=False))
            return
        while self._cursor < len(self._expected):
            unit, is_gather = self._expected[self._cursor]
            if is_gather or not is_ready(unit):
                return
            self._run_next()

    def end(self, *, is_complete: bool, may_replay: bool) -> bool:
        """Join what the others still need. Returns whether passes of this kind are alike, as far as is known.

        `is_complete` says that this rank left out nothing that another pass of this kind might need.
        """
        is_regular = True
        while self._is_replaying and self._cursor < len(self._expected):
            self.has_skipped |= self._run_next().is_gather
        if not self._is_replaying:
            is_regular = self._negotiate(None, is_complete) and not self._plan.varies
            self._plan.collectives = self._served
            self._plan.is_replayed = is_regular and may_replay and self._allows_replay
        self.is_in_pass = False
        self._comm.pass_milestone(self._passes)
        self.settle()
        return is_regular

    def abandon(self) -> None:
        """After an exception, when the other ranks may be gone: wait for nothing."""
        self.is_in_pass = False

    def distrust_last_pass(self) -> None:
        """Its list reduced a gradient too early, or not at all. All ranks call this."""
        self._plan.is_replayed, self._plan.varies = False, True

    def hold(self, units: list[Unit]) -> None:
        """Outside a pass, make `units` whole on all ranks. Collective."""
        self.settle()
        for unit in units:
            if not unit.is_held:
                self._start(unit)
                self._finish(unit)
                self._transient.remove(unit)
                unit.is_held = True

    def reshard(self, units: list[Unit]) -> None:
        """The opposite of `hold`. All ranks call this, and none waits."""
        for unit in units:
            if unit.is_held:
                unit.is_held = False
                self._transient.append(unit)
        self.settle()

    def settle(self) -> None:
        """Drop what was prefetched in vain, and free what nobody uses."""
        for unit in list(self._started):
            self._finish(unit)
        self.free_idle()

    def free_idle(self) -> None:
        for unit in [unit for unit in self._transient if not unit.users and unit not in self._started]:
            self._reshard(unit)

    def _reshard(self, unit: Unit) -> None:
        with unit.moving():
            unit.reshard()
        unit.is_unsharded = False
        self._transient.remove(unit)

    def _leave_plan(self) -> None:
        """This pass needs more than its list. Where that is so on all ranks, they can still negotiate."""
        self._passes += not self._is_counted
        self._comm.meet_before_milestone(self._passes, OFF_PLAN)
        self._is_replaying, self._is_counted, self._plan.varies = False, True, True

    def _negotiate(self, wish: Collective | None, is_complete: bool = False) -> bool:
        """Serve the ranks' wishes until it is this one's turn. With None, until no rank has any."""
        mine = DONE if wish is None else 2 * wish.unit.number + wish.is_gather
        while True:
            codes, are_complete = zip(*self._comm.roll_call(self._call, [mine, is_complete]), strict=True)
            wishes = set(codes) - {DONE}
            self._plan.varies |= len(set(codes)) > 1
            if not wishes:
                return all(are_complete)
            # The ranks that are furthest behind go first, so that the others can share the next collective.
            code = int(max(wishes) if self._is_backward else min(wishes))
            chosen = Collective(self._units[code // 2], bool(code % 2))
            if chosen in self._expected[self._cursor :]:
                self._cursor = self._expected.index(chosen, self._cursor) + 1
            self._run(chosen)
            if code == mine:
                return False

    def _run_next(self) -> Collective:
        self._cursor += 1
        return self._run(self._expected[self._cursor - 1])

    def _run(self, collective: Collective) -> Collective:
        unit, is_gather = collective
        self._served.append(collective)
        self.free_idle()
        if not is_gather:
            self.reduce(unit)
        elif not unit.is_held:
            self._start(unit)
            self._finish(unit)
            if unit.stays_unsharded:
                self._transient.remove(unit)
                unit.is_held = True
            self._prefetch(after=unit)
        return collective

    def reduce(self, unit: Unit) -> None:
        with unit.moving():
            unit.reduce()
        unit.has_gradient = False

    def _prefetch(self, after: Unit) -> None:
        room, coming = after.prefetch_size(self._is_backward), []
        for unit, is_gather in itertools.islice(self._expected, self._cursor, None):
            if room <= 0 or (is_gather and unit is after):
                break
            if is_gather and not unit.is_held:
                coming.append(unit)
                room -= unit.numel
        # In a negotiated pass the guess may have been wrong.
        for unit in [unit for unit in self._started if unit not in coming and not self._is_replaying]:
            self._finish(unit)
        for unit in coming:
            self._start(unit)

    def _start(self, unit: Unit) -> None:
        if unit in self._started:
            return
        if unit.is_unsharded:
            # Another rank needs it, and an all-gather takes all.
            self._reshard(unit)
        with unit.moving():
            unit.start_gather(self._is_backward)
        self._started.append(unit)
        if unit.users:
            self._wait_for(unit)

    def _finish(self, unit: Unit) -> None:
        self._started.remove(unit)
        unit.flush_gradients()
        if not unit.is_unsharded:
            self._wait_for(unit)

    def _wait_for(self, unit: Unit) -> None:
        with unit.moving():
            unit.finish_gather(self._is_backward)
        unit.is_unsharded = True
        self._transient.append(unit)
