"""What a rank writes to its log when the job is stuck: its Python stack and its last collectives."""

import threading
import traceback
from collections.abc import Iterable
from typing import Any

from lockstep.internals.flight_recorder import recorded_collectives
from lockstep.internals.python import thread_frames

LAST_COLLECTIVES = 8
DEEPEST_FRAMES = 40


def describe_rank(thread: int, calls: Iterable[str]) -> str:
    """`thread` is the one that trains, and `calls` are the last that it has begun."""
    started_in_python = {each.ident for each in threading.enumerate() if not each.name.startswith("Dummy")}
    lines = []
    for ident, frame in thread_frames().items():
        # On a GPU, the backward pass runs on a thread of autograd's.
        if ident == thread or ident not in started_in_python:
            lines.append(f"Python stack{'' if ident == thread else ' of a native thread'}, innermost last:")
            lines.append("".join(traceback.format_stack(frame, DEEPEST_FRAMES)).rstrip())
    lines.append(f"Last collective calls, oldest first: {'; '.join(calls)}")
    if entries := recorded_collectives()[-LAST_COLLECTIVES:]:
        lines += ["Last collectives in PyTorch's flight recorder:", *map(_describe, entries)]
    return "\n".join(lines)


def _describe(entry: dict[str, Any]) -> str:
    state = "finished" if entry.get("retired") or entry.get("state") == "completed" else "NOT finished"
    return (
        f"  group {entry.get('process_group', '?')[0]}, number {entry.get('collective_seq_id')}: "
        f"{entry.get('profiling_name')} of {entry.get('input_sizes')}, {state}"
    )
