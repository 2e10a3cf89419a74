"""Clocks, and the two ways to interleave contenders so that a machine's drift meets them all alike."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.common.processes import is_first_rank


def _wait_for_device() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def now() -> float:
    """The time, once the device and all ranks have got here. Collective."""
    _wait_for_device()
    if dist.is_initialized():
        dist.barrier()
    return time.perf_counter()


def timed(action: Callable[[], object]) -> float:
    """This rank's seconds, from a start that all ranks share. Collective."""
    started = now()
    action()
    _wait_for_device()
    return time.perf_counter() - started


def take_turns(
    actions: Sequence[Callable[[Any], object]], inputs: Iterable[Any], *, rotates: bool = True
) -> list[list[float]]:
    """Call every action on each input in these same processes, and return each action's seconds. Collective.

    With `rotates`, another action goes first for each input.
    """
    seconds: list[list[float]] = [[] for _ in actions]
    for number, given in enumerate(inputs):
        for turn in range(len(actions)):
            index = (number * rotates + turn) % len(actions)
            started = now()
            actions[index](given)
            seconds[index].append(now() - started)
    return seconds


def in_rounds(names: Iterable[str], rounds: int, *, alternates: bool = False) -> Iterator[tuple[int, str]]:
    """Each round's number with each name, announced on stderr. With `alternates`, odd rounds go backwards."""
    names = list(names)
    for number in range(rounds):
        for name in names[:: -1 if alternates and number % 2 else 1]:
            if is_first_rank():
                print(f"Round {number + 1} of {rounds}: {name}", file=sys.stderr, flush=True)
            yield number, name
