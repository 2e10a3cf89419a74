"""transformers' `Trainer`, and those built on it such as TRL's, on Lockstep's backends and checkpoints."""

from lockstep.errors import require_extra

require_extra("transformers", "hf", "with_lockstep")

from lockstep.integrations.transformers.trainer import with_lockstep  # noqa: E402

__all__ = ["with_lockstep"]
