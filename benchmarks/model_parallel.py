"""Tensor, expert and pipeline parallelism on CPU ranks: memory, and traffic and time beside hand-written layouts.

- state: live tensor storage of the split weights, their gradients and their optimizer state, on the busiest rank;
- activations: each pipeline stage's peak, with few and with many micro-batches;
- traffic: what rank 0 of a simulated job sends in one update;
- time: updates on two ranks, in which Lockstep and the hand-written layout take turns.
"""

import collections
import functools
import gc
import itertools
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, Any
from unittest import mock

import torch

import lockstep
from benchmarks.common import fake_group
from benchmarks.common.hand_written_layouts import BY_HAND
from benchmarks.common.memory import Allocations, LiveStorage
from benchmarks.common.options import Backends, Tiny, Updates, commas
from benchmarks.common.peers import Lockstep
from benchmarks.common.processes import CPU_RANKS, import_libraries, silence_libraries
from benchmarks.common.reports import print_table, ratios, with_interval
from benchmarks.common.timing import take_turns
from benchmarks.common.workloads import LLAMA_4M, WARM_UP_UPDATES, Batch, LanguageModel, Window
from lockstep.strategies.backends import base

PARTS = ("state", "activations", "traffic", "time")
TIMED = LanguageModel(vocabulary=8192, width=512, layers=8, key_value_heads=4, length=256, accumulation=4)
# Llama 2 7B at a thirty-second of its width, so that the embeddings have their usual share.
WEIGHED = LanguageModel(vocabulary=1000, width=128, mlp_width=344, layers=32, length=4)
# Every dimension divides by 1,024, so that padding doesn't blur the comparison.
SIMULATED = LanguageModel(vocabulary=1024, width=1024, mlp_width=1024, layers=8, length=64, accumulation=4)
SIMULATED_SIZES = {"tensor": 8, "expert": 8, "pipeline": 4}
# Parts of the names of the parameters that each kind splits.
SPLIT = {"tensor": ("_proj", "embed_tokens", "lm_head"), "expert": (".experts.",), "pipeline": ("",)}
# A collective or message is small if it carries at most so many bytes.
SMALL = 1024
TRAFFIC = ("large", "messages", "bytes", "small", "headers", "roll calls", "small bytes")


