"""A strategy for Lightning's `Trainer` and `Fabric`, with Lockstep's backends and checkpoints."""

from lockstep.errors import require_extra

require_extra("lightning", "lightning", "LockstepStrategy")

from lockstep.integrations.lightning.trainer import LockstepStrategy  # noqa: E402

__all__ = ["LockstepStrategy"]
