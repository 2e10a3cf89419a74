"""A job's part in a series: resuming from it, going back in it, and saving to it. The manager and Ray share this."""

import functools
import logging
import weakref
from concurrent.futures import Future

from lockstep import spans
from lockstep.checkpointing.background import AfterCommit
from lockstep.checkpointing.capture import check_step
from lockstep.checkpointing.export import ExportOption
from lockstep.checkpointing.fencing import SeriesFence, continuing, position_after
from lockstep.checkpointing.format import layout
from lockstep.checkpointing.format.faults import DamagedCheckpointError
from lockstep.checkpointing.format.rereading import until_steady
from lockstep.checkpointing.handle import CheckpointHandle
from lockstep.checkpointing.history import Position
from lockstep.checkpointing.memory.reader import StoredSnapshot, find_snapshots, open_snapshot
from lockstep.checkpointing.memory.snapshots import MemorySnapshots
from lockstep.checkpointing.memory.store import Store
from lockstep.checkpointing.parts.base import LoadOptions
from lockstep.checkpointing.series import Entry, Series, Summary
from lockstep.errors import CheckpointError, CheckpointNotFoundError, abridge, warn
from lockstep.ranks.agreement import on_coordinator, together

logger = logging.getLogger("lockstep")


class Run:
    """`resume_call` and `other_root` are what errors tell the user to write."""

    def __init__(
        self,
        handle: CheckpointHandle,
        series: Series,
        resume_call: str = "resume({})",
        other_root: str = "another root",
    ) -> None:
        self.handle, self.series = handle, series
        self._comm, self._own = handle.comm, handle.history
        self._root = series.root.identity
        self._resume_call, self._other_root = resume_call, other_root
        # Until it has resumed or saved, the job may be the restart of one that went back.
        self._has_begun = False
        if self._root not in self._own.snapshots:
            self._own.snapshots[self._root] = MemorySnapshots(
                handle.comm, series, handle.job.history, self._own, handle.job.background_saves
            )
        self.snapshots: MemorySnapshots = self._own.snapshots[self._root]

    # Beginning without a resume

    def check_before_first_update(self) -> None:
        """So that a forgotten `resume` costs no more than that. Not collective."""
        reference = weakref.ref(self)

        def check() -> None:
            # A job may take its first weights from a series that it never saves to.
            if (run := reference()) and run._root not in {*run._own.positions, *run._own.sources}:
                run._require_new_root()
                run._own.positions[run._root] = Position()

        self._own.checks.append(check)

    def _require_new_root(self) -> None:
        require_new_root(self.series, self._resume_call, self._other_root, self._own.parent)

    def enter(self, call: str) -> None:
        """Before the job writes anything. Collective."""
        self._has_begun = True
        if any(is_new for (is_new,) in self._comm.roll_call(call, [self._root not in self._own.positions])):
            self.handle.wait()
            on_coordinator(self._comm, call, self._require_new_root)
            self._own.positions[self._root] = Position()

    # Saving

    @spans.CHECKPOINT
    def save(
        self,
        entry: Entry,
        *,
        wait: bool,
        export: ExportOption,
        score: float | None = None,
        after_commit: AfterCommit | None = None,
    ) -> Future[str]:
        self.enter("save")
        fence = SeriesFence(self.series, self.handle.job.history, self._own)
        folder = self.series.folder(entry)
        committed = self.handle.save_then(
            after_commit, folder, entry.step, wait=wait, export=export, fence=fence, score=score
        )
        self.snapshots.has_written, self.snapshots.saved_step = True, entry.step
        return committed

    @spans.CHECKPOINT
    def snapshot(self, step: int) -> None:
        self.enter("snapshot")
        self.snapshots.take(self.handle, step)

    # Resuming

    def resume(self, step: int | None, hyperparameters: str) -> int:
        comm, problems = self._comm, list[str]()
        comm.roll_call("resume")
        self.handle.wait()
        self.snapshots.wait()
        step, options = together(
            comm,
            "resume",
            lambda: (
                None if step is None else check_step(step),
                LoadOptions(hyperparameters=hyperparameters),
            ),
        )
        comm.require_equal("resume", "arguments", {"step": str(step)})
        earlier = self._own.positions.get(self._root)
        went_back_to = earlier.went_back_to if earlier and self._has_begun else step
        try:
            position = until_steady(
                comm,
                self.series.root,
                self.series.view,
                functools.partial(self._load, step, options, problems),
            )
        except CheckpointNotFoundError:
            if step:
                raise
            position = on_coordinator(
                comm, "resume", lambda: position_after(self.series, -1, self.series.known_before())
            )
        finally:
            for problem in problems:
                warn(problem)
        position.went_back_to = went_back_to
        self._own.positions[self._root], self._has_begun = position, True
        self._own.run, self.snapshots.updates_at_resume = position.run, self._own.updates
        return max(position.step, 0)

    def _load(self, step: int | None, options: LoadOptions, problems: list[str], hold: float) -> Position:
        problems.clear()
        comm, series = self._comm, self.series
        token = on_coordinator(comm, "resume", lambda: series.run_file().token)
        snapshots = find_snapshots(comm, series.root, token) if token else []
        if step is None or (not self._has_begun and self._has_gone_back_to(step, snapshots)):
            return self._load_newest(snapshots, options, problems, hold)
        if step == 0:
            return on_coordinator(comm, "resume", lambda: position_after(series, -1))
        entry, position = on_coordinator(
            comm, "resume", lambda: (self._find(step), position_after(series, step))
        )
        return continuing(position, self.handle.load_holding(series.folder(entry), hold, options))

    def _has_gone_back_to(self, step: int, snapshots: list[StoredSnapshot]) -> bool:
        """Whether what is newest comes from a job that began with `resume(step)`. Collective."""
        lineages = (summary.lineage for _, summary in self.series.current() if summary.lineage)
        newest = on_coordinator(self._comm, "resume", lambda: next(lineages, None))
        if snapshots and (newest is None or snapshots[0].lineage.generation > newest.generation):
            newest = snapshots[0].lineage
        if newest is None or newest.went_back_to != step:
            return False
        if self._comm.rank == 0:
            logger.warning(
                "The run under %s has already gone back to step %d, so it continues from what it has saved since.",
                self.series.root,
                step,
            )
        return True

    def _find(self, step: int) -> Entry:
        entries = list(self.series.to_resume())
        same = {entry: self.series.summarize(entry) for entry in entries if entry.step == step}
        for entry, summary in same.items():
            if summary.ids:
                return entry
        for entry, summary in same.items():
            if summary.is_set_aside:
                raise CheckpointError(
                    f"Step {step} was set aside when the run went back, so no resume takes it. To go on from it "
                    f"all the same, call handle.load({self.series.folder(entry).location!r})."
                )
        steps = abridge(entry.step for entry, _ in self.series.current()) or "none"
        raise CheckpointNotFoundError(
            f"There is no checkpoint of step {step} under {self.series.root}. The steps there: {steps}."
        )

    def _load_newest(
        self, snapshots: list[StoredSnapshot], options: LoadOptions, problems: list[str], hold: float
    ) -> Position:
        comm, series = self._comm, self.series
        damage: dict[Entry, str] = {}
        for entry in on_coordinator(comm, "resume", self._entries_to_resume):
            summary = on_coordinator(comm, "resume", functools.partial(series.summarize, entry))
            if summary.is_set_aside:
                continue
            while summary.ids and snapshots and _is_newer(snapshots[0], entry, summary):
                if position := self._load_snapshot(snapshots.pop(0), options, set(damage), problems):
                    return position
            try:
                loaded = self.handle.load_holding(series.folder(entry), hold, options)
            except CheckpointNotFoundError as error:
                problems.append(f"Passing over the incomplete checkpoint of step {entry.step}. {error}")
            except DamagedCheckpointError as error:
                problems.append(f"Passing over the DAMAGED checkpoint of step {entry.step}. {error}")
                damage[entry] = str(error)
                together(comm, "resume", functools.partial(series.note_damage, entry))
            else:
                return continuing(self._going_on_from(loaded.step, set(damage)), loaded)
        for found in snapshots:
            if position := self._load_snapshot(found, options, set(damage), problems):
                return position
        if damage:
            raise CheckpointError(
                f"There are checkpoints under {series.root}, but none is good. "
                f"{' '.join(list(damage.values())[:3])} Restore one from a copy, or set them aside and start afresh "
                f"with {self._resume_call.format('step=0')}."
            )
        raise CheckpointNotFoundError

    def _load_snapshot(
        self, found: StoredSnapshot, options: LoadOptions, damaged: set[Entry], problems: list[str]
    ) -> Position | None:
        try:
            with open_snapshot(self._comm, found) as reader:
                loaded = self.handle.load_from(reader, options)
        except DamagedCheckpointError as error:
            problems.append(f"Passing over the incomplete snapshot of step {found.step}. {error}")
            return None
        # A snapshot has no id of its own.
        self._own.parent, self.snapshots.taken_step = found.lineage.parent, found.step
        position = continuing(self._going_on_from(found.step, damaged), loaded)
        position.token, position.snapshot = Store(found.store).token, (found.store, found.slot)
        return position

    def _going_on_from(self, step: int, damaged: set[Entry]) -> Position:
        """A later checkpoint that was not passed over is one that another job has saved meanwhile."""
        return on_coordinator(
            self._comm,
            "resume",
            lambda: position_after(self.series, step, damaged | self.series.known_before()),
        )

    def _entries_to_resume(self) -> list[Entry]:
        entries, root = list(self.series.to_resume()), self.series.root
        if not entries and layout.save_ids(root):
            raise CheckpointError(
                f"{root} is one checkpoint, not the root of a series. Load it with handle.load(path), and "
                "give the manager the folder that holds step-* folders, or a new one."
            )
        if not entries:
            root.require_reachable()
        return entries


def _is_newer(snapshot: StoredSnapshot, entry: Entry, summary: Summary) -> bool:
    if summary.lineage is None:
        return snapshot.step > entry.step
    return (snapshot.lineage.generation, snapshot.step) > (summary.lineage.generation, entry.step)


def require_new_root(series: Series, resume_call: str, other_root: str, own_save: str | None = None) -> None:
    """For a job that has not resumed. `own_save` is the last that it made, which may be there."""
    newest = next(series.current(), None)
    if (newest and newest[1].ids == [own_save]) or not (newest or series.run_file().token):
        return
    held = f"checkpoints, up to step {newest[0].step}" if newest else "snapshots"
    raise CheckpointError(
        f"{series.root} holds another run's {held}, and this job has not resumed from them. Call "
        f"{resume_call.format('').replace(', )', ')')} to continue that run, choose {other_root} for a new one, or "
        f"call {resume_call.format('step=0')} to set them aside and start afresh."
    )
