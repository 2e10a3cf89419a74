"""The names within a checkpoint's folder, and removing files by those names and no others.

Jobs that share a folder take no lock. A save commits only through its claim, so one whose claim is gone and that the
manifest doesn't name can never become the checkpoint, and only such a save's files are removed.
"""

import contextlib
import json
import posixpath
import re
import secrets
import time
from collections.abc import Iterable, Iterator

from lockstep.checkpointing.format.manifest import (
    HEAD_BYTES,
    HEADER_BYTES,
    MANIFEST,
    Head,
    head_of,
    id_in,
    is_inside,
)
from lockstep.checkpointing.storage import PARTIAL_SUFFIX, Folder
from lockstep.checkpointing.storage.folder import map_in_threads
from lockstep.errors import CheckpointError

EXPORT_LINK = "export"
# There from before a save's first byte until after its commit, and again while it is removed. Data with neither
# this nor a manifest is a damaged checkpoint.
UNFINISHED = "unfinished"
CLAIM = "claim"
# The longest that a job may be frozen in the middle of a commit to a store with no rename.
COMMIT_SECONDS = 3600
# Lists the export's files before they are written, as their names follow no pattern.
EXPORT_LIST = "export-files.json"

_DATA_FOLDER = re.compile(r"data-([0-9a-f]{16})")
_EXPORT_FOLDER = re.compile(r"export-[0-9a-f]{16}")
_DATA_FILE = re.compile(r"rank\d{5,}(-\d{4,}\.safetensors|\.index)")
_SET_ASIDE = re.compile(r"set-aside-([0-9a-f]{16})")
_HOLD = re.compile(r"hold-(\d{1,12})-[0-9a-f]{8}")

# Holds of this process that have ended, though an outage kept their files.
_ended_holds: set[str] = set()


def data_folder(save_id: str) -> str:
    return f"data-{save_id}"


def export_folder(save_id: str) -> str:
    return f"export-{save_id}"


def data_file(save_id: str, rank: int, index: int) -> str:
    return f"{data_folder(save_id)}/rank{rank:05d}-{index:04d}.safetensors"


def index_file(save_id: str, rank: int) -> str:
    return f"{data_folder(save_id)}/rank{rank:05d}.index"


def claim_file(save_id: str) -> str:
    return f"{data_folder(save_id)}/{CLAIM}"


def marker_file(save_id: str) -> str:
    return f"{data_folder(save_id)}/{UNFINISHED}"


def save_ids(folder: Folder) -> list[str]:
    """The saves, complete or not, that have files here."""
    matches = (_DATA_FOLDER.fullmatch(name) for name, entry in folder.entries().items() if entry.is_folder)
    # Lockstep makes no such link, and what lies behind one may be another checkpoint's.
    return [match[1] for match in matches if match and not folder.link_target(match[0])]


def was_committed(folder: Folder, save_id: str) -> bool:
    names = folder.entries(data_folder(save_id))
    return UNFINISHED not in names and any(map(_DATA_FILE.fullmatch, names))


def current_id(folder: Folder) -> str | None:
    """The save that the manifest names."""
    try:
        return id_in(bytes(folder.read(MANIFEST, 0, HEAD_BYTES)))
    except FileNotFoundError:
        return None


def read_head(folder: Folder) -> Head | None:
    try:
        return head_of(bytes(folder.read(MANIFEST, 0, HEADER_BYTES)))
    except FileNotFoundError:
        return None


def set_aside_mark(save_id: str) -> str:
    return f"set-aside-{save_id}"


def set_aside_ids(folder: Folder) -> set[str]:
    return {match[1] for name in folder.entries() if (match := _SET_ASIDE.fullmatch(name))}


def set_aside(folder: Folder, save_id: str) -> None:
    """No resume takes such a save, and only `remove_set_aside` removes it."""
    folder.replace(set_aside_mark(save_id), [])


def preserve_manifest(folder: Folder) -> None:
    """Before a save takes the place of one that is set aside, which can then be loaded from its data folder."""
    if (save_id := current_id(folder)) and folder.exists(set_aside_mark(save_id)):
        raw = folder.read(MANIFEST, 0, folder.stat(MANIFEST).size or 0)
        folder.replace(f"{data_folder(save_id)}/{MANIFEST}", [raw])


def remove_set_aside(folder: Folder) -> None:
    """A mark goes last, so that a kill brings nothing back."""
    ids = sorted(set_aside_ids(folder))
    if current_id(folder) in ids:
        remove_export_link(folder)
        folder.remove(MANIFEST)
    for save_id in ids:
        folder.remove(f"{data_folder(save_id)}/{MANIFEST}")
        if _remove_save(folder, save_id):
            folder.remove(set_aside_mark(save_id))
    folder.remove_if_empty()


