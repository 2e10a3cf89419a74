"""The checkpoints under one root: their names, and which of them count."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from lockstep.checkpointing.format import layout
from lockstep.checkpointing.format.faults import DamagedCheckpointError
from lockstep.checkpointing.format.manifest import MANIFEST, Lineage, checksum
from lockstep.checkpointing.format.reader import Reader, read_manifest
from lockstep.checkpointing.storage import Folder
from lockstep.errors import CheckpointNotFoundError

NAME = re.compile(r"step-(?P<step>[0-9]{8}|[1-9][0-9]{8,})")
# Under Ray a step may be reported twice, and Ray deletes by name, so each save gets a name of its own.
RAY_NAME = re.compile(r"step-(?P<step>[0-9]{8,})-(?P<run>[0-9a-f]{8})-[0-9a-f]{8}")
# Ray removes old checkpoints by itself, so those that are set aside are linked or copied into this folder.
SET_ASIDE_COPIES = "set-aside"
RUN_FILE = "lockstep-run.json"


class Entry(NamedTuple):
    step: int
    name: str


class Summary(NamedTuple):
    """What the start of a manifest and a listing tell."""

    # The committed saves that are not set aside. Only a folder that has lost its manifest can have several.
    ids: list[str]
    lineage: Lineage | None
    score: float | None
    is_set_aside: bool
    # Whether it has nothing that counts, but files of a save or a removal that was cut short.
    has_leftovers: bool


class RunFile(msgspec.Struct, kw_only=True):
    """A root has one while its run has snapshots in memory, which count only as long as it does."""

    token: str = ""
    run: str = ""
    # Of the latest job that has taken any.
    job: str = ""
    generation: int = 0


class Series:
    def __init__(self, root: Folder, pattern: re.Pattern[str] = NAME) -> None:
        self.root = root
        # Whether a checkpoint is good, by a digest of its files' modification stamps. Reading every kept
        # checkpoint after every save would cost more than the save.
        self.verdicts: dict[str, bool] = {}
        # The last that was seen of each, so that a save need not look into every folder.
        self.summaries: dict[Entry, Summary] = {}
        self._parse = functools.cache(functools.partial(_parse, pattern))

    @classmethod
    def around(cls, folder: Folder) -> "tuple[Series, Entry] | None":
        """The series that `folder`, or what it links to, is one of."""
        for parent, name in (folder.split(), folder.resolved().split()):
            for pattern in (NAME, RAY_NAME):
                if entry := _parse(pattern, name):
                    return cls(parent, pattern), entry
        return None

    def entry(self, step: int) -> Entry:
        """Where to save `step`."""
        return Entry(step, f"step-{step:08d}")

    def folder(self, entry: Entry) -> Folder:
        return self.root.child(entry.name)

    def entries(self) -> list[Entry]:
        """Newest first, complete or not."""
        return sorted(filter(None, map(self._parse, self.root.subfolders())), reverse=True)

    def summarize(self, entry: Entry) -> Summary:
        folder = self.folder(entry)
        head, marked = layout.read_head(folder), layout.set_aside_ids(self._folder_of_marks(entry))
        saves = [] if head else layout.save_ids(folder)
        ids = [head.id] if head else [save_id for save_id in saves if layout.was_committed(folder, save_id)]
        live = [save_id for save_id in ids if save_id not in marked]
        lineage, score = (head.lineage, head.score) if head else (None, None)
        has_leftovers = not live and (not marked.issuperset(saves) or not folder.entries())
        self.summaries[entry] = summary = Summary(live, lineage, score, bool(ids) and not live, has_leftovers)
        return summary

    def current(self, recheck: int | None = None) -> Iterator[tuple[Entry, Summary]]:
        """Those that were once complete and are not set aside, newest first.

        With `recheck`, one of another step than that is taken to be still set aside.
        """
        for entry in self.entries():
            known = None if recheck in (None, entry.step) else self.summaries.get(entry)
            if not (known and known.is_set_aside) and (summary := self.summarize(entry)).ids:
                yield entry, summary

    def to_resume(self) -> Iterable[Entry]:
        """What a resume tries, in order."""
        return self.entries()

    def known_before(self) -> set[Entry]:
        """Those that a resume leaves behind where they are later, though it has found no fault with them."""
        return set()

    def set_aside(self, entry: Entry, ids: Iterable[str]) -> None:
        for save_id in ids:
            layout.set_aside(self._folder_of_marks(entry), save_id)
        self.summarize(entry)

    def _folder_of_marks(self, entry: Entry) -> Folder:
        # A checkpoint that the user has linked in may go on counting in its own series.
        return self.root if self.root.link_target(entry.name) else self.folder(entry)

    def run_file(self) -> RunFile:
        try:
            size = self.root.stat(RUN_FILE).size or 0
            return msgspec.json.decode(self.root.read(RUN_FILE, 0, min(size, 4096)), type=RunFile)
        except (FileNotFoundError, msgspec.DecodeError):
            return RunFile()

    def view(self) -> tuple[Any, ...]:
        """It changes with each save that another job commits here."""
        entries = self.entries()
        newest = next((summary.ids for _, summary in self.current()), None)
        return entries, newest, entries if newest else self.entries()

    def steadily(self, find: Callable[[], Folder | None]) -> Folder | None:
        """What `find` returns. None counts only if no other job has saved and pruned meanwhile."""
        before = None
        while (found := find()) is None and before != (now := self.view()):
            before = now
        return found

    def latest(self) -> Folder | None:
        return self._first_complete(entry for entry, _ in self.current())

    def best(self) -> Folder | None:
        scores = [(each.score, entry) for entry, each in self.current() if each.score is not None]
        return self._first_complete(entry for _, entry in sorted(scores))

    def _first_complete(self, entries: Iterable[Entry]) -> Folder | None:
        for entry in entries:
            with contextlib.suppress(CheckpointNotFoundError, DamagedCheckpointError):
                if self.verdicts.get(self.stamp(entry), True):
                    return self.folder(entry)
        return None

    def note_damage(self, entry: Entry) -> None:
        with contextlib.suppress(CheckpointNotFoundError, DamagedCheckpointError):
            self.verdicts[self.stamp(entry)] = False

    def stamp(self, entry: Entry) -> str:
        """Checks the manifest and the files' sizes on the way."""
        reader = Reader.open(self.folder(entry))
        return checksum(repr((entry, reader.manifest.checksum, reader.check_sizes())).encode())


def _parse(pattern: re.Pattern[str], name: str) -> Entry | None:
    return Entry(int(match["step"]), name) if (match := pattern.fullmatch(name)) else None


def checkpoint_or_newest(folder: Folder) -> Folder:
    """For a manager's root, its newest checkpoint that was ever complete. Any other folder as it is."""
    series = Series(folder)

    def newest() -> Folder | None:
        for entry, _ in series.current():
            with contextlib.suppress(CheckpointNotFoundError):
                read_manifest(series.folder(entry))
                return series.folder(entry)
        return None

    return folder if folder.exists(MANIFEST) else series.steadily(newest) or folder
