"""Lockstep's speed over the bare engine's and Accelerate's, with the three taking turns at every update.

    python benchmarks/overhead.py

A shared machine's speed drifts between the processes of training.py by more than the differences in question.
Here each ratio compares updates that ran within a second of each other, in the same processes.
"""

import argparse
import importlib
import logging
import math
import os
import statistics
import time
import warnings

import torch.distributed as dist
from contenders import Accelerate, DeepSpeed, Lockstep, PyTorch
from rich.console import Console
from rich.table import Table
from workload import PRESETS

import lockstep

WORKLOAD = PRESETS["cpu"]


def take_turns(backend: str, updates: int) -> list[list[float]]:
    """The seconds of each update, for Lockstep, the bare engine and Accelerate."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    bare = (DeepSpeed if backend.startswith("zero") else PyTorch)(WORKLOAD, backend)
    ours = Lockstep(WORKLOAD, backend)
    contenders = [ours, bare, Accelerate(WORKLOAD, backend)]
    windows = [
        WORKLOAD.window(n, dist.get_rank(), ours.device) for n in range(WORKLOAD.warm_up_updates + updates)
    ]
    ours.read_from(windows)
    seconds: list[list[float]] = [[], [], []]
    for number, window in enumerate(windows):
        for turn in range(3):
            index = (number + turn) % 3
            dist.barrier()
            started = time.perf_counter()
            contenders[index].update(window)
            dist.barrier()
            seconds[index].append(time.perf_counter() - started)
    return [own[WORKLOAD.warm_up_updates :] for own in seconds]


def describe(ours: list[float], theirs: list[float]) -> str:
    """The median ratio, and the order statistics that enclose the true median 19 times in 20."""
    ratios = sorted(other / own for own, other in zip(ours, theirs, strict=True))
    outside = max(0, math.floor(len(ratios) / 2 - math.sqrt(len(ratios))))
    return f"{statistics.median(ratios):.2f} ({ratios[outside]:.2f} to {ratios[-1 - outside]:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=100)
    parser.add_argument("--backends", nargs="+", default=["ddp", "fsdp", "zero1", "zero2", "zero3"])
    arguments = parser.parse_args()
    # Once here, and not in every forked rank.
    os.environ["DS_ACCELERATOR"] = "cpu"
    importlib.import_module("deepspeed")
    table = Table("backend", "over the bare engine", "over Accelerate", title="Lockstep's tokens/s")
    for backend in arguments.backends:
        ours, *others = lockstep.launch(take_turns, WORKLOAD.ranks, backend, arguments.updates)[0]
        table.add_row(backend, *(describe(ours, theirs) for theirs in others))
    Console().print(table)


if __name__ == "__main__":
    main()
