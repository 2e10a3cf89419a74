"""Lockstep: one training loop and one checkpoint for DDP, FSDP and DeepSpeed."""

import importlib
from typing import TYPE_CHECKING, Any

from lockstep.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    ConfigError,
    LockstepError,
    LockstepWarning,
    RankMismatchError,
)
from lockstep.version import __version__ as __version__

if TYPE_CHECKING:
    from lockstep.checkpointing import (
        CheckpointHandle,
        CheckpointManager,
        per_rank,
        read_state_dict,
        trained_only,
    )
    from lockstep.config import StrategyConfig, load_config
    from lockstep.data.counts import count_labels, count_samples, count_tokens
    from lockstep.monitoring.stats import RunStats
    from lockstep.ranks.communicator import Communicator
    from lockstep.ranks.launch import launch
    from lockstep.strategies.accelerate import AccelerateStrategy
    from lockstep.strategies.base import DistributedStrategy
    from lockstep.strategies.local import LocalStrategy
    from lockstep.strategies.registry import create_strategy, current_strategy, register_strategy
    from lockstep.strategies.training.step import StepResult

# These are imported on first use, so that the command line starts without torch.
_MODULES = ["config", "data.counts", "ranks.communicator", "ranks.launch", "checkpointing"]
_MODULES += ["monitoring.stats", "strategies.training.step", "strategies.registry"]

__all__ = [
    "AccelerateStrategy",
    "CheckpointError",
    "CheckpointHandle",
    "CheckpointManager",
    "CheckpointNotFoundError",
    "Communicator",
    "ConfigError",
    "DistributedStrategy",
    "LocalStrategy",
    "LockstepError",
    "LockstepWarning",
    "RankMismatchError",
    "RunStats",
    "StepResult",
    "StrategyConfig",
    "count_labels",
    "count_samples",
    "count_tokens",
    "create_strategy",
    "current_strategy",
    "launch",
    "load_config",
    "per_rank",
    "read_state_dict",
    "register_strategy",
    "trained_only",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        for path in _MODULES:
            if value := getattr(importlib.import_module(f"lockstep.{path}"), name, None):
                return globals().setdefault(name, value)
    raise AttributeError(f"module 'lockstep' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
