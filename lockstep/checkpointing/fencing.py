"""Which saves may commit: a job never replaces or outranks what another has saved since it loaded.

All of this runs on the coordinator.
"""

import contextlib
from collections.abc import Collection
from typing import NamedTuple, Protocol

from lockstep.checkpointing.format import layout
from lockstep.checkpointing.format.manifest import Header, Lineage, Manifest
from lockstep.checkpointing.history import History, ModelHistory, Position, new_id
from lockstep.checkpointing.series import RUN_FILE, Entry, RunFile, Series
from lockstep.checkpointing.storage import Folder
from lockstep.errors import CheckpointError


class Fence(Protocol):
    def admit(self, header: Manifest) -> None:
        """Before anything is written or removed: raise, or give `header` its lineage."""

    def confirm(self, header: Manifest) -> None:
        """The same check, just before the commit."""

    def note_commit(self, header: Manifest) -> None: ...


def superseded(folder: Folder, theirs: str, step: int) -> CheckpointError:
    return CheckpointError(
        f"Another job has saved {theirs} to {folder} since this one began or loaded, so step {step} was not "
        "saved. If this job is an earlier attempt that is still alive, end it. Otherwise load that checkpoint "
        "first, or give each job a folder of its own."
    )


class PathFence:
    """For one folder. A job that begins after the last save there may replace it."""

    def __init__(self, folder: Folder, history: History, own: ModelHistory) -> None:
        self._folder, self._history, self._own = folder, history, own

    def admit(self, header: Manifest) -> None:
        header.lineage = self._history.lineage(self._position(header), self._own.parent)

    def confirm(self, header: Manifest) -> None:
        self._position(header)

    def _position(self, header: Manifest) -> Position:
        head, position = layout.read_head(self._folder), self._history.paths.get(self._folder.identity)
        theirs = head.lineage if head else None
        if head and theirs and theirs.job != self._history.job:
            if position is None:
                is_newer = theirs.time > self._history.began and head.step > header.step
            else:
                is_ahead = head.step > header.step or theirs.generation >= position.generation
                is_newer = head.id != position.save_id and is_ahead
            if is_newer:
                raise superseded(self._folder, f"step {head.step}", header.step)
        return position or Position(run=self._own.run, generation=1 + (theirs.generation if theirs else 0))

    def note_commit(self, header: Manifest) -> None:
        assert header.lineage
        self._own.parent = header.id
        self._history.paths[self._folder.identity] = Position(
            run=header.lineage.run, generation=header.lineage.generation, step=header.step, save_id=header.id
        )


class SeriesFence:
    """For a series. What the job has gone back from is set aside before its save commits."""

    def __init__(self, series: Series, history: History, own: ModelHistory) -> None:
        self._series, self._history, self._own = series, history, own
        self._position = own.positions[series.root.identity]

    def admit(self, header: Manifest) -> None:
        self._left_behind(header.step)
        self._run_file(header.step)
        header.lineage = self._history.lineage(self._position, self._own.parent)

    def confirm(self, header: Manifest) -> None:
        token = self._run_file(header.step).token
        # The newest last, so that after a kill a resume takes either that or the one that was loaded.
        for entry, ids in reversed(self._left_behind(header.step)):
            self._series.set_aside(entry, ids)
        if token != self._position.token:
            # The job doesn't go on from those snapshots, or somebody has ended its own.
            self._position.token = None
            if token:
                self._series.root.remove(RUN_FILE)

    def _run_file(self, step: int) -> RunFile:
        record = self._series.run_file()
        if (
            record.token
            and record.job != self._history.job
            and record.generation >= self._position.generation
        ):
            raise superseded(self._series.root, "a snapshot", step)
        return record

    def note_commit(self, header: Manifest) -> None:
        position = self._position
        position.step, position.save_id, position.abandoned = header.step, header.id, frozenset()
        self._own.parent = header.id

    def _left_behind(self, step: int) -> list[tuple[Entry, list[str]]]:
        """The checkpoints that `step` doesn't continue, newest first. Raises where one is another job's."""
        position, found = self._position, []
        # A job that counts its steps anew has left all from `step` on.
        last_kept = position.step if step >= position.step else step - 1
        for entry, summary in self._series.current(recheck=step):
            theirs = summary.lineage
            is_earlier_job = theirs is None or theirs.generation < position.generation
            is_known = (
                position.abandoned.issuperset(summary.ids)
                or (theirs is not None and theirs.job == self._history.job)
                or (is_earlier_job and entry.step <= position.step)
            )
            if not is_known:
                # The job that this one has replaced may have lived on for a while, and saved lower steps.
                if not (theirs and is_earlier_job and entry.step < step and not position.abandoned):
                    raise superseded(self._series.folder(entry), f"step {entry.step}", step)
            elif entry.step > last_kept:
                found.append((entry, summary.ids))
            else:
                break
        return found


def position_after(series: Series, step: int, among: Collection[Entry] | None = None) -> Position:
    """The position of a job that is about to go on from `step`, and so leaves the later checkpoints `among`."""
    abandoned, generation = set(), series.run_file().generation
    for entry, summary in series.current(recheck=None):
        is_seen = entry.step <= step or among is None or entry in among
        if is_seen and summary.lineage:
            generation = max(generation, summary.lineage.generation)
        if entry.step <= step:
            break
        if is_seen:
            abandoned.update(summary.ids)
    return Position(generation=generation + 1, step=step, abandoned=frozenset(abandoned))


class SeriesPosition(NamedTuple):
    # The identity of a series' root.
    root: str
    # Of a job that loads all parts. One that loads only some doesn't go back.
    position: Position | None


def find_series_position(folder: Folder, *, loads_all: bool) -> SeriesPosition | None:
    """For a job that is about to load `folder`, if that is one of a series."""
    # A reader may have no right to list the root.
    with contextlib.suppress(CheckpointError):
        if found := Series.around(folder):
            series, entry = found
            return SeriesPosition(
                series.root.identity, position_after(series, entry.step) if loads_all else None
            )
    return None


def continuing(position: Position, loaded: Header) -> Position:
    """`position`, once the job has loaded this checkpoint or snapshot. An older format's begins a run."""
    theirs: Lineage | None = loaded.lineage
    position.save_id, position.run = loaded.id, theirs.run if theirs else new_id()
    position.generation = max(position.generation, 1 + (theirs.generation if theirs else 0))
    return position
