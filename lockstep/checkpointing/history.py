"""What a job has loaded and saved, by which it tells its own checkpoints from another job's."""

import dataclasses
import secrets
import time
import weakref
from collections.abc import Callable
from typing import Any

from lockstep.checkpointing.format.manifest import Lineage


def new_id() -> str:
    return secrets.token_hex(8)


@dataclasses.dataclass(kw_only=True)
class Position:
    """Where a job stands at one path or in one series. Only the coordinator's is kept up to date."""

    run: str = dataclasses.field(default_factory=new_id)
    # One more than that of any job whose work was there when this one loaded, like a fencing token.
    generation: int = 1
    # Of the checkpoint or snapshot that it last loaded or wrote there.
    step: int = -1
    save_id: str | None = None
    # The saves after that step which existed when it loaded.
    abandoned: frozenset[str] = frozenset()
    # The `step` that the job's first `resume` was given.
    went_back_to: int | None = None
    # The run file's token, while the snapshots under it are this job's own past.
    token: str | None = None
    # The store and slot of the snapshot that it goes on from.
    snapshot: tuple[str, int] | None = None


@dataclasses.dataclass
class ModelHistory:
    # By the identity of a series' root.
    positions: dict[str, Position] = dataclasses.field(default_factory=dict)
    # The roots from which it has loaded some parts only.
    sources: set[str] = dataclasses.field(default_factory=set)
    # By root, its snapshots in memory, which outlive any one manager.
    snapshots: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The run and the save that its state comes from.
    run: str = dataclasses.field(default_factory=new_id)
    parent: str | None = None
    updates: int = 0
    # Each is called before the next update, until it has once raised nothing.
    checks: list[Callable[[], None]] = dataclasses.field(default_factory=list)


class History:
    """A strategy has one. Series are tracked for each model, since one job may train several in turn."""

    def __init__(self) -> None:
        self.job = new_id()
        self.began = time.time()
        # Of what it has loaded or saved. Its next save is later than that, whatever this machine's clock says.
        self.latest_time = 0.0
        # By the identity of a checkpoint's folder.
        self.paths: dict[str, Position] = {}
        self.was_asked_to_stop = False
        # As a model's, but before the update of any.
        self.checks: list[Callable[[], None]] = []
        # Each is told whether the job is known to have ended normally, or None where that can't be told.
        self.at_end: list[Callable[[bool | None], None]] = []
        self._models: weakref.WeakKeyDictionary[Any, ModelHistory] = weakref.WeakKeyDictionary()

    def of(self, module: object) -> ModelHistory:
        return self._models.get(module) or self._models.setdefault(module, ModelHistory())

    def knows(self, root: str) -> bool:
        """Whether any model has loaded from this root, or begun a run there."""
        return any(root in {*own.positions, *own.sources} for own in self._models.values())

    def before_update(self, module: object) -> None:
        own = self.of(module)
        for checks in (self.checks, own.checks):
            while checks:
                checks[-1]()
                checks.pop()
        own.updates += 1

    def end(self, is_normal: bool | None) -> None:
        while self.at_end:
            self.at_end.pop()(False if self.was_asked_to_stop else is_normal)

    def lineage(self, position: Position, parent: str | None) -> Lineage:
        self.latest_time = max(time.time(), self.latest_time + 1e-6)
        return Lineage(
            run=position.run,
            job=self.job,
            generation=position.generation,
            parent=parent,
            went_back_to=position.went_back_to,
            time=self.latest_time,
        )
