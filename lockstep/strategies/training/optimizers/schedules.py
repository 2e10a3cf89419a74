"""Building the schedule of a DeepSpeed file's `scheduler` block."""

import inspect
import logging
from typing import Any

import torch
from torch.optim import Optimizer

from lockstep.config import ComponentConfig, StrategyConfig, values
from lockstep.config.deepspeed_recipes import DEEPSPEED_SCHEDULERS
from lockstep.errors import ConfigError, require_extra, warn

SPELLINGS = {
    **dict.fromkeys(["num_training_steps", "total_steps", "max_steps", "training_steps"], "total_num_steps"),
    **dict.fromkeys(["num_warmup_steps", "warmup_steps"], "warmup_num_steps"),
}
# A script passes these for whatever file it may be given, so a schedule without them passes over them.
RUN_LENGTHS = ("total_num_steps", "warmup_num_steps")
# What torch's schedulers call the length of the run.
TORCH_TOTALS = ("T_max", "total_steps", "total_iters")
PEAK_RATES = ("warmup_max_lr", "cycle_max_lr", "max_lr")


def has_concrete_scheduler(config: StrategyConfig) -> bool:
    """Whether the file fixes a schedule, where a block of "auto" values leaves it to the script."""
    block = config.deepspeed.scheduler if config.deepspeed else None
    if block is None:
        return False
    # A template often fixes these two and nothing else.
    settings = {
        key: value
        for key, value in block.params.items()
        if key not in ("warmup_type", "warmup_min_lr", "last_batch_iteration")
    }
    return not settings or any(value != "auto" for value in settings.values())


def create_scheduler(config: StrategyConfig, optimizer: Optimizer, **settings: Any) -> Any:
    """The file's schedule on this optimizer, to be stepped after each update. `settings` fill its "auto"."""
    block = config.deepspeed.scheduler if config.deepspeed else None
    if block is None:
        raise ConfigError(
            "create_scheduler builds the scheduler block of a DeepSpeed config, and there is none. Build a "
            "torch scheduler on the optimizer instead, such as torch.optim.lr_scheduler.LambdaLR."
        )
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(
            f"create_scheduler got a {type(optimizer).__name__} in place of the optimizer. Call it as "
            "create_scheduler(optimizer, num_training_steps=1000, num_warmup_steps=100)."
        )
    is_deepspeeds = block.type in DEEPSPEED_SCHEDULERS
    if is_deepspeeds:
        require_extra("deepspeed", "deepspeed", f"The schedule {block.type}")
        from deepspeed.runtime import lr_schedules as home
    else:
        home = torch.optim.lr_scheduler
    kind = getattr(home, block.type)
    arguments = _arguments(block, kind, optimizer, settings)
    if is_deepspeeds:
        for group in optimizer.param_groups:
            # As torch's schedulers do: it is the only record of the rate that the user chose.
            group.setdefault("initial_lr", float(group["lr"]))
    logger = logging.getLogger("DeepSpeed")
    logger.addFilter(_is_news)
    try:
        scheduler = kind(optimizer, **arguments)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{block.type} can't be built from {arguments}: {error}") from error
    finally:
        logger.removeFilter(_is_news)
    return DeepSpeedSchedule(scheduler) if is_deepspeeds else scheduler


def _is_news(record: logging.LogRecord) -> bool:
    """DeepSpeed's warm-ups complain about a call that their own constructors make."""
    return "before it has started" not in record.getMessage()


class DeepSpeedSchedule:
    """One of DeepSpeed's own schedules, whose `get_last_lr` is also right before a step and after a load."""

    def __init__(self, schedule: Any) -> None:
        self.optimizer: Optimizer = schedule.optimizer
        self._schedule = schedule

    def step(self) -> None:
        self._schedule.step()

    def get_last_lr(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return dict(self._schedule.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._schedule.load_state_dict(state)
        # Stepping to the same position sets the optimizer's rates, which loading leaves behind.
        if state["last_batch_iteration"] >= 0:
            self._schedule.step(state["last_batch_iteration"])


def _arguments(
    block: ComponentConfig, kind: type, optimizer: Optimizer, settings: dict[str, Any]
) -> dict[str, Any]:
    parameters = dict(inspect.signature(kind).parameters)
    del parameters["optimizer"]
    for name in block.params:
        if name not in parameters:
            raise values.unknown(f"{block.type} parameter", name, parameters)
    arguments = dict(block.params)
    for spelling, value in settings.items():
        key = _parameter_for(spelling, block, parameters)
        if key is None and value and SPELLINGS.get(spelling, spelling) == "warmup_num_steps":
            message = f"{spelling}={value} has no effect: the DeepSpeed config's schedule is {block.type}."
            warn(message)
        if key is None or value is None:
            continue
        if key in RUN_LENGTHS:
            value = values.as_int(spelling, value, minimum=0)
        earlier = arguments.get(key, "auto")
        if earlier != "auto" and earlier != (tuple(value) if isinstance(value, list) else value):
            raise ConfigError(
                f"create_scheduler got {spelling}={value!r}, but the DeepSpeed config's scheduler has "
                f'{key}={earlier!r}. Make them agree, or set it to "auto" in the file.'
            )
        arguments[key] = value

    for key, parameter in parameters.items():
        required = parameter.default is inspect.Parameter.empty
        if arguments.get(key, "auto" if required else None) != "auto":
            continue
        if key in PEAK_RATES:
            arguments[key] = [float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]
        elif required or key in (*RUN_LENGTHS, *TORCH_TOTALS):
            raise ConfigError(
                f"The DeepSpeed config leaves {block.type}'s {key} open. Pass it: "
                f"create_scheduler(optimizer, {key}=...)."
            )
        else:
            del arguments[key]
    if arguments.get("warmup_num_steps") == 0:
        # DeepSpeed refuses 0, which is how most scripts ask for the shortest warm-up.
        arguments["warmup_num_steps"] = 1
    return arguments


def _parameter_for(spelling: str, block: ComponentConfig, parameters: dict[str, Any]) -> str | None:
    """The schedule's own name for a setting, or None for a length of the run that it has no use for."""
    key = spelling if spelling in parameters else SPELLINGS.get(spelling, spelling)
    if key in parameters:
        return key
    if key not in RUN_LENGTHS:
        raise values.unknown(f"{block.type} parameter", spelling, [*parameters, *SPELLINGS])
    required = [name for name, known in parameters.items() if known.default is inspect.Parameter.empty]
    written = dict.fromkeys(required, "auto") | block.params
    open_totals = [name for name in TORCH_TOTALS if written.get(name) == "auto"]
    return open_totals[0] if key == "total_num_steps" and open_totals else None
