"""ZenFlow at interval 4 against plain ZeRO-2 offload: step rate, and loss on real text.

On a GPU it trains a 1.1B Llama in bf16, and on a CPU a tiny one in fp32. Tokens are the bytes of Python's
own manual. All variants start from the same weights and see the same batches. They take turns, and each
ratio is the median of the ratios within a round.
"""

import gc
import itertools
import statistics
from typing import Annotated, Literal

import torch
import typer
from torch.utils.data import DataLoader

import lockstep
from benchmarks.common.options import Json, Rounds, Size
from benchmarks.common.processes import is_first_rank
from benchmarks.common.reports import describe_hardware, print_table, ratios, write_json
from benchmarks.common.timing import in_rounds, now
from benchmarks.common.workloads import LLAMA_1B, LLAMA_4M, MAX_GRAD_NORM, LanguageModel, manual_rows

HAS_GPU = torch.cuda.is_available()
INTERVAL = 4
# Steps before the clock starts: the first selection, allocations, and the first steps on the host.
UNTIMED = 2 * INTERVAL
BASELINE = "ZeRO-2 offload"
VARIANTS = {
    BASELINE: None,
    "ZenFlow": {"topk_ratio": 0.1, "update_interval": INTERVAL},
    "ZenFlow, overlap_step": {"topk_ratio": 0.1, "update_interval": INTERVAL, "overlap_step": True},
}
SIZES = {
    "tiny": LLAMA_4M.replace(
        vocabulary=256, width=64, layers=2, heads=4, batch_size=8, length=64, learning_rate=3e-3
    ),
    "1.1B": LLAMA_1B.replace(learning_rate=2e-4),
}


def train(zenflow: dict | None, workload: LanguageModel, steps: int) -> tuple[float, list[float]]:
    """The steps in a second, and each step's loss."""
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}}
    config = {"zero_optimization": zero | ({"zenflow": zenflow} if zenflow else {})}
    options = {"mixed_precision": workload.mixed_precision, "max_grad_norm": MAX_GRAD_NORM, "seed": 0}
    with lockstep.create_strategy("deepspeed", deepspeed_config=config, **options) as strategy:
        with strategy.device:
            model = workload.build_unseeded()
        model, optimizer = strategy.prepare(model, workload.build_optimizer)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=steps // 10)
        loader = DataLoader(manual_rows(workload.length), workload.batch_size, shuffle=True, drop_last=True)
        loader = strategy.prepare_loader(loader)
        windows = (window for _ in itertools.count() for window in strategy.accumulate(loader))
        losses = []
        for window in itertools.islice(windows, steps):
            if len(losses) == UNTIMED:
                start = now()
            for ids in window:
                strategy.backward(model(input_ids=ids, labels=ids).loss, model)
            losses.append(strategy.step(optimizer).loss)
            strategy.zero_grad(optimizer)
            scheduler.step()
        return (steps - UNTIMED) / (now() - start), losses


def main(
    size: Annotated[Literal["tiny", "1.1B"], typer.Option()] = "1.1B" if HAS_GPU else "tiny",
    steps: Size = 96 if HAS_GPU else 400,
    rounds: Rounds = 2 if HAS_GPU else 1,
    json: Json = None,
) -> None:
    if steps <= UNTIMED or steps % INTERVAL:
        raise typer.BadParameter(f"--steps must be a multiple of {INTERVAL} above {UNTIMED}.")
    rates: dict[str, list[float]] = {name: [] for name in VARIANTS}
    losses: dict[str, list[float]] = {}
    for _, name in in_rounds(VARIANTS, rounds):
        rate, curve = train(VARIANTS[name], SIZES[size], steps)
        rates[name].append(rate)
        losses.setdefault(name, curve)
        gc.collect()
    if not is_first_rank():
        return
    device = describe_hardware("cuda" if HAS_GPU else "cpu")
    medians = {name: statistics.median(ratios(own, rates[BASELINE])) for name, own in rates.items()}
    rows = ([name, ", ".join(f"{rate:.2f}" for rate in own), medians[name]] for name, own in rates.items())
    print_table([f"on {device}", "steps/s in each round", "ratio"], rows)
    span = steps // 8
    rows = (
        [f"{first + 1} to {min(first + span, steps)}"]
        + [f"{statistics.fmean(own[first : first + span]):.3f}" for own in losses.values()]
        for first in range(0, steps, span)
    )
    print_table(["mean loss of steps", *VARIANTS], rows)
    write_json(json, {"device": device, "steps_per_second": rates, "ratios": medians, "losses": losses})
