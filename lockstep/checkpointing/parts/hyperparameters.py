"""Telling the settings of optimizers and schedulers from their state, and keeping this job's at a load."""

import inspect
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from lockstep.internals.torch import INNER_SCHEDULERS

# What schedulers keep in a parameter group.
SCHEDULE_KEYS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr")
# In a parameter group: the position of a DeepSpeed file's schedule that `step` applies by itself.
FILE_SCHEDULE_STEPS = "scheduler_steps"
# Of a scheduler's public attributes, those that change as it steps.
PLATEAU_COUNTS = ("last_epoch", "best", "num_bad_epochs", "cooldown_counter")
SCHEDULER_COUNTS = (*PLATEAU_COUNTS, "last_batch_iteration", "T_cur", "T_i")
# Only some releases of PyTorch save the first two, and its distributed checkpoints may drop the third.
OPTIONAL_KEYS = ("verbose", "default_min_lr", "lr_lambdas")


def settings_of(optimizer: Optimizer, group: Mapping[str, Any]) -> dict[str, Any]:
    """Some optimizers also keep counts in their groups. Those are the defaults that no constructor takes."""
    constructors = [kind.__init__ for kind in type(optimizer).__mro__]  # type: ignore[misc]
    arguments = {"lr", "weight_decay", "momentum", "betas", "eps"}.union(
        *(inspect.signature(each).parameters for each in constructors)
    )
    counts = {*getattr(optimizer, "defaults", ()), "step", FILE_SCHEDULE_STEPS} - arguments
    return {key: value for key, value in group.items() if key not in (*counts, "params", "param_names")}


def with_settings(saved: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in saved.items() if key not in SCHEDULE_KEYS} | dict(settings)


def replaced_settings(saved: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    """What a scheduler drives differs in any case."""
    is_scheduled = "initial_lr" in saved and ("initial_lr" in settings or FILE_SCHEDULE_STEPS in saved)
    driven = ["lr"] if is_scheduled else []
    driven += ["betas", "momentum"] if "max_momentum" in saved else []
    return [
        f"{'lr' if key == 'initial_lr' else key} ({ours} by {theirs})"
        for key in settings
        if key in saved
        and key not in driven
        and (ours := _shown(settings[key])) != (theirs := _shown(saved[key]))
    ]


def _shown(value: Any) -> Any:
    value = value.tolist() if isinstance(value, torch.Tensor) else value
    return tuple(map(_shown, value)) if isinstance(value, list | tuple) else value


def is_scheduler(target: object) -> bool:
    """A class for the whole training loop may have an optimizer and a `step` too."""
    has_optimizer = hasattr(target, "optimizer") or hasattr(target, "optimizers")
    has_rates = any(hasattr(target, name) for name in ("last_epoch", "get_last_lr", "get_lr"))
    is_named_so = "schedule" in type(target).__name__.lower()
    is_other = isinstance(target, Optimizer | torch.nn.Module)
    return (
        has_optimizer
        and (has_rates or is_named_so)
        and not is_other
        and callable(getattr(target, "step", None))
    )


def steps_in(state: Any) -> int | None:
    """How often the scheduler with this state has stepped, if that can be told."""
    if isinstance(state, list):
        return steps_in(state[0]) if state else None
    if not isinstance(state, Mapping):
        return None
    if "last_batch_iteration" in state:
        return state["last_batch_iteration"] + 1
    # Warm restarts count epochs, which may be fractions.
    return int(state["last_epoch"]) if "last_epoch" in state else steps_in(state.get(INNER_SCHEDULERS))


def another_kind(target: Any, saved: Any) -> list[str]:
    """The keys by which `saved` is not the state of such a scheduler or optimizer. PyTorch's own take any."""
    if isinstance(target, Optimizer) and isinstance(saved, Mapping) and saved.get("param_groups"):
        ours, theirs = (
            set(each[0]) - set(SCHEDULE_KEYS) for each in (target.param_groups, saved["param_groups"])
        )
        return sorted(ours ^ theirs) if ours - theirs and theirs - ours else []
    if not is_scheduler(target):
        return []
    return _odd_keys(target.state_dict(), saved, type(target).__module__.startswith(("torch.", "lockstep.")))


def _odd_keys(live: Any, saved: Any, is_exact: bool) -> list[str]:
    if not isinstance(live, Mapping) or not isinstance(saved, Mapping):
        return ["its type"] if isinstance(live, Mapping) else []
    ours, theirs = (set(_public(each)) - set(OPTIONAL_KEYS) for each in (live, saved))
    # A class of the user's own may gain an attribute as it steps, or between two runs.
    odd = sorted(ours ^ theirs) if is_exact or (ours - theirs and theirs - ours) else []
    members = live.get(INNER_SCHEDULERS, ()), saved.get(INNER_SCHEDULERS, ())
    if len(members[0]) != len(members[1]):
        return [*odd, "its number of schedulers"]
    return odd + [key for one, other in zip(*members, strict=True) for key in _odd_keys(one, other, False)]


def _public(state: Mapping[Any, Any]) -> list[str]:
    return [key for key in state if isinstance(key, str) and not key.startswith("_")]


def replaced_in_scheduler(live: Any, saved: Any) -> list[str]:
    if steps_in(live) is None or not isinstance(saved, Mapping):
        return []
    keys = [key for key in _public(live) if key not in (*SCHEDULER_COUNTS, "base_lrs", "lr_lambdas")]
    found = replaced_settings(saved, {key: live[key] for key in keys})
    members = zip(live.get(INNER_SCHEDULERS, ()), saved.get(INNER_SCHEDULERS, ()), strict=False)
    return found + [each for one, other in members for each in replaced_in_scheduler(one, other)]


def groups_of(schedulers: Iterable[Any]) -> list[dict[str, Any]]:
    optimizers = [each for one in schedulers for each in getattr(one, "optimizers", None) or [one.optimizer]]
    return [group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ())]


def advance(schedulers: Sequence[Any], states: Sequence[Any], default_steps: int) -> None:
    """Step these to where the saved `states` stood. Most compute each rate from the one before, so none can jump."""
    missing = []
    for scheduler, saved in zip(schedulers, states, strict=True):
        live, steps = scheduler.state_dict(), steps_in(saved)
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            counts = {
                key: saved[key] for key in PLATEAU_COUNTS if isinstance(saved, Mapping) and key in saved
            }
            scheduler.load_state_dict(live | counts)
        # One whose `step` is told the epoch, as timm's, has no position of its own.
        parameters = inspect.signature(scheduler.step).parameters.values()
        is_told = any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
        missing.append(0 if is_told else (default_steps if steps is None else steps) - (steps_in(live) or 0))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler|Seems like `optimizer")
        for number in range(max(missing)):
            for scheduler, count in zip(schedulers, missing, strict=True):
                if number < count:
                    scheduler.step()
