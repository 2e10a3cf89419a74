"""Which checkpoints of a series to remove after a save."""

import contextlib
import dataclasses
import functools

from lockstep.checkpointing.format import layout
from lockstep.checkpointing.format.faults import DamagedCheckpointError, NewerFormatError
from lockstep.checkpointing.format.manifest import MANIFEST, FileRecord
from lockstep.checkpointing.format.reader import Reader
from lockstep.checkpointing.restore import open_together
from lockstep.checkpointing.series import Entry, Series
from lockstep.checkpointing.storage import Folder
from lockstep.errors import CheckpointNotFoundError, ConfigError
from lockstep.ranks.agreement import on_coordinator, together
from lockstep.ranks.communicator import Communicator

# So many of the newest, and of the best, are known to be intact before anything is removed. To check all that are
# kept would make a save's cost grow with the folder.
CHECKED = 4


@dataclasses.dataclass(frozen=True)
class Retention:
    keep: int | None
    keep_every: int | None
    keep_best: int | None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and (type(value) is not int or value < 1):
                default = " to keep all" if name == "keep" else ""
                raise ConfigError(f"{name} is a number from 1 up, or None{default}, but got {value!r}.")


def prune(series: Series, comm: Communicator, saved: Entry, retention: Retention) -> None:
    """After `saved` is committed, remove dead saves, and the earlier checkpoints that are not kept. Collective."""
    earlier = together(
        comm, "save", lambda: [] if comm.rank else _remove_unfinished(series, saved, retention)
    )
    good, damaged = {saved}, set[Entry]()
    old: list[Entry] = []

    def next_to_check() -> Entry | None:
        old[:], relied_on = _choose(series, [e for e in earlier if e not in damaged], saved, retention)
        return next((entry for entry in relied_on if entry not in good), None) if old else None

    while entry := on_coordinator(comm, "save", next_to_check):
        (good if _is_good(series, comm, entry) else damaged).add(entry)
    on_coordinator(comm, "save", lambda: _remove(series, old))


def _choose(
    series: Series, earlier: list[Entry], saved: Entry, retention: Retention
) -> tuple[list[Entry], list[Entry]]:
    """Those to remove, and those that must be good for that."""
    keep, every = retention.keep, retention.keep_every
    if keep is None or len(earlier) < keep:
        return [], []
    known = series.summaries
    counted = [saved, *(entry for entry in earlier if (known.get(entry) or series.summarize(entry)).ids)]
    best = []
    if retention.keep_best:
        scores = [(score, entry) for entry in counted if (score := known[entry].score) is not None]
        best = [entry for _, entry in sorted(scores)[: retention.keep_best]]
    old = [entry for entry in counted[keep:] if not (every and entry.step % every == 0) and entry not in best]
    return old + [entry for entry in earlier if known[entry].has_leftovers], [
        *counted[: min(keep, CHECKED)],
        *best[:CHECKED],
    ]


def _remove_unfinished(series: Series, saved: Entry, retention: Retention) -> list[Entry]:
    """Returns the earlier ones that remain. Those before the last checkpoint were seen to when that was saved."""
    series.summarize(saved)
    if retention.keep is not None:
        series.verdicts[series.stamp(saved)] = True
    earlier = [entry for entry in series.entries() if entry < saved]
    for entry in list(earlier):
        folder = series.folder(entry)
        if series.root.link_target(entry.name):
            continue
        if folder.exists(MANIFEST) or (summary := series.summarize(entry)).is_set_aside:
            break
        if not summary.ids:
            _remove_leftovers(folder)
            earlier.remove(entry)
    return earlier


def _remove(series: Series, entries: list[Entry]) -> None:
    for entry in entries:
        folder = series.folder(entry)
        # The user may have linked a checkpoint from elsewhere into the series.
        if series.root.link_target(entry.name):
            continue
        if not series.summarize(entry).ids:
            _remove_leftovers(folder)
        else:
            with contextlib.suppress(NewerFormatError):
                with contextlib.suppress(CheckpointNotFoundError, DamagedCheckpointError):
                    Reader.open(folder)
                layout.remove_checkpoint(folder)
        del series.summaries[entry]


def _remove_leftovers(folder: Folder) -> None:
    layout.remove_saves(folder, layout.save_ids(folder))
    folder.remove_if_empty()


def _is_good(series: Series, comm: Communicator, entry: Entry) -> bool:
    def look_up() -> tuple[str, bool | None]:
        stamp = series.stamp(entry)
        return stamp, series.verdicts.get(stamp)

    try:
        stamp, verdict = on_coordinator(comm, "save", look_up)
    except (CheckpointNotFoundError, DamagedCheckpointError, NewerFormatError):
        return False
    if verdict is None:
        try:
            reader = open_together(comm, "save", series.folder(entry))
            together(comm, "save", functools.partial(reader.verify, _share_of(reader.index.files(), comm)))
            verdict = True
        except DamagedCheckpointError:
            verdict = False
    series.verdicts[stamp] = verdict
    return verdict


def _share_of(files: list[FileRecord], comm: Communicator) -> list[FileRecord]:
    """Neighbours, which have their checksums in the same index."""
    return files[len(files) * comm.rank // comm.size : len(files) * (comm.rank + 1) // comm.size]
