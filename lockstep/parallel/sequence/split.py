"""One model along the mesh's `sequence` dimension."""

from torch import nn

from lockstep.errors import ConfigError
from lockstep.models.kinds import outermost_transformers_models
from lockstep.parallel.sequence.group import OPT_IN_ATTRIBUTE, SequenceGroup
from lockstep.parallel.splits import ModelSplit
from lockstep.patches import Patches


class SequenceSplit(ModelSplit):
    """transformers is imported only for a model that comes from it."""

    cuts_weights = False

    def __init__(self, group: SequenceGroup) -> None:
        self._group = group

    def check(self, model: nn.Module) -> None:
        found = list(outermost_transformers_models(model))
        has_opted_in = bool(getattr(model, OPT_IN_ATTRIBUTE, False))
        if not found and not has_opted_in:
            raise ConfigError(
                f"Sequence parallelism can't serve {type(model).__name__}: it is not a transformers causal "
                "language model, so its attention would see only one rank's slice. Have it call "
                f"lockstep.sequence.attention and set `{OPT_IN_ATTRIBUTE} = True` on it, or leave out "
                "sequence_parallel_size."
            )
        if found:
            from lockstep.parallel.sequence import eligibility

            eligibility.check_adapters(model)
            for part in found:
                eligibility.check_model(
                    part, self._group.size, has_opted_in=bool(getattr(part, OPT_IN_ATTRIBUTE, False))
                )
            if not has_opted_in:
                eligibility.check_wrapper(model, found)

    def apply(self, model: nn.Module, patches: Patches) -> None:
        for part in outermost_transformers_models(model):
            from lockstep.parallel.sequence.causal_lm import adapt

            adapt(part, self._group, patches)
