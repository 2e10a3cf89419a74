"""The numbered folders in which other libraries keep checkpoints. A rerun may count from 0 again."""

import re
from pathlib import Path

from lockstep.checkpointing.foreign.layouts import is_foreign
from lockstep.checkpointing.format import layout
from lockstep.checkpointing.format.faults import DamagedCheckpointError, NewerFormatError
from lockstep.checkpointing.format.reader import Reader
from lockstep.checkpointing.storage import open_folder
from lockstep.errors import CheckpointNotFoundError, warn


def by_number(root: Path, prefix: str) -> list[Path]:
    matches = (re.fullmatch(rf"{prefix}(\d+)", path.name) for path in root.glob(f"{prefix}*"))
    return [root / name for _, name in sorted((int(match[1]), match[0]) for match in matches if match)]


def saved_at(path: Path) -> float:
    """For a stable sort. What doesn't say when it was saved counts as older than all that do."""
    head = layout.read_head(open_folder(path)) if path.is_dir() else None
    return head.lineage.time if head and head.lineage else 0.0


def is_complete(path: Path) -> bool:
    """It checks sizes, not content, and warns of damage."""
    try:
        if not is_foreign(path):
            Reader.open(open_folder(path)).check_sizes()
    except CheckpointNotFoundError:
        return False
    except NewerFormatError:
        return True
    except DamagedCheckpointError as error:
        warn(f"Passing over the DAMAGED checkpoint {path}. {error}")
        return False
    return True
