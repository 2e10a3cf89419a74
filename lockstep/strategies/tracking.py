"""`strategy.log` and the run's own figures: numbers for Accelerate's trackers, on the coordinator."""

import numbers
import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from lockstep.config import StrategyConfig
from lockstep.errors import CheckpointError, ConfigError, suggest, warn
from lockstep.ranks.agreement import together
from lockstep.ranks.communicator import Communicator

RIGHT_CALL = 'Call it as log({"loss": result.loss}, step).'


class Trackers:
    """Building it is collective, so that a tracker which can't start stops all ranks."""

    def __init__(self, config: StrategyConfig, comm: Communicator) -> None:
        self._is_coordinator = comm.rank == 0
        self._has_warned = False
        self.started: list[Any] = []
        try:
            if config.log_with:
                together(comm, "create_strategy", lambda: self._start(config))
        except CheckpointError as error:
            self.close()
            raise ConfigError(f"A tracker of log_with can't start. {error}") from error

    def _start(self, config: StrategyConfig) -> None:
        if self._is_coordinator:
            for tracker in _build(config):
                _call(tracker.start)
                self.started.append(tracker)

    def log(self, values: Any, step: Any) -> None:
        if not isinstance(values, Mapping):
            raise ConfigError(f"log takes a dict of numbers, not a {type(values).__name__}. {RIGHT_CALL}")
        for name, value in values.items():
            if not isinstance(name, str) or not _is_number(value):
                raise ConfigError(
                    f"log takes numbers by name, but {name!r} is a {type(value).__name__}. {RIGHT_CALL}"
                )
        if step is not None and not hasattr(step, "__index__"):
            raise ConfigError(f"log's step is a whole number, not {step!r}. {RIGHT_CALL}")
        if self._is_coordinator and not self.started and not self._has_warned:
            self._has_warned = True
            warn(
                'strategy.log has no tracker to write to. Pass log_with="tensorboard" and log_dir to create_strategy.'
            )
        for tracker in self.started:
            plain = {
                name: value.item() if hasattr(value, "item") else value for name, value in values.items()
            }
            _write(tracker, plain, None if step is None else operator.index(step))

    def close(self) -> None:
        while self.started:
            _call(self.started.pop().finish)


def _write(tracker: Any, values: dict[str, Any], step: int | None) -> None:
    if _is_wandb(tracker) and step is not None and step < tracker.tracker.step:
        # It would drop them. The script's steps may be epochs, while Lockstep's own figures go by updates.
        values, step = {"step": step} | values, None
    _call(tracker.log, values, step=step)


def log_beside_script(trackers: Iterable[Any], values: dict[str, Any], step: int) -> None:
    """To an `Accelerator`'s trackers. Weights & Biases has one step for all, which is left to the script."""
    for tracker in trackers:
        if _is_wandb(tracker):
            tracker.log(values | {"lockstep/update": step}, commit=False)
        else:
            tracker.log(values, step=step)


def _is_wandb(tracker: Any) -> bool:
    return getattr(tracker, "name", None) == "wandb"


def _is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return all(size == 1 for size in value.shape)
    return isinstance(value, numbers.Real | np.bool_)


def _call(method: Any, *args: Any, **kwargs: Any) -> Any:
    from lockstep.internals.accelerate import as_main_process

    with as_main_process():
        return method(*args, **kwargs)


def _build(config: StrategyConfig) -> list[Any]:
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
    from accelerate.utils import LoggerType

    # Accelerate itself would pass over a tracker that is not installed.
    installed = [str(name) for name in get_available_trackers()]
    chosen = [each for given in config.log_with or () for each in (installed if given == "all" else [given])]
    if not chosen:
        raise ConfigError(
            "log_with is 'all', but no tracker is installed. Install one: pip install tensorboard"
        )
    trackers = []
    for name in dict.fromkeys(chosen):
        if not isinstance(name, str):
            trackers.append(name)
        elif name not in LOGGER_TYPE_TO_CLASS:
            raise ConfigError(f"log_with has no tracker {name!r}. {suggest(name, LOGGER_TYPE_TO_CLASS)}")
        elif name in LoggerType and name not in installed:
            raise ConfigError(f"log_with={name!r} needs that package. Install it: pip install {name}")
        else:
            trackers.append(_call(_construct, LOGGER_TYPE_TO_CLASS[name], config.log_dir))
    return trackers


def _construct(kind: Any, folder: str | None) -> Any:
    run = os.path.basename((folder or "").rstrip("/")) or "lockstep"
    if kind.requires_logging_directory and folder is None:
        raise ConfigError(f"log_with={kind.name!r} writes to a folder. Pass log_dir.")
    if kind.name == "tensorboard":
        # It would put its files into a further folder, named after the run.
        return kind("", folder)
    if kind.requires_logging_directory or kind.name == "mlflow":
        return kind(run, folder)
    return kind(run, dir=folder) if folder and kind.name in ("wandb", "dvclive") else kind(run)
