"""`lockstep checkpoint clean`: removing what a series no longer counts."""

from collections.abc import Mapping
from typing import Any

from lockstep.checkpointing.format import layout
from lockstep.checkpointing.memory.store import Store
from lockstep.checkpointing.series import NAME, RAY_NAME, RUN_FILE, SET_ASIDE_COPIES, Series
from lockstep.checkpointing.storage import Location, open_folder
from lockstep.errors import CheckpointNotFoundError


def clean_root(root: Location, *, storage_options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Remove the checkpoints that were set aside, and end the run's snapshots. Not collective.

    It frees this machine's shared memory. Another machine's is freed by the same call, or by its next job.

    Args:
        root: A manager's root, or the folder of a Ray run.
        storage_options: For the URL's fsspec file system.

    Returns:
        The names of what was `set_aside`, and the `snapshot_bytes`.

    Raises:
        CheckpointNotFoundError: There is neither such a folder nor a snapshot of it.
    """
    folder, removed = open_folder(root, storage_options), set()
    stores = list(Store.all(folder))
    if not stores and not folder.exists():
        raise CheckpointNotFoundError(
            f"There is no folder {folder}, and no snapshot of it. Name a manager's root."
        )
    copies = folder.child(SET_ASIDE_COPIES)
    for series in (Series(folder, NAME), Series(folder, RAY_NAME), Series(copies, RAY_NAME)):
        for entry in series.entries():
            if series.root.link_target(entry.name):
                if series.summarize(entry).is_set_aside:
                    series.root.remove(entry.name)
                    removed.add(entry.name)
            elif layout.set_aside_ids(series.folder(entry)):
                layout.remove_set_aside(series.folder(entry))
                removed.add(entry.name)
    for save_id in layout.set_aside_ids(folder):
        folder.remove(layout.set_aside_mark(save_id))
    copies.remove_if_empty()
    folder.remove(RUN_FILE)
    size = sum(store.size() for store in stores)
    for store in stores:
        store.remove()
    return {"path": str(folder), "set_aside": sorted(removed), "snapshot_bytes": size}
