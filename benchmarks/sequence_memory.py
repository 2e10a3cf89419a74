"""Activation memory on each rank with sequence parallelism, over that without.

Each case runs one micro-batch of a Llama through the usual loop, on CPU ranks. It counts the bytes of
every tensor that an operation creates, until it is freed. That includes the all-to-all buffers, but not a
kernel's own scratch space.

- held: what the forward pass leaves allocated for the backward pass;
- peak: the most that the forward and backward passes have allocated at one time.

Weights, optimizer state and accumulated gradients exist before the measured pass, and are not counted.
"""

from collections.abc import Iterator
from typing import Annotated

import torch
import typer
from torch.utils.data import DataLoader

import lockstep
from benchmarks.common.memory import Allocations
from benchmarks.common.options import Size
from benchmarks.common.processes import busiest_rank, import_libraries
from benchmarks.common.reports import print_table
from benchmarks.common.workloads import LanguageModel

# Whether each case has a padding mask, and activation checkpointing.
CASES = {
    "plain": (False, False),
    "activation checkpointing": (False, True),
    "padding mask": (True, False),
    "padding mask and checkpointing": (True, True),
}


def measure(workload: LanguageModel, backend: str, size: int, case: str) -> dict[str, float]:
    """This rank's MiB."""
    is_padded, checkpoints = CASES[case]
    options = {"sequence_parallel_size": size, "activation_checkpointing": checkpoints}
    with lockstep.create_strategy(backend, device="cpu", seed=0, **options) as strategy:
        model, _ = strategy.prepare(workload.build_model(), lambda m: torch.optim.SGD(m.parameters()))
        ids = torch.randint(workload.vocabulary, (workload.length,))
        row = {"input_ids": ids, "labels": ids}
        if is_padded:
            row["attention_mask"] = (torch.arange(len(ids)) < len(ids) * 9 // 10).long()
        loader = strategy.prepare_loader(DataLoader([row] * 3))
        batches = iter(next(strategy.accumulate(loader, weight=lockstep.count_tokens, steps=3)))
        # The first micro-batch allocates the gradients.
        strategy.backward(model(**next(batches)).loss, model)
        batch = next(batches)
        with Allocations() as allocations:
            loss = model(**batch).loss
            held = allocations.live
            strategy.backward(loss, model)
    return {"held": held / 2**20, "peak": allocations.peak / 2**20}


def rows(workload: LanguageModel, backend: str, size: int) -> Iterator[list]:
    for case in CASES:
        alone, shared = (busiest_rank(measure, n, workload, backend, n, case) for n in (1, size))
        for name in alone:
            yield [case, name, f"{alone[name]:.1f}", f"{shared[name]:.1f}", shared[name] / alone[name]]


def main(
    strategy: str = "ddp",
    size: Annotated[int, typer.Option(min=1, help="Ranks that share the sequence.")] = 2,
    length: Size = 4096,
    width: Size = 256,
    layers: Size = 4,
    vocabulary: Size = 2048,
) -> None:
    import_libraries()
    workload = LanguageModel(
        vocabulary=vocabulary, width=width, layers=layers, key_value_heads=4, length=length
    )
    print_table(["case", "measure", "N=1, MiB", f"N={size}, MiB", "ratio"], rows(workload, strategy, size))
