"""A Ray run's folder as a series, of which Ray keeps the list and removes the old checkpoints."""

import os
import posixpath
import secrets
from collections.abc import Iterable
from typing import Any

from lockstep.checkpointing import open_folder
from lockstep.checkpointing.series import RAY_NAME, SET_ASIDE_COPIES, Entry, Series
from lockstep.errors import CheckpointError, warn
from lockstep.internals.ray import RunStorage


class RaySeries(Series):
    def __init__(self, storage: RunStorage) -> None:
        self.storage = storage
        super().__init__(open_folder(self.checkpoint("")), RAY_NAME)
        self._reported: list[Entry] = []
        self._orphans: list[Entry] = []

    def checkpoint(self, name: str) -> Any:
        import ray.train

        return ray.train.Checkpoint(posixpath.join(self.storage.path, name), self.storage.filesystem)

    def entry(self, step: int) -> Entry:
        return Entry(step, f"step-{step:08d}-{self.storage.run_id[:8]}-{secrets.token_hex(4)}")

    def fetch_reported(self) -> None:
        """Ask Ray for its checkpoints, once it has taken in all earlier reports."""
        import ray.train

        def name_of(checkpoint: Any) -> str:
            return posixpath.relpath(checkpoint.path, self.storage.path)

        kept = ray.train.get_all_reported_checkpoints(ray.train.CheckpointConsistencyMode.COMMITTED)
        names, entries = {name_of(each.checkpoint) for each in kept}, self.entries()
        self._orphans = [entry for entry in entries if entry.name not in names]
        self._reported = []
        if (latest := ray.train.get_checkpoint()) is not None:
            # The user may have reported a folder of their own.
            first = self._parse(name_of(latest)) or Entry(0, name_of(latest))
            self._reported = list(
                dict.fromkeys([first, *(entry for entry in entries if entry.name in names)])
            )

    def to_resume(self) -> Iterable[Entry]:
        return self._reported

    def known_before(self) -> set[Entry]:
        """Ray's order, and not the step, says which is the latest."""
        return {*self._orphans, *self._reported}

    def remove_orphans(self) -> None:
        """Ray never deletes what it was not told of. A complete checkpoint of another `fit` stays in any case.

        Only a job that writes may do this: a reader would take the trainer's save for a dead one.
        """
        orphans, self._orphans = self._orphans, []
        try:
            for entry in orphans:
                summary, is_ours = self.summarize(entry), f"-{self.storage.run_id[:8]}-" in entry.name
                if not summary.is_set_aside and (is_ours or not summary.ids) and self.folder(entry).exists():
                    self.storage.filesystem.delete_dir(posixpath.join(self.storage.path, entry.name))
        except (CheckpointError, OSError) as error:
            warn(f"Unreported checkpoints remain. {error}")

    def set_aside(self, entry: Entry, ids: Iterable[str]) -> None:
        super().set_aside(entry, ids)
        if self.storage.prunes:
            self._copy(entry.name, posixpath.join(SET_ASIDE_COPIES, entry.name))

    def _copy(self, source: str, target: str) -> None:
        filesystem, path = self.storage.filesystem, self.storage.path
        filesystem.create_dir(posixpath.join(path, target))
        for name, info in self.root.entries(source).items():
            inner = posixpath.join(source, name), posixpath.join(target, name)
            if self.root.link_target(inner[0]):
                continue
            if info.is_folder:
                self._copy(*inner)
            elif not self.root.exists(inner[1]) and not self._link(*inner):
                filesystem.copy_file(*(posixpath.join(path, each) for each in inner))

    def _link(self, source: str, target: str) -> bool:
        if not self.root.has_links:
            return False
        try:
            os.link(self.root.locate(source), self.root.locate(target))
        except OSError:
            return False
        return True
