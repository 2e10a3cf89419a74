"""The checkpoints under one root: their names, and which of them to remove."""

import contextlib
import itertools
import re
from collections.abc import Callable
from typing import Any

from lockstep.checkpointing.format import layout
from lockstep.checkpointing.format.faults import (
    DamagedCheckpointError,
    NewerFormatError,
    on_coordinator,
    together,
)
from lockstep.checkpointing.format.manifest import MANIFEST, FileRecord, checksum
from lockstep.checkpointing.format.reader import Reader, read_manifest
from lockstep.checkpointing.restore import open_together
from lockstep.checkpointing.storage import Folder
from lockstep.errors import CheckpointNotFoundError
from lockstep.ranks.communicator import Communicator


class Series:
    def __init__(self, root: Folder) -> None:
        self.root = root
        # Whether a checkpoint is good, by a digest of its files' modification stamps. Reading every kept
        # checkpoint after every save would cost more than the save.
        self._verdicts: dict[str, bool] = {}

    def folder(self, step: int) -> Folder:
        return self.root.child(_name(step))

    def steps(self) -> list[int]:
        """Newest first, whole or not."""
        names = [name for name, entry in self.root.entries().items() if entry.is_folder]
        matches = (re.fullmatch(r"step-([0-9]+)", name) for name in names)
        return sorted(
            (int(match[1]) for match in matches if match and match[0] == _name(int(match[1]))), reverse=True
        )

    def view(self) -> tuple[Any, ...]:
        """It changes with each save that another job commits here."""
        steps = self.steps()
        newest = next(filter(None, (layout.current_id(self.folder(step)) for step in steps)), None)
        return steps, newest, steps if newest else self.steps()

    def steadily(self, find: Callable[[], Folder | None]) -> Folder | None:
        """What `find` returns. None counts only if no other job has saved and pruned meanwhile."""
        before = None
        while (found := find()) is None and before != (now := self.view()):
            before = now
        return found

    def latest(self, after: int = -1) -> Folder | None:
        for step in itertools.takewhile(lambda step: step > after, self.steps()):
            try:
                if self._verdicts.get(self._stamp(step), True):
                    return self.folder(step)
            except (CheckpointNotFoundError, DamagedCheckpointError):
                continue
        return None

    def note_damage(self, step: int) -> None:
        try:
            self._verdicts[self._stamp(step)] = False
        except (CheckpointNotFoundError, DamagedCheckpointError):
            return

    def prune(self, comm: Communicator, saved: int, keep: int | None) -> None:
        """After step `saved` is committed, remove dead saves and all before the `keep` newest good ones."""
        steps = on_coordinator(comm, "save", lambda: self._remove_unfinished(saved, keep))
        if keep is None or len(steps) <= keep:
            return
        good = 0
        for place, step in enumerate(steps):
            good += step == saved or self._is_good(comm, step)
            if good == keep:
                old = [other for other in steps[place + 1 :] if other != saved]
                on_coordinator(comm, "save", lambda: self._remove(old))  # noqa: B023
                return

    def _remove_unfinished(self, saved: int, keep: int | None) -> list[int]:
        """Returns the steps that remain. Those before the last checkpoint were seen to when that was saved."""
        if keep is not None:
            self._verdicts[self._stamp(saved)] = True
        steps = self.steps()
        for step in [step for step in steps if step < saved and not self.root.link_target(_name(step))]:
            folder = self.folder(step)
            if folder.exists(MANIFEST):
                break
            ids = layout.save_ids(folder)
            if not any(layout.was_committed(folder, save_id) for save_id in ids):
                layout.remove_saves(folder, ids)
                folder.remove_if_empty()
                steps.remove(step)
        return steps

    def _remove(self, steps: list[int]) -> None:
        for step in steps:
            # The user has linked a checkpoint from elsewhere into the series.
            if self.root.link_target(_name(step)):
                continue
            folder = self.folder(step)
            try:
                Reader.open(folder)
            except NewerFormatError:
                continue
            except (CheckpointNotFoundError, DamagedCheckpointError):
                # With no data of ours beside it, a manifest that we can't read is someone else's.
                if not layout.save_ids(folder):
                    folder.remove_if_empty()
                    continue
            layout.remove_checkpoint(folder)

    def _is_good(self, comm: Communicator, step: int) -> bool:
        def look_up() -> tuple[str, bool | None]:
            stamp = self._stamp(step)
            return stamp, self._verdicts.get(stamp)

        try:
            stamp, verdict = on_coordinator(comm, "save", look_up)
        except (CheckpointNotFoundError, DamagedCheckpointError, NewerFormatError):
            return False
        if verdict is None:
            try:
                reader = open_together(comm, "save", self.folder(step))
                together(comm, "save", lambda: reader.verify(_share_of(reader.index.files(), comm)))
                verdict = True
            except DamagedCheckpointError:
                verdict = False
        self._verdicts[stamp] = verdict
        return verdict

    def _stamp(self, step: int) -> str:
        """Checks the manifest and the files' sizes on the way."""
        reader = Reader.open(self.folder(step))
        return checksum(repr((step, reader.manifest.checksum, reader.check_sizes())).encode())


def checkpoint_or_newest(folder: Folder) -> Folder:
    """For a manager's root, its newest checkpoint that was ever complete. Any other folder as it is."""
    series = Series(folder)

    def newest() -> Folder | None:
        for step in series.steps():
            with contextlib.suppress(CheckpointNotFoundError):
                read_manifest(series.folder(step))
                return series.folder(step)
        return None

    return folder if folder.exists(MANIFEST) else series.steadily(newest) or folder


def _share_of(files: list[FileRecord], comm: Communicator) -> list[FileRecord]:
    """Neighbours, which have their checksums in the same index."""
    return files[len(files) * comm.rank // comm.size : len(files) * (comm.rank + 1) // comm.size]


def _name(step: int) -> str:
    return f"step-{step:08d}"
