"""The one way in which Lockstep changes how a model computes."""

import abc

from torch import nn

from lockstep.patches import Patches


class ModelTransform(abc.ABC):
    """`strategies/training/transforms.py` lists them all, in the order in which `prepare` applies them."""

    def check(self, model: nn.Module) -> None:  # noqa: B027
        """Raise `ConfigError` for a model that it can't serve, and change nothing. Not collective."""

    @abc.abstractmethod
    def apply(self, model: nn.Module, patches: Patches) -> None:
        """Change the model, through `patches` only, so that `release` can undo it."""
