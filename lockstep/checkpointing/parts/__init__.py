"""The kinds of thing that a handle holds."""

from lockstep.checkpointing.parts.base import Part, Restoration
from lockstep.checkpointing.parts.kinds import classify, per_rank
from lockstep.checkpointing.parts.model import ModelPart
from lockstep.checkpointing.parts.objects import GeneratorsPart, ObjectPart

__all__ = ["GeneratorsPart", "ModelPart", "ObjectPart", "Part", "Restoration", "classify", "per_rank"]
