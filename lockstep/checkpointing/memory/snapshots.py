"""The snapshots of one run, from its first to the end of the job."""

import contextlib
import dataclasses

import msgspec

from lockstep.checkpointing.background import BackgroundSaves
from lockstep.checkpointing.fencing import SeriesFence
from lockstep.checkpointing.handle import CheckpointHandle
from lockstep.checkpointing.history import History, ModelHistory, Position, new_id
from lockstep.checkpointing.memory.store import Store
from lockstep.checkpointing.memory.writer import SnapshotWriter, capacity_for
from lockstep.checkpointing.series import RUN_FILE, RunFile, Series
from lockstep.checkpointing.snapshot import Snapshot
from lockstep.errors import CheckpointError, LockstepError
from lockstep.internals.python import watch_main_program
from lockstep.ranks.agreement import on_coordinator
from lockstep.ranks.communicator import Communicator


@dataclasses.dataclass
class MemorySnapshots:
    """The job keeps it to its end, so it holds no handle, model or buffer of a save."""

    comm: Communicator
    series: Series
    history: History
    own: ModelHistory
    background_saves: BackgroundSaves
    # The last that the job has saved here, and the last that it has taken a snapshot of or resumed from.
    saved_step: int = -1
    taken_step: int = -1
    has_written: bool = False
    updates_at_resume: int = 0
    _writer: SnapshotWriter | None = None
    # The one that `_writer` was set up for. A load makes another.
    _position: Position | None = None
    _background: Communicator | None = None

    def __post_init__(self) -> None:
        self._root = self.series.root.identity
        self.history.at_end.append(self._end)
        watch_main_program()

    def wait(self) -> None:
        if self._writer:
            self._writer.wait()

    def take(self, handle: CheckpointHandle, step: int) -> None:
        """Collective."""
        self.wait()
        snapshot = handle.capture("snapshot", step, {})
        pieces = snapshot.pieces
        position, writer = self.own.positions[self._root], self._writer
        is_ready = (
            writer is not None
            and not writer.is_broken
            and position is self._position
            and position.token is not None
            and sum(piece.data.nbytes for piece in pieces) <= writer.capacity
            and writer.store.path.exists()
        )
        if not all(ready for (ready,) in self.comm.roll_call("snapshot", [is_ready])):
            self._set_up(snapshot, position, capacity_for(pieces))
        assert self._writer
        snapshot.header.lineage = self.history.lineage(position, self.own.parent)
        self._writer.take(snapshot)
        self.has_written, self.taken_step = True, snapshot.header.step

    def _set_up(self, snapshot: Snapshot, position: Position, capacity: int) -> None:
        comm, writer = self.comm, self._writer
        self.background_saves.join()
        if writer:
            self._writer = None
            writer.close()
            if position is self._position:
                position.snapshot = writer.newest
        self._background = self._background or comm.new_background()
        position.token, name = on_coordinator(comm, "snapshot", lambda: self._claim_root(snapshot, position))
        try:
            self._writer = SnapshotWriter(
                comm, self._background, self.series.root, name, capacity, position.snapshot
            )
        except CheckpointError:
            if not position.snapshot:
                on_coordinator(comm, "snapshot", lambda: self.series.root.remove(RUN_FILE))
            raise
        self._position = position

    def _claim_root(self, snapshot: Snapshot, position: Position) -> tuple[str, str]:
        """The first snapshot counts as a save: a zombie's is refused, and one after going back sets aside."""
        SeriesFence(self.series, self.history, self.own).confirm(snapshot.header)
        token = position.token or new_id()
        record = RunFile(token=token, run=position.run, job=self.history.job, generation=position.generation)
        self.series.root.replace(RUN_FILE, [msgspec.json.encode(record)])
        return token, Store.new_name(self.series.root, token, position.generation)

    def _end(self, is_normal: bool | None) -> None:
        """Not collective: the last rank of each machine to end normally removes what lies there."""
        writer, self._writer = self._writer, None
        try:
            if writer:
                writer.close()
        except (LockstepError, RuntimeError, ValueError):
            # A rank is gone, or the caller has destroyed the process groups.
            return
        position = self.own.positions.get(self._root)
        if position is None or not (is_normal or (is_normal is None and self.saved_step >= self.taken_step)):
            return
        if not (self.has_written or (position.snapshot and self.own.updates > self.updates_at_resume)):
            return
        if writer:
            writer.store.sign_off(self.comm.rank)
            if writer.store.ranks():
                return
            writer.store.remove()
        for store in Store.all(self.series.root):
            if store.generation <= position.generation and not store.is_in_use():
                store.remove()
        with contextlib.suppress(CheckpointError):
            if writer or (position.token and self.comm.rank == 0):
                record = self.series.run_file()
                is_later = record.job != self.history.job and record.generation >= position.generation
                if record.token and not is_later:
                    self.series.root.remove(RUN_FILE)
