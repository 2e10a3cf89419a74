"""What a strategy tells of its run. It watches all the time, and does the rest only when it is asked."""

import contextlib
import sys
from typing import Any

from lockstep import spans
from lockstep.data.context import DataContext
from lockstep.internals.data_loader import time_data_loaders
from lockstep.internals.torch import CALL_METHOD, is_in_backward_pass, will_be_differentiated
from lockstep.monitoring.meter import Meter, Reading
from lockstep.monitoring.replica import Model
from lockstep.monitoring.reports import Reports
from lockstep.monitoring.stats import RunStats, combine


class Monitor:
    def __init__(self, data: DataContext) -> None:
        self.comm = data.comm
        self.meter = Meter(data.mesh, data.config)
        self.reports = Reports(self.meter, data.comm, data.config)
        # The run's updates, with those before a resume.
        self.update = 0
        # The last update's loss and gradient norm, and this job's skipped steps.
        self.loss = self.grad_norm = 0.0
        self.skipped = 0
        self._data = data
        # The optimizers that have stepped in the last update.
        self._stepped: set[int] = set()
        self._last_asked: dict[str, Reading] = {}
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self.meter.timeline.close)
        self._cleanup.callback(time_data_loaders())
        spans.recorders.append(self.meter.timeline)

    def close(self) -> None:
        # A forked child has forgotten it already.
        if self.meter.timeline in spans.recorders:
            spans.recorders.remove(self.meter.timeline)
        self._cleanup.close()

    def after_prepare(self) -> None:
        self._stepped = set()
        # A look at a batch before the models are built doesn't start the clock.
        if not self.meter.updates:
            self.meter.timeline.restart()
            self._last_asked.clear()

    def around_call(self, model: Model, entry: Any, args: Any, kwargs: dict[str, Any]) -> spans.Span:
        """For each outermost call of a prepared model."""
        trains = will_be_differentiated() and not is_in_backward_pass() and entry.method != "generate"
        if trains and not self._data.is_filler():
            method = "forward" if entry.method == CALL_METHOD else entry.method
            is_packed = bool(model.skips_padding) and (model.is_bridged or self._data.skips_padding())
            self.meter.work.add(model, entry.module, method, args, kwargs, is_packed=is_packed)
        return spans.FORWARD

    def after_step(self, optimizer: object, result: Any) -> None:
        """`result` is a `StepResult`, or None after a step on this rank alone."""
        self.meter.work.end_step(has_waited=result is not None)
        self.skipped += bool(result and result.skipped)
        if self._stepped and id(optimizer) not in self._stepped:
            self._stepped.add(id(optimizer))
            return
        self._stepped = {id(optimizer)}
        self.update += 1
        self.meter.end_update(result.weight if result else 0.0)
        if result:
            self.loss, self.grad_norm = result.loss, result.grad_norm
        self.reports.after_update(self.update, self._latest())

    def resume_at(self, update: int) -> None:
        self.update, self._stepped = update, set()

    def flush(self) -> None:
        """Before the trackers are closed. Not collective."""
        if sys.exception() is None:
            self.reports.flush(self.update, self._latest())

    def _latest(self) -> dict[str, float]:
        latest = {"loss": self.loss, "grad_norm": self.grad_norm, "skipped_updates": self.skipped}
        return {f"lockstep/{name}": value for name, value in latest.items()}

    def stats(self, call: str) -> RunStats:
        """For the updates since the last time that `call` asked. Collective."""
        self.comm.roll_call(call)
        now = self.meter.read()
        own = self.meter.between(self._last_asked.get(call, Reading()), now, counts_flops=True)
        stats = combine(self.comm.allgather_object(own), self.comm.device.type)
        # The first count of the operations takes a moment, which is no part of an update.
        self._last_asked[call] = self.meter.read()
        return stats