@contextlib.contextmanager
def holding(folder: Folder, save_id: str, seconds: float) -> Iterator[None]:
    """Keep a save's files from being removed. It blocks no other save, and ends by itself after `seconds`."""
    data, name = (
        folder.child(data_folder(save_id)),
        f"hold-{int(time.time() + seconds)}-{secrets.token_hex(4)}",
    )
    try:
        data.write(name, [])
        yield
    finally:
        _ended_holds.add(name)
        with contextlib.suppress(CheckpointError):
            data.remove(name)
            _ended_holds.remove(name)


def commit(folder: Folder, save_id: str, manifest: bytes) -> None:
    """Raises `FileNotFoundError` where another job has taken the claim away."""
    if folder.has_atomic_rename:
        folder.replace_through(claim_file(save_id), MANIFEST, [manifest])
        return
    # The other job removes the claim and then looks for a hold, so at least one of the two sees the other.
    with holding(folder, save_id, COMMIT_SECONDS):
        folder.stat(claim_file(save_id))
        folder.replace(MANIFEST, [manifest])


def remove_saves(folder: Folder, ids: Iterable[str]) -> None:
    """Remove those that are not held, set aside or the checkpoint. One that is being written can no longer commit."""
    for save_id in ids:
        if not folder.exists(set_aside_mark(save_id)):
            _remove_save(folder, save_id)


def _remove_save(folder: Folder, save_id: str) -> bool:
    data = folder.child(data_folder(save_id))
    data.remove(CLAIM)
    names = data.entries()
    holds = {name: int(match[1]) for name in names if (match := _HOLD.fullmatch(name))}
    is_held = any(end > time.time() and name not in _ended_holds for name, end in holds.items())
    # A claim that is there now belongs to a save that had only just begun.
    if is_held or CLAIM in names or current_id(folder) == save_id:
        return False
    if EXPORT_LIST in names:
        _remove_export(folder, save_id, names[EXPORT_LIST].size or 0)
        data.remove(EXPORT_LIST)
    map_in_threads(data.remove, [*filter(_DATA_FILE.fullmatch, names), *holds], data.concurrency)
    data.remove(UNFINISHED)
    data.remove_if_empty()
    return True


def _remove_export(folder: Folder, save_id: str, list_size: int) -> None:
    export = folder.child(export_folder(save_id))
    if folder.link_target(export_folder(save_id)):
        return
    # A list that was cut short is from a save that never began its export. One that is gone, another job has seen to.
    with contextlib.suppress(ValueError, TypeError, FileNotFoundError):
        listed = json.loads(bytes(folder.read(f"{data_folder(save_id)}/{EXPORT_LIST}", 0, list_size)))
        names = [name for name in listed if isinstance(name, str) and is_inside(name)]
        for name in names:
            export.remove(name)
        for parent in sorted({posixpath.dirname(name) for name in names}, reverse=True):
            export.remove_if_empty(parent)
    export.remove_if_empty()


def remove_export_link(folder: Folder) -> None:
    if _EXPORT_FOLDER.fullmatch(folder.link_target(EXPORT_LINK) or ""):
        folder.remove(EXPORT_LINK)


def update_export_link(folder: Folder) -> None:
    """Point it at the checkpoint's export, if any. Raises `FileExistsError` where the name is someone else's."""
    linked = None
    # Another job may commit meanwhile.
    while folder.has_links and (save_id := current_id(folder)) and save_id != linked:
        linked, target = save_id, export_folder(save_id)
        if folder.link_target(EXPORT_LINK) != target:
            remove_export_link(folder)
            if folder.exists(target):
                folder.link(EXPORT_LINK, target)
                # A link to another export is another job's, which goes on to check the manifest as well.
                if not _EXPORT_FOLDER.fullmatch(folder.link_target(EXPORT_LINK) or target):
                    raise FileExistsError(folder.locate(EXPORT_LINK))


def repair_export_link(folder: Folder) -> None:
    """After a save that was killed around its commit. A folder that can't be written to is left as it is."""
    with contextlib.suppress(CheckpointError, FileExistsError):
        ids = save_ids(folder) if folder.has_links else []
        if any(folder.exists(marker_file(save_id)) for save_id in ids):
            update_export_link(folder)


def remove_checkpoint(folder: Folder) -> None:
    """The manifest goes before the data, so that a kill leaves nothing that claims to be complete."""
    ids = sorted(set(save_ids(folder)) - set_aside_ids(folder))
    # A full disk must not stop what makes room on it.
    with contextlib.suppress(CheckpointError):
        for save_id in ids:
            folder.write(marker_file(save_id), [])
    remove_export_link(folder)
    folder.remove(MANIFEST)
    folder.remove(MANIFEST + PARTIAL_SUFFIX)
    remove_saves(folder, ids)
    folder.remove_if_empty()
