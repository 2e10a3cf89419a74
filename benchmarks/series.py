"""What a manager's save costs in a long series, over what it costs in a short one.

The model is tiny, so the time is the manager's own. The series are saved to in turn, once all are full.
"""

import functools
import statistics
import tempfile
from typing import Annotated, Any

import torch

import lockstep
from benchmarks.common.options import Rounds, commas
from benchmarks.common.reports import print_table
from benchmarks.common.timing import take_turns


def main(keep: Annotated[Any, commas("The series' lengths.", int)] = "60,500", rounds: Rounds = 40) -> None:
    with tempfile.TemporaryDirectory(dir=".") as root, lockstep.create_strategy("local") as strategy:
        handle = strategy.create_checkpoint_handle(strategy.prepare_eval(torch.nn.Linear(2, 2)))
        full, saves = max(keep) + 1, []
        for index, length in enumerate(keep):
            manager = lockstep.CheckpointManager(handle, f"{root}/{index}", length)
            saves.append(functools.partial(manager.save, wait=True))
            for step in range(full - length - 1, full):
                saves[-1](step)
        times = [
            statistics.median(each) for each in take_turns(saves, range(full, full + rounds), rotates=False)
        ]
    rows = ([length, 1000 * own, own / times[0]] for length, own in zip(keep, times, strict=True))
    print_table(["keep", "ms a save", "over the first"], rows)
