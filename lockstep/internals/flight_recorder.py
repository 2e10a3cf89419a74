"""PyTorch's flight recorder, which keeps each process group's last collectives."""

import contextlib
import json
from typing import Any

import torch

# Gloo's and NCCL's. A build has those of its backends.
DUMPS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")


def recorded_collectives() -> list[dict[str, Any]]:
    """Oldest first. It is empty where nothing is recorded."""
    entries = []
    for name in DUMPS:
        with contextlib.suppress(AttributeError, RuntimeError, ValueError):
            entries += json.loads(getattr(torch._C._distributed_c10d, name)()).get("entries", [])
    return sorted(entries, key=lambda entry: entry.get("time_created_ns", 0))
