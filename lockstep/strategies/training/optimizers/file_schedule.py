"""Applying a DeepSpeed file's `scheduler` block by itself, as DeepSpeed does for a script that brings no scheduler."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from lockstep.config import StrategyConfig
from lockstep.errors import ConfigError, warn
from lockstep.internals.torch import count_as_stepped
from lockstep.ranks.communicator import Communicator
from lockstep.strategies.training.optimizers.schedules import create_scheduler, has_concrete_scheduler

# In each parameter group, so that whatever saves the optimizer saves it: the updates that the schedule has made.
POSITION = "scheduler_steps"
NOT_BEGUN = -1


class FileSchedules:
    """One for each strategy. A schedule begins at its optimizer's first step, when it is plain that none was built."""

    def __init__(self, config: StrategyConfig, comm: Communicator) -> None:
        self._config, self._comm = config, comm
        # Turned off by `create_scheduler`, whose caller steps the schedule.
        self.are_automatic = bool(config.deepspeed and config.deepspeed.scheduler)
        # The learning rates that each optimizer was prepared with, unless the script has its own scheduler for it.
        self._rates: dict[Optimizer, list[float]] = {}
        # Each running scheduler, and its position.
        self._running: dict[Optimizer, tuple[Any, int]] = {}

    def add(self, optimizers: Sequence[Optimizer]) -> None:
        if not self.are_automatic:
            return
        for optimizer in optimizers:
            self._rates[optimizer] = [
                float(group.get("initial_lr", group["lr"]) or 0) for group in optimizer.param_groups
            ]
            for group in optimizer.param_groups:
                group.setdefault(POSITION, NOT_BEGUN)

    def follow_groups(self, optimizers: Sequence[Optimizer]) -> None:
        """A group that was added joins the schedule where it stands."""
        for optimizer in filter(self._rates.__contains__, optimizers):
            rates = self._rates[optimizer]
            for group in optimizer.param_groups[len(rates) :]:
                rates.append(float(group["lr"] or 0))
                group[POSITION] = optimizer.param_groups[0].get(POSITION, NOT_BEGUN)
                self._running.pop(optimizer, None)

    def remove(self, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in optimizers:
            self._rates.pop(optimizer, None)
            self._running.pop(optimizer, None)

    def before_step(self, optimizers: Sequence[Optimizer]) -> None:
        """Collective."""
        if not self.are_automatic:
            return
        for optimizer in optimizers:
            if optimizer not in self._rates:
                continue
            first = optimizer.param_groups[0]
            position = first.get(POSITION, NOT_BEGUN)
            # Every torch scheduler leaves its `initial_lr`. As in DeepSpeed, the script's own takes precedence.
            if optimizer not in self._running and position == NOT_BEGUN and "initial_lr" in first:
                del self._rates[optimizer]
                if has_concrete_scheduler(self._config) and self._comm.rank == 0:
                    warn(
                        "The optimizer has a scheduler of its own, which takes the place of the DeepSpeed config's "
                        "scheduler block. Remove one of the two."
                    )
            elif self._running.get(optimizer, (None, None))[1] != position:
                self._go_to(optimizer, self._count_updates(optimizer) if position == NOT_BEGUN else position)

    def after_update(self, optimizers: Sequence[Optimizer]) -> None:
        """Not for a skipped one, as in DeepSpeed."""
        if not self.are_automatic:
            return
        for optimizer in optimizers:
            if optimizer in self._running:
                self._advance(optimizer, *self._running[optimizer], steps=1)

    def _count_updates(self, optimizer: Optimizer) -> int:
        """A checkpoint of DeepSpeed's own has no position in its groups, but Adam has counted."""
        steps = (
            state["step"] for state in optimizer.state.values() if isinstance(state, dict) and "step" in state
        )
        return max(self._comm.allgather_object(max(map(int, steps), default=0)))

    def _go_to(self, optimizer: Optimizer, position: int) -> None:
        """From the start, since many of torch's schedulers compute each rate from the one before."""
        assert self._config.deepspeed is not None
        assert self._config.deepspeed.scheduler is not None
        if self._config.deepspeed.scheduler.type == "ReduceLROnPlateau":
            raise ConfigError(
                "The DeepSpeed config's ReduceLROnPlateau needs a metric. Build it with "
                "strategy.create_scheduler(optimizer) and step it yourself, or remove the block."
            )
        for group, rate in zip(optimizer.param_groups, self._rates[optimizer], strict=True):
            group["lr"] = rate
            group.pop("initial_lr", None)
        try:
            scheduler = create_scheduler(self._config, optimizer)
        except ConfigError as error:
            raise ConfigError(
                f"{error} Step what that returns after each update, or remove the block."
            ) from None
        self._advance(optimizer, scheduler, 0, steps=position)

    def _advance(self, optimizer: Optimizer, scheduler: Any, position: int, *, steps: int) -> None:
        count_as_stepped(optimizer)
        for _ in range(steps):
            scheduler.step()
        self._running[optimizer] = scheduler, position + steps
        for group in optimizer.param_groups:
            group[POSITION] = position + steps
