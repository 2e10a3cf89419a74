"""The names within a checkpoint's folder, and removing files by those names and no others."""

import contextlib
import json
import posixpath
import re
from collections.abc import Iterable

from lockstep.checkpointing.format.manifest import MANIFEST, is_inside
from lockstep.checkpointing.storage import PARTIAL_SUFFIX, Folder
from lockstep.checkpointing.storage.folder import map_in_threads

EXPORT_LINK = "export"
# There from before a save's first byte until after its commit. Data with neither this nor a manifest
# was once a whole checkpoint.
UNFINISHED = "unfinished"
# Lists the export's files before they are written, as their names follow no pattern.
EXPORT_LIST = "export-files.json"

_DATA_FOLDER = re.compile(r"data-([0-9a-f]{16})")
_EXPORT_FOLDER = re.compile(r"export-[0-9a-f]{16}")
_DATA_FILE = re.compile(r"rank\d{5,}-\d{4,}\.safetensors")


def data_folder(save_id: str) -> str:
    return f"data-{save_id}"


def export_folder(save_id: str) -> str:
    return f"export-{save_id}"


def data_file(save_id: str, rank: int, index: int) -> str:
    return f"{data_folder(save_id)}/rank{rank:05d}-{index:04d}.safetensors"


def marker_file(save_id: str) -> str:
    return f"{data_folder(save_id)}/{UNFINISHED}"


def save_ids(folder: Folder) -> list[str]:
    """The saves, whole or not, that have files here."""
    matches = (_DATA_FOLDER.fullmatch(name) for name, entry in folder.entries().items() if entry.is_folder)
    # Lockstep makes no such link, and what lies behind one may be another checkpoint's.
    return [match[1] for match in matches if match and not folder.link_target(match[0])]


def was_committed(folder: Folder, save_id: str) -> bool:
    names = folder.entries(data_folder(save_id))
    return UNFINISHED not in names and any(map(_DATA_FILE.fullmatch, names))


def remove_saves(folder: Folder, ids: Iterable[str]) -> None:
    for save_id in ids:
        data = folder.child(data_folder(save_id))
        names = data.entries()
        if EXPORT_LIST in names:
            _remove_export(folder, save_id, names[EXPORT_LIST].size or 0)
            data.remove(EXPORT_LIST)
        map_in_threads(data.remove, [name for name in names if _DATA_FILE.fullmatch(name)], data.concurrency)
        data.remove(UNFINISHED)
        data.remove_if_empty()


def _remove_export(folder: Folder, save_id: str, list_size: int) -> None:
    export = folder.child(export_folder(save_id))
    if folder.link_target(export_folder(save_id)):
        return
    # A list that was cut short is from a save that never began its export.
    with contextlib.suppress(ValueError, TypeError):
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


def remove_checkpoint(folder: Folder) -> None:
    """The manifest goes first, so that a kill leaves nothing that claims to be whole."""
    ids = save_ids(folder)
    remove_export_link(folder)
    folder.remove(MANIFEST)
    folder.remove(MANIFEST + PARTIAL_SUFFIX)
    remove_saves(folder, ids)
    folder.remove_if_empty()
