"""A strategy for Lightning's `Trainer` and `Fabric`, with Lockstep's backends and checkpoints."""

import functools

from lockstep.errors import require_extra

require_extra("lightning", "lightning", "LockstepStrategy")

from lightning.fabric.strategies import STRATEGY_REGISTRY  # noqa: E402
from lightning.pytorch.strategies import StrategyRegistry  # noqa: E402

from lockstep.integrations.lightning.stored import load_file_or_folder  # noqa: E402
from lockstep.integrations.lightning.trainer import LockstepStrategy  # noqa: E402
from lockstep.internals.lightning import read_checkpoints_through  # noqa: E402

__all__ = ["LockstepStrategy"]


def _register() -> None:
    names = {f"lockstep_{name}": name for name in ("ddp", "fsdp", "zero1", "zero2", "zero3")}
    for registry in (StrategyRegistry, STRATEGY_REGISTRY):
        for name, spec in (names | {"lockstep": "accelerate"}).items():
            factory = functools.partial(LockstepStrategy, spec)
            registry.register(name, factory, f"LockstepStrategy({spec!r})", override=True)


_register()
read_checkpoints_through(load_file_or_folder)
