"""A strategy as checkpoints see it, and what must happen before its process ends."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

from lockstep.data.context import DataContext
from lockstep.errors import LockstepError
from lockstep.internals.python import before_executors_stop
from lockstep.ranks.team import Team
from lockstep.strategies import current
from lockstep.strategies.models.prepared import PreparedModel
from lockstep.strategies.roster import Roster


class Job:
    """Implements `LiveJob`."""

    def __init__(self, roster: Roster, data: DataContext) -> None:
        self.seed = roster.backend.config.seed
        self.loss_scaler = roster.scaler
        self.is_over = False
        self._roster = roster
        self._data = data
        self._callbacks: list[Callable[[], Any]] = []

    @property
    def team(self) -> Team:
        if self.is_over:
            raise LockstepError("This strategy has been shut down. Create a new one with create_strategy.")
        return self._data.team

    def data_parallel_rank(self) -> int:
        return self._data.rank

    def data_parallel_size(self) -> int:
        return self._data.size

    def live_model(self, candidate: object) -> PreparedModel | None:
        return self._roster.find_model(candidate)

    def live_optimizer(self, candidate: object) -> Any:
        return next((u.optimizer for u in self._roster.updates if u.optimizer.optimizer is candidate), None)

    def is_mid_update(self) -> bool:
        return any(update.is_pending for update in self._roster.updates)

    def discard_gradients(self) -> None:
        for update in self._roster.updates:
            update.zero_grad()

    def on_shutdown(self, callback: Callable[[], Any]) -> None:
        self._callbacks.append(callback)

    def finish(self) -> None:
        """Run each callback once, even after one has failed."""
        with contextlib.ExitStack() as callbacks:
            while self._callbacks:
                callbacks.callback(self._callbacks.pop())


def _finish_at_exit() -> None:
    for strategy in list(current.live):
        try:
            strategy.finish_background_work()
        except Exception:
            # Python would print the error of an exit hook, and still report success.
            traceback.print_exc()
            sys.stdout.flush()
            os._exit(1)


before_executors_stop(_finish_at_exit)
