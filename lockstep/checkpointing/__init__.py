"""One checkpoint for every backend and world size, and exports for inference."""

from lockstep.checkpointing.cleaning import clean_root
from lockstep.checkpointing.comparing import average_checkpoints, diff_checkpoints
from lockstep.checkpointing.export import export_model
from lockstep.checkpointing.foreign.importing import import_checkpoint
from lockstep.checkpointing.handle import CheckpointHandle
from lockstep.checkpointing.manager import CheckpointManager
from lockstep.checkpointing.offline import (
    export_checkpoint,
    inspect_checkpoint,
    read_state_dict,
    verify_checkpoint,
)
from lockstep.checkpointing.parts import per_rank, trained_only
from lockstep.checkpointing.parts.weights import full_state_dict, load_full_state_dict
from lockstep.checkpointing.storage import open_folder

__all__ = [
    "CheckpointHandle",
    "CheckpointManager",
    "average_checkpoints",
    "clean_root",
    "diff_checkpoints",
    "export_checkpoint",
    "export_model",
    "full_state_dict",
    "import_checkpoint",
    "inspect_checkpoint",
    "load_full_state_dict",
    "open_folder",
    "per_rank",
    "read_state_dict",
    "trained_only",
    "verify_checkpoint",
]