def adapt(workload: LanguageModel, kind: str, tiny: bool) -> LanguageModel:
    """For experts it has half as many blocks, in which each token takes two experts of eight."""
    workload = workload.shrink() if tiny else workload
    return workload.replace(experts=8, layers=workload.layers // 2) if kind == "expert" else workload


class Split(Lockstep):
    """The usual loop, with one more option. `probe` is called between the parts of an update."""

    def __init__(self, workload: LanguageModel, backend: str, kind: str, size: int, **options: Any) -> None:
        silence_libraries()
        super().__init__(workload, backend, **{f"{kind}_parallel_size": size}, **options)
        self.probe: Callable[[], None] = lambda: None

    def forward_backward(self) -> None:
        def loss_of(batch: Batch) -> torch.Tensor:
            self.probe()
            return self.workload.loss(self.model, batch)

        self.strategy.forward_backward(next(self.reader), loss_of, self.model)

    def update(self, window: Window | None = None) -> tuple[float, float]:
        self.forward_backward()
        self.probe()
        result = self.step()
        self.probe()
        self.strategy.zero_grad(self.optimizer)
        return result.loss, result.grad_norm


def held(workload: LanguageModel, backend: str, kind: str, size: int) -> int:
    """The most bytes that are alive before a micro-batch, before the step or after it, in the second update."""
    # As for any model that needs splitting, there is no room to keep all-gathered weights through the update.
    with LiveStorage() as live, mock.patch.object(base, "memory_for_each_rank", return_value=1):
        contender = Split(workload, backend, kind, size)
        contender.windows(2)
        contender.update()
        gc.collect()
        contender.probe = live.probe
        contender.update()
    return live.most


def state(kinds: list, precisions: list, sizes: list, backends: list, tiny: bool) -> Iterator[list]:
    for kind, precision in itertools.product(kinds, precisions):
        workload = adapt(WEIGHED.replace(bf16=precision == "bf16"), kind, tiny)
        counts = {n: p.numel() for n, p in workload.replace(device="meta").build_model().named_parameters()}
        split = sum(n for name, n in counts.items() if any(part in name for part in SPLIT[kind]))
        (alone,) = lockstep.launch(held, 1, workload, "local", kind, 1)
        unsplit = alone * (1 - split / sum(counts.values()))
        for size in sizes:
            row = [kind, precision, size]
            for backend in backends:
                busiest = max(lockstep.launch(held, size, workload, backend, kind, size))
                # Only the least that the other weights could take is left out, so any overhead counts as split.
                others = unsplit / size if kind == "expert" and backend != "ddp" else unsplit
                row.append(size * (busiest - others) / (alone - unsplit))
            yield row


def peak(workload: LanguageModel, backend: str, stages: int) -> int:
    contender = Split(workload, backend, "pipeline", stages)
    contender.windows(2)
    # This allocates the gradients, and the second window adds to them.
    contender.forward_backward()
    # What only the garbage collector would free counts as held, and the figures are the same in every run.
    gc.disable()
    with Allocations() as allocations:
        contender.forward_backward()
    return allocations.peak


def activations(sizes: list, backend: str, tiny: bool) -> Iterator[list]:
    for stages, count in itertools.product(sizes, (4, 16)):
        workload = adapt(LLAMA_4M.replace(layers=8, accumulation=count), "pipeline", tiny)
        peaks = lockstep.launch(peak, stages, workload, backend, stages)
        yield [stages, count, ", ".join(f"{own / 2**20:.1f}" for own in peaks)]


def count(workload: LanguageModel, backend: str, kind: str, ranks: int, is_lockstep: bool) -> dict[str, int]:
    fake_group.join_fake_group(ranks)
    if is_lockstep:
        contender = Split(workload, backend, kind, SIMULATED_SIZES[kind], create=fake_group.create_strategy)
        windows = contender.windows(4)
    else:
        contender = BY_HAND[kind](workload, backend, SIMULATED_SIZES[kind])
        windows = [workload.window(update, 0) for update in range(3)]
    counts: collections.Counter[str] = collections.Counter()
    for call in fake_group.third_update(contender, windows):
        if call.name in ("send", "recv"):
            column, sent = "messages" if call.nbytes > SMALL else "headers", call.nbytes
        else:
            is_roll_call = call.name == "allgather" and call.dtype == torch.float64
            column = "roll calls" if is_roll_call else "large" if call.nbytes > SMALL else "small"
            sent = call.sent
        counts.update({column: 1, "bytes" if column in ("large", "messages") else "small bytes": sent})
    return counts


def traffic(kinds: list, world_sizes: list, tiny: bool) -> Iterator[list]:
    for kind, backend, ranks in itertools.product(kinds, ("ddp", "fsdp"), world_sizes):
        # DDP takes no DTensors, so that layout has no peer.
        if (kind, backend) != ("tensor", "ddp"):
            given = adapt(SIMULATED, kind, tiny), backend, kind, ranks
            ours, theirs = (lockstep.launch(count, 1, *given, each)[0] for each in (True, False))
            cells = (f"{ours[column]:,} / {theirs[column]:,}" for column in TRAFFIC)
            yield [f"{kind} {SIMULATED_SIZES[kind]}, {backend}", ranks, *cells]


def race(workload: LanguageModel, backend: str, kind: str, updates: int) -> tuple[list, list]:
    """For Lockstep and the hand-written layout, each update's seconds, and its loss and gradient norm."""
    ours, theirs = Split(workload, backend, kind, CPU_RANKS), BY_HAND[kind](workload, backend, CPU_RANKS)
    numbers: dict[Any, list] = {ours: [], theirs: []}

    def update(contender: Any, window: Window) -> None:
        numbers[contender].append(contender.update(window))

    actions = [functools.partial(update, contender) for contender in numbers]
    return take_turns(actions, ours.windows(WARM_UP_UPDATES + updates)), list(numbers.values())


def speed(kinds: list, backends: list, updates: int, tiny: bool) -> Iterator[list]:
    for kind, backend in itertools.product(kinds, backends):
        seconds, numbers = lockstep.launch(race, CPU_RANKS, adapt(TIMED, kind, tiny), backend, kind, updates)[
            0
        ]
        ours, theirs = torch.tensor(numbers, dtype=torch.float64)
        losses, norms = (ours / theirs - 1).abs().amax(0).tolist()
        if not (losses < 1e-3 and norms < 1e-2):
            sys.exit(f"{kind}, {backend}: losses differ by {losses:.0e}, and norms by {norms:.0e}.")
        own, other = (each[WARM_UP_UPDATES:] for each in seconds)
        times = with_interval(ratios(own, other)), statistics.median(other)
        yield [kind, backend, *times, f"{losses:.0e}", f"{norms:.0e}"]


def main(
    parts: Annotated[Any, commas("What to measure.", choices=PARTS)] = PARTS,
    kinds: Annotated[Any, commas("Of parallelism.", choices=BY_HAND)] = tuple(BY_HAND),
    backends: Backends = "ddp,fsdp",
    sizes: Annotated[Any, commas("For the two parts on memory.", int)] = "2,4",
    precisions: Annotated[Any, commas("For the state.", choices=("fp32", "bf16"))] = "fp32,bf16",
    simulated_ranks: Annotated[Any, commas("For the traffic.", int)] = "64,1024",
    updates: Updates = 40,
    tiny: Tiny = False,
) -> None:
    import_libraries()
    if "state" in parts:
        rows = state(kinds, precisions, sizes, backends, tiny)
        print_table(["n times a rank's share", "precision", "n", *backends], rows)
    if "activations" in parts:
        rows = activations(sizes, backends[0], tiny)
        print_table(["stages", "micro-batches", "each stage's peak, MiB"], rows)
    if "traffic" in parts:
        print_table(["Lockstep / by hand", "ranks", *TRAFFIC], traffic(kinds, simulated_ranks, tiny))
    if "time" in parts:
        headings = ["kind", "backend", "time over by hand", "by hand, s", "losses within", "norms within"]
        print_table(headings, speed(kinds, backends, updates, tiny))
