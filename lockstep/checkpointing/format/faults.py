"""Kinds of failure that a checkpoint's callers tell apart."""

from lockstep.errors import CheckpointError


class DamagedCheckpointError(CheckpointError):
    """The storage answered, and what it holds is not what was saved. An older checkpoint may do."""

    is_recoverable = True


class NewerFormatError(CheckpointError):
    """A later release of Lockstep wrote this checkpoint."""
