"""What the strategy is to both `Trainer` and `Fabric`."""

import contextlib
import datetime
from typing import Any

import torch

from lockstep.checkpointing.format import values
from lockstep.config import load_config
from lockstep.data.batches import to_device
from lockstep.errors import CheckpointError, ConfigError, warn
from lockstep.integrations.loop import Script
from lockstep.randomness import CPU
from lockstep.strategies.models.parameters import COMPUTE_TYPES
from lockstep.strategies.models.precision import autocast
from lockstep.strategies.registry import create_strategy

PRECISIONS = {"32-true": "no", "bf16-mixed": "bf16", "16-mixed": "fp16"}
# Lightning's loop, or the script's, decides these.
NOT_OURS = {"global_batch_size": None, "gradient_accumulation_steps": 1}


class Connection:
    """The options until Lightning has started the ranks, and then the strategy."""

    def __init__(self, spec: Any, options: dict[str, Any]) -> None:
        self._spec, self._options = spec, options
        config = load_config(spec, **options)
        for name, default in NOT_OURS.items():
            if getattr(config, name) != default:
                raise ConfigError(
                    f"Under Lightning the strategy can't have {name}. Set accumulate_grad_batches and the loader's "
                    'batch size, and leave it out ("auto" in a file).'
                )
        transport = None if config.process_group_backend == "auto" else config.process_group_backend
        self.ddp_arguments: Any = {
            "process_group_backend": transport,
            "timeout": datetime.timedelta(seconds=config.timeout),
        }
        self.precision = config.mixed_precision
        self._script: Script | None = None

    @property
    def lightning_precision(self) -> str:
        return next(name for name, ours in PRECISIONS.items() if ours == self.precision)

    def take_precision(self, precision: str) -> None:
        if precision not in PRECISIONS:
            raise ConfigError(
                f"With fp32 master weights there is no precision={precision!r}. Use one of {list(PRECISIONS)}."
            )
        if PRECISIONS[precision] != "no":
            if self.precision not in ("no", PRECISIONS[precision]):
                raise ConfigError(
                    f"precision={precision!r} contradicts the strategy's {self.precision!r}. Set only one."
                )
            self.precision = PRECISIONS[precision]

    def start(self, device: torch.device) -> None:
        """It adopts the process group that Lightning has made."""
        if self._script is None or self._script.strategy.training.is_over:
            options = self._options | {"mixed_precision": self.precision, "device": str(device)}
            self._script = Script(create_strategy(self._spec, **options))

    @property
    def script(self) -> Script:
        if self._script is None:
            raise ConfigError(
                "The ranks have not started yet. Call fabric.launch(), or one of the Trainer's methods."
            )
        return self._script

    def meet(self) -> None:
        if self._script and not self._script.strategy.training.is_over:
            self._script.meetings.arrive()

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return autocast(self.script.strategy.device, COMPUTE_TYPES[self.precision])


def _after_meeting(name: str) -> Any:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.connection.meet()
        return getattr(super(MeetsFirst, self), name)(*args, **kwargs)

    return call


class MeetsFirst:
    """Before one of Lightning's own collectives, a rank may have to serve another, as when it had fewer batches."""

    connection: Connection

    all_gather = _after_meeting("all_gather")
    all_reduce = _after_meeting("all_reduce")
    broadcast = _after_meeting("broadcast")
    reduce = _after_meeting("reduce")

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self.connection.meet()


class Values:
    """Entries of a checkpoint that are no objects. As in Lightning's own, they are the coordinator's."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.entries = entries

    @classmethod
    def of_coordinator(cls, script: Script, entries: dict[str, Any]) -> "Values":
        return cls(
            script.strategy.broadcast_object(
                to_device(entries, CPU) if script.strategy.is_coordinator() else {}
            )
        )

    def state_dict(self) -> dict[str, Any]:
        return self.entries

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.entries = state


def storable_hyperparameters(given: Any) -> dict[str, Any]:
    """They are notes for people and for `load_from_checkpoint`, and no reason to fail a save."""
    kept = {}
    for name, value in given.items():
        try:
            values.encode(value, f"the hyperparameter {name!r}")
            kept[name] = value
        except CheckpointError as error:
            warn(f"The checkpoint leaves one out. {error}")
    return kept


def backward(
    script: Script, loss: torch.Tensor, *args: Any, retain_graph: bool = False, **others: Any
) -> None:
    if args or others:
        raise ConfigError(
            f"Under Lockstep, backward takes only retain_graph, not {[*args, *others]}. Leave that out."
        )
    script.backward(loss, retain_graph=bool(retain_graph))
