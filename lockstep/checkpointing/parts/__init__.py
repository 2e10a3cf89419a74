"""The kinds of thing that a handle holds."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from lockstep.checkpointing.parts.base import Part, Restoration
from lockstep.checkpointing.parts.hyperparameters import is_scheduler
from lockstep.checkpointing.parts.live import LiveJob, Stateful
from lockstep.checkpointing.parts.model import ModelPart
from lockstep.checkpointing.parts.objects import (
    CoordinatorPart,
    LoaderPart,
    ObjectPart,
    PerRankPart,
    PlainDict,
    RngStatePart,
    Several,
)
from lockstep.checkpointing.parts.optimizer import OptimizerPart
from lockstep.checkpointing.parts.partial import AveragePart, TrainedOnlyPart
from lockstep.checkpointing.parts.schedulers import PlainOptimizerPart, SchedulerPart
from lockstep.checkpointing.parts.state_dict import StateDictOf, StateDictPart
from lockstep.data.loader import PreparedLoader
from lockstep.errors import ConfigError

__all__ = [
    "AveragePart",
    "ModelPart",
    "ObjectPart",
    "OfCoordinator",
    "Part",
    "Restoration",
    "RngStatePart",
    "classify",
    "per_rank",
    "trained_only",
]


@dataclasses.dataclass(frozen=True)
class PerRank:
    target: Stateful


def per_rank(target: Stateful | dict[Any, Any]) -> PerRank:
    """Mark a part whose state differs between ranks, so that each saves and restores its own. Not collective.

    Such a part loads only at the world size that saved it.

    Args:
        target: A dict, or an object with `state_dict` and `load_state_dict`.

    Raises:
        ConfigError: It lacks one of them.
    """
    stateful = _as_stateful(target)
    if not _is_stateful(stateful):
        raise ConfigError(
            "per_rank takes a dict, or an object with state_dict() and load_state_dict(), "
            f"not a {type(target).__name__}."
        )
    return PerRank(stateful)


@dataclasses.dataclass(frozen=True)
class OfCoordinator:
    """Marks an ordinary object of which the coordinator's state is saved, whatever the other ranks' is."""

    target: object


@dataclasses.dataclass(frozen=True)
class TrainedOnly:
    model: torch.nn.Module


def trained_only(model: torch.nn.Module) -> TrainedOnly:
    """Give this to a handle in place of `model`, to save its trained parameters and buffers alone. Not collective.

    The frozen weights go in as fingerprints, and loading onto other ones raises `CheckpointError`.

    Raises:
        ConfigError: `model` is no module.
    """
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(f"trained_only takes a prepared model, not a {type(model).__name__}.")
    return TrainedOnly(model)


def without_mark(target: Any) -> Any:
    return target.model if isinstance(target, TrainedOnly | StateDictOf) else target


def classify(job: LiveJob, objects: Mapping[str, object]) -> dict[str, Part]:
    marked = {name: each.target for name, each in objects.items() if isinstance(each, OfCoordinator)}
    objects = {**objects, **marked}
    models = {
        name: model
        for name, target in objects.items()
        if (model := job.live_model(without_mark(target))) is not None
    }
    managed = {id(parameter) for model in models.values() for parameter in model.module.parameters()}
    parts: dict[str, Part] = {}
    for name, target in objects.items():
        if not name or name.startswith(".") or "/" in name:
            raise ConfigError(
                f"{name!r} can't name a part of a checkpoint: it may not start with '.' or hold a '/'."
            )
        target = _as_stateful(target)
        inner: Any = target.target if isinstance(target, PerRank) else target
        if name in models and isinstance(target, StateDictOf):
            parts[name] = StateDictPart(name, job.comm, models[name], state=target)
        elif name in models:
            kind = TrainedOnlyPart if isinstance(target, TrainedOnly) else ModelPart
            parts[name] = kind(name, job.comm, models[name])
        elif (average := job.live_average(target)) is not None:
            parts[name] = AveragePart(name, job.comm, average.model, average=average)
        elif isinstance(target, PreparedLoader):
            parts[name] = LoaderPart(name, job.comm, target)
        elif (optimizer := job.live_optimizer(target)) is not None:
            parts[name] = OptimizerPart(name, job.comm, optimizer)
        elif isinstance(target, list | tuple) and target:
            for member in target:
                _check_ordinary(job, name, member, managed)
            parts[name] = (SchedulerPart if all(map(is_scheduler, target)) else ObjectPart)(
                name, job.comm, Several(target)
            )
        else:
            _check_ordinary(job, name, inner, managed)
            plain = _kind_of(inner, CoordinatorPart if name in marked else ObjectPart)
            parts[name] = (plain if inner is target else PerRankPart)(name, job.comm, inner)
    return parts


def _as_stateful(target: Any) -> Any:
    return PlainDict(target) if isinstance(target, dict) and not _is_stateful(target) else target


def _kind_of(target: object, otherwise: type[ObjectPart]) -> type[ObjectPart]:
    if isinstance(target, torch.optim.Optimizer):
        return PlainOptimizerPart
    return SchedulerPart if is_scheduler(target) else otherwise


def _is_stateful(target: object) -> bool:
    methods = (getattr(target, method, None) for method in ("state_dict", "load_state_dict"))
    return not isinstance(target, type) and all(map(callable, methods))


def _check_ordinary(job: LiveJob, name: str, target: Any, managed: set[int]) -> None:
    """Refuse what has no state dict, and what has one that shows only this rank's shards."""
    if not _is_stateful(target):
        raise ConfigError(
            f"{name}= is a {type(target).__name__}, which a checkpoint can't hold. Pass a prepared model, "
            "optimizer or loader, a dict, or an object with state_dict() and load_state_dict()."
        )
    if job.live_model(target) is not None or job.live_optimizer(target) is not None:
        raise ConfigError(
            f"{name}= is prepared, so its shards are saved as one state. Pass it alone, without per_rank or a list."
        )
    if isinstance(target, torch.optim.Optimizer):
        if any(id(parameter) in managed for group in target.param_groups for parameter in group["params"]):
            raise ConfigError(
                f"{name}= is an optimizer of a prepared model's parameters, but is not prepared itself. Pass "
                "the one that `model, optimizer = strategy.prepare(model, optimizer)` returns."
            )
    elif isinstance(target, torch.nn.Module) and (
        any(id(parameter) in managed for parameter in target.parameters())
        or any(job.live_model(inner) is not None for inner in target.modules())
    ):
        raise ConfigError(
            f"{name}= shares parameters with a prepared model, which may be sharded. Pass each prepared "
            "model itself, and other modules apart from it."
        )
