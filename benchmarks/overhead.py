"""Lockstep's speed over the bare engine's and Accelerate's, with the three taking turns at every update.

A shared machine's speed drifts between the processes of `training` by more than the differences in question.
Here each ratio compares updates that ran within a second of each other, in the same processes.

- engines: a small Llama on each backend;
- own-cost: twelve 512-wide layers, whose passes are so short that Lockstep's work on the host shows.
"""

import contextlib
import statistics
from typing import Annotated, Any

import torch
from torch import nn
from torch.utils.data import DataLoader

import lockstep
from benchmarks.common.options import BACKENDS, Backends, Rounds, Updates, commas
from benchmarks.common.peers import Accelerate, Lockstep, bare_engine
from benchmarks.common.processes import CPU_RANKS, import_libraries, silence_libraries
from benchmarks.common.reports import print_table, ratios, with_interval, with_range
from benchmarks.common.timing import take_turns
from benchmarks.common.workloads import LLAMA_4M, MAX_GRAD_NORM, WARM_UP_UPDATES

PARTS = ("engines", "own-cost")
SOURCES = {"a new accumulate for each update": False, "a prepared loader": True}


def compare(backend: str, updates: int) -> list[str]:
    silence_libraries()
    bare, ours, accelerate = (kind(LLAMA_4M, backend) for kind in (bare_engine, Lockstep, Accelerate))
    windows = ours.windows(WARM_UP_UPDATES + updates)
    own, *others = take_turns([ours.update, bare.update, accelerate.update], windows)
    return [backend, *(with_interval(ratios(theirs, own)[WARM_UP_UPDATES:]) for theirs in others)]


def twelve_layers(is_prepared: bool, updates: int) -> float:
    """The median of Lockstep's time over bare DDP's, for clipped updates of two batches that take turns."""

    def build() -> nn.Module:
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(512, 512) for _ in range(12)))

    def adamw(model: nn.Module) -> torch.optim.Optimizer:
        return LLAMA_4M.build_optimizer(model, fused=True)

    def our_update(_: int) -> None:
        for window in [next(windows)] if is_prepared else strategy.accumulate(batches):
            for batch in window:
                strategy.backward(model(batch).square().mean(), model)
            norms[0].append(strategy.step(optimizer, max_grad_norm=MAX_GRAD_NORM).grad_norm)
            strategy.zero_grad(optimizer)

    def bare_update(_: int) -> None:
        for batch in batches:
            with contextlib.nullcontext() if batch is batches[-1] else bare.no_sync():
                (bare(batch).square().mean() / len(batches)).backward()
        norms[1].append(float(nn.utils.clip_grad_norm_(bare.parameters(), MAX_GRAD_NORM)))
        bare_optimizer.step()
        bare_optimizer.zero_grad()

    with lockstep.create_strategy("ddp", device="cpu", gradient_accumulation_steps=2) as strategy:
        model, optimizer = strategy.prepare(build(), adamw)
        bare = nn.parallel.DistributedDataParallel(build(), gradient_as_bucket_view=True)
        bare_optimizer, norms = adamw(bare), ([], [])
        everyone = list(torch.randn(2 * strategy.size(), 32, 512))
        batches, count = everyone[strategy.rank() :: strategy.size()], WARM_UP_UPDATES + updates
        if is_prepared:
            loader = DataLoader(everyone * count, 1, collate_fn=lambda rows: rows[0])
            windows = strategy.accumulate(strategy.prepare_loader(loader))
        seconds = take_turns([our_update, bare_update], range(count), rotates=False)
    torch.testing.assert_close(*(each[:WARM_UP_UPDATES] for each in norms), rtol=1e-4, atol=0)
    return statistics.median(ratios(*seconds)[WARM_UP_UPDATES:])


def own_cost(name: str, updates: int, rounds: int) -> list[str]:
    medians = [lockstep.launch(twelve_layers, CPU_RANKS, SOURCES[name], updates)[0] for _ in range(rounds)]
    return [name, with_range(medians, 3)]


def main(
    parts: Annotated[Any, commas("What to measure.", choices=PARTS)] = PARTS,
    backends: Backends = BACKENDS,
    updates: Updates = 100,
    rounds: Rounds = 5,
) -> None:
    import_libraries()
    if "engines" in parts:
        rows = (lockstep.launch(compare, CPU_RANKS, backend, updates)[0] for backend in backends)
        print_table(["Lockstep's tokens/s", "over the bare engine", "over Accelerate"], rows)
    if "own-cost" in parts:
        rows = (own_cost(name, updates, rounds) for name in SOURCES)
        print_table(["twelve layers, from", "over bare DDP's time"], rows)
