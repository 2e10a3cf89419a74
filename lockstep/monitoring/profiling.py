"""`strategy.profile`: `torch.profiler` with Lockstep's spans, and a short table of where the time went."""

import contextlib
import io
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table
from torch.profiler import DeviceType, ProfilerActivity, record_function

from lockstep import spans
from lockstep.errors import CheckpointError, ConfigError
from lockstep.monitoring.monitor import Monitor
from lockstep.ranks.agreement import together

PREFIX = "lockstep::"
LONGEST_OPERATORS = 8


class _Annotations:
    def __init__(self) -> None:
        self._open: dict[tuple[int, spans.Span], list[Any]] = {}

    def enter(self, span: spans.Span) -> None:
        name = PREFIX + (span.name if span.is_phase else f"collective: {span.name}")
        self._open.setdefault((threading.get_ident(), span), []).append(record_function(name).__enter__())

    def exit(self, span: spans.Span) -> None:
        if begun := self._open.get((threading.get_ident(), span)):
            begun.pop().__exit__(None, None, None)


@contextlib.contextmanager
def profile(monitor: Monitor, folder: Any) -> Iterator[torch.profiler.profile]:
    comm, timeline = monitor.comm, monitor.meter.timeline
    if not isinstance(folder, str | os.PathLike) or "://" in str(folder):
        raise ConfigError(f'profile takes a local folder, not {folder!r}. Call it as profile("traces").')
    try:
        together(comm, "profile", lambda: os.makedirs(folder, exist_ok=True))
    except CheckpointError as error:
        raise ConfigError(f"profile can't write to {folder}. {error}") from error
    is_cuda = comm.device.type == "cuda"
    usable = ProfilerActivity.CUDA in torch.profiler.supported_activities()
    profiler = torch.profiler.profile(
        activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (is_cuda and usable)],
        on_trace_ready=torch.profiler.tensorboard_trace_handler(os.fspath(folder), f"rank{comm.rank}"),
        acc_events=True,
    )
    with profiler:
        timeline.catch_up()
        before, updates = dict(timeline.seconds), monitor.update
        spans.recorders.append(annotations := _Annotations())
        timeline.times_all_waits = True
        try:
            yield profiler
        finally:
            timeline.times_all_waits = False
            spans.recorders.remove(annotations)
        if is_cuda:
            # As the profiler is about to.
            torch.cuda.synchronize(comm.device)
        timeline.catch_up()
        seconds = {state: now - before.get(state, 0.0) for state, now in timeline.seconds.items()}
    title = f"Rank {comm.rank}, {monitor.update - updates} updates. The traces are in {folder}."
    summary = _render(title, _phases(seconds), _operators(profiler, is_cuda and usable))
    Path(folder, f"rank{comm.rank}.txt").write_text(summary)
    if comm.rank == 0:
        print(summary, end="", flush=True)


def _table(first: str, *numbers: str) -> Table:
    columns = (Column(name, justify="right") for name in numbers)
    return Table(Column(first, no_wrap=True, max_width=52, overflow="crop"), *columns, box=box.MARKDOWN)


def _phases(seconds: dict[tuple[str, bool], float]) -> Table:
    table, total = _table("phase", "ms", "share", "ms of it waiting"), sum(seconds.values()) or 1.0
    for phase in spans.PHASES:
        own, waited = (seconds.get((phase, waits), 0.0) for waits in (False, True))
        table.add_row(
            phase, f"{1e3 * (own + waited):.1f}", f"{(own + waited) / total:.0%}", f"{1e3 * waited:.1f}"
        )
    return table


def _operators(profiler: torch.profiler.profile, on_device: bool) -> Table:
    def own_time(event: Any) -> float:
        return event.self_device_time_total if on_device else event.self_cpu_time_total

    # A kernel's time is also that of the operator which launched it.
    events = [e for e in profiler.key_averages() if e.device_type == DeviceType.CPU and PREFIX not in e.key]
    table = _table("operator", "calls", "own ms")
    for event in sorted(events, key=own_time, reverse=True)[:LONGEST_OPERATORS]:
        table.add_row(event.key, str(event.count), f"{own_time(event) / 1e3:.1f}")
    return table


def _render(title: str, *tables: Table) -> str:
    console = Console(
        file=(text := io.StringIO()), width=80, color_system=None, markup=False, force_jupyter=False
    )
    for table in tables:
        console.print(table)
    return "\n".join([title, *(line.rstrip() for line in text.getvalue().splitlines())]).replace(
        "\n\n\n", "\n\n"
    )
