"""Named stretches of a rank's time. They feed the running strategies' timelines, and the profiler."""

import contextlib
import os
from typing import Protocol

from torch.compiler import is_dynamo_compiling


class Recorder(Protocol):
    def enter(self, span: "Span") -> None: ...

    def exit(self, span: "Span") -> None:
        """It may not have seen `span` begin."""


# Each running strategy adds one, and removes it at `shutdown`. A forked loader worker must not use the device.
recorders: list[Recorder] = []
os.register_at_fork(after_in_child=recorders.clear)


class Span(contextlib.ContextDecorator):
    """Where spans nest, the innermost counts. One that is no phase is a wait for other ranks, within its phase."""

    def __init__(self, name: str, *, is_phase: bool = False) -> None:
        self.name, self.is_phase = name, is_phase

    def __enter__(self) -> None:
        if not is_dynamo_compiling():
            for recorder in recorders:
                recorder.enter(self)

    def __exit__(self, *_: object) -> None:
        if not is_dynamo_compiling():
            for recorder in recorders:
                recorder.exit(self)


DATA = Span("data", is_phase=True)
FORWARD = Span("forward", is_phase=True)
BACKWARD = Span("backward", is_phase=True)
STEP = Span("step", is_phase=True)
CHECKPOINT = Span("checkpoint", is_phase=True)
# The collectives that an engine runs in the middle of a pass.
ENGINE = Span("the engine's collectives")

PHASES = ("data", "forward", "backward", "step", "checkpoint", "other")
