"""Deciding whether a model can share its sequences, and changing it so that it does."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from lockstep.errors import ConfigError
from lockstep.parallel.sequence.group import VOUCHER, SequenceGroup


class SequenceAdapter:
    """Implements `ModelAdapter`. transformers is imported only for a model that comes from it."""

    def __init__(self, group: SequenceGroup) -> None:
        self._group = group

    def check(self, model: nn.Module) -> None:
        found = list(_transformers_models(model))
        is_vouched = bool(getattr(model, VOUCHER, False))
        if not found and not is_vouched:
            raise ConfigError(
                f"Sequence parallelism can't serve {type(model).__name__}: it is not a transformers causal "
                "language model, so its attention would see only one rank's slice. Have it call "
                f"lockstep.sequence.attention and set `{VOUCHER} = True` on it, or leave out "
                "sequence_parallel_size."
            )
        if found:
            from lockstep.parallel.sequence import eligibility

            eligibility.check_adapters(model)
            for part in found:
                eligibility.check_model(
                    part, self._group.size, is_vouched=bool(getattr(part, VOUCHER, False))
                )
            if not is_vouched:
                eligibility.check_wrapper(model, found)

    def apply(self, model: nn.Module) -> list[Any]:
        changes = []
        for part in _transformers_models(model):
            from lockstep.parallel.sequence.causal_lm import adapt

            changes += adapt(part, self._group)
        return changes


def _transformers_models(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost ones."""
    if any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__):
        yield module
    else:
        for child in module.children():
            yield from _transformers_models(child)
