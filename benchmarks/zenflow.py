"""ZenFlow at interval 4 against plain ZeRO-2 offload: step rate, and loss on real text.

    python benchmarks/zenflow.py

On a GPU it trains a 1.1B Llama in bf16, and on a CPU a tiny one in fp32. Tokens are the bytes of Python's
own manual. All variants start from the same weights and see the same batches. They take turns, and each
ratio is the median of the ratios within a round.
"""

import argparse
import dataclasses
import gc
import itertools
import json
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import lockstep

INTERVAL = 4
# Steps before the clock starts: the first selection, allocations, and the first steps on the host.
UNTIMED = 2 * INTERVAL
TARGET = 2.0
BASELINE = "ZeRO-2 offload"
VARIANTS = {
    BASELINE: None,
    "ZenFlow": {"topk_ratio": 0.1, "update_interval": INTERVAL},
    "ZenFlow, overlap_step": {"topk_ratio": 0.1, "update_interval": INTERVAL, "overlap_step": True},
}


@dataclasses.dataclass(frozen=True)
class Size:
    vocabulary: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    batch: int
    length: int
    precision: str
    rate: float


SIZES = {
    "tiny": Size(256, 64, 2, 4, 2, batch=8, length=64, precision="no", rate=3e-3),
    "1.1B": Size(32000, 2048, 22, 32, 4, batch=4, length=2048, precision="bf16", rate=2e-4),
}


def build_model(size: Size) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=size.vocabulary,
        hidden_size=size.width,
        intermediate_size=11 * size.width // 4,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.kv_heads,
        max_position_embeddings=size.length,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def text_rows(length: int) -> torch.Tensor:
    text = "\n".join(topics[name] for name in sorted(topics)).encode()
    return torch.tensor(list(text[: len(text) // length * length])).view(-1, length)


def clock(strategy: lockstep.DistributedStrategy) -> float:
    if strategy.device.type == "cuda":
        torch.cuda.synchronize(strategy.device)
    return time.perf_counter()


def train(zenflow: dict | None, size: Size, steps: int) -> dict:
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}}
    config = {"zero_optimization": zero | ({"zenflow": zenflow} if zenflow else {})}
    options = {"mixed_precision": size.precision, "max_grad_norm": 1.0, "seed": 0}
    with lockstep.create_strategy("deepspeed", deepspeed_config=config, **options) as strategy:
        with strategy.device:
            model = build_model(size)
        model, optimizer = strategy.prepare(model, lambda m: torch.optim.AdamW(m.parameters(), lr=size.rate))
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=steps // 10)
        loader = DataLoader(text_rows(size.length), batch_size=size.batch, shuffle=True, drop_last=True)
        loader = strategy.prepare_loader(loader)
        windows = (window for _ in itertools.count() for window in strategy.accumulate(loader))
        losses = []
        for window in itertools.islice(windows, steps):
            if len(losses) == UNTIMED:
                start = clock(strategy)
            for ids in window:
                strategy.backward(model(input_ids=ids, labels=ids).loss, model)
            losses.append(strategy.step(optimizer).loss)
            strategy.zero_grad(optimizer)
            scheduler.step()
        rate = (steps - UNTIMED) / (clock(strategy) - start)
        return {"steps_per_second": rate, "losses": losses, "rank": strategy.rank()}


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]) + "\n"


def report(rounds: list[dict], steps: int, device: str) -> dict:
    rates = {name: [one[name]["steps_per_second"] for one in rounds] for name in VARIANTS}
    ratios = {
        name: statistics.median(own / plain for own, plain in zip(rates[name], rates[BASELINE], strict=True))
        for name in VARIANTS
    }
    losses = {name: rounds[0][name]["losses"] for name in VARIANTS}
    print(f"On {device}. The target, for a GPU, is a ratio of {TARGET}.\n")
    speeds = [[name, ", ".join(f"{r:.2f}" for r in rates[name]), f"{ratios[name]:.2f}"] for name in VARIANTS]
    print(table(["variant", "steps/s in each round", "ratio"], speeds))
    span = max(1, steps // 8)
    curve = [
        [f"{first + 1} to {min(first + span, steps)}"]
        + [f"{statistics.fmean(losses[name][first : first + span]):.3f}" for name in VARIANTS]
        for first in range(0, steps, span)
    ]
    print(table(["mean loss of steps", *VARIANTS], curve))
    return {"device": device, "steps_per_second": rates, "ratios": ratios, "losses": losses}


def main() -> None:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="1.1B" if has_gpu else "tiny")
    parser.add_argument("--steps", type=int, default=96 if has_gpu else 400)
    parser.add_argument("--rounds", type=int, default=2 if has_gpu else 1)
    parser.add_argument("--json", type=Path, help="also write the rates and every step's loss here")
    arguments = parser.parse_args()
    if arguments.steps <= UNTIMED or arguments.steps % INTERVAL or arguments.rounds < 1:
        parser.error(f"--steps must be a multiple of {INTERVAL} above {UNTIMED}, and --rounds at least 1")

    rounds: list[dict] = [{} for _ in range(arguments.rounds)]
    for one, (name, zenflow) in itertools.product(rounds, VARIANTS.items()):
        one[name] = train(zenflow, SIZES[arguments.size], arguments.steps)
        gc.collect()
    if rounds[0][BASELINE]["rank"] == 0:
        results = report(rounds, arguments.steps, torch.cuda.get_device_name() if has_gpu else "a CPU")
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
