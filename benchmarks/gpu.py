"""Lockstep's targets on one GPU: a dense Llama beside tuned peers, fp8 beside bf16, and small batches.

With `--counts` it times nothing. It runs small models of the same depth and proportions, also on the simulated device,
and counts what decides a GPU's speed. It fails if a contender fails or the losses disagree.
"""

import dataclasses
import functools
import importlib.util
import os
import statistics
import sys
import traceback
from collections.abc import Iterator
from typing import Annotated, Any

import torch
import typer

import lockstep
from benchmarks.common.options import Json, Rounds, Tiny, commas
from benchmarks.common.peers import Accelerate, Contender, Lockstep, PyTorch
from benchmarks.common.processes import fresh_processes
from benchmarks.common.reports import print_table, write_json
from benchmarks.common.small_batches import Bert, LockstepOnBatches, Lora, ResNet
from benchmarks.common.timing import in_rounds
from benchmarks.common.workloads import LLAMA_1B, LanguageModel
from benchmarks.training import LOSS_AGREEMENT, Row, measure

# Dense bf16, from NVIDIA's data sheets. The first name that a device's name contains counts.
PEAK_FLOPS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}
WIDE = LLAMA_1B.replace(width=4096, mlp_width=14336, layers=8, key_value_heads=8, accumulation=4)
OURS = "Lockstep"


def with_liger(kind: Any, workload: LanguageModel, **settings: Any) -> Contender:
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()
    return kind(workload, **settings)


def in_fp8(backend: str, **options: Any) -> Any:
    return lockstep.create_strategy(backend, **options | {"mixed_precision": "fp8"})


@dataclasses.dataclass(frozen=True)
class Target:
    workload: Any
    # The one that is judged is named `OURS`. It must be `ratio` times as fast as the fastest of the `peers`.
    ratio: float
    ours: Any
    peers: dict[str, Any]
    # Shown beside them.
    others: dict[str, Any] = dataclasses.field(default_factory=dict)
    updates: int = 6


def small_batches(workload: Any) -> Target:
    accelerate = functools.partial(Accelerate, backend="ddp")
    fused = {"Accelerate, fused AdamW": functools.partial(accelerate, best=True)}
    ours = functools.partial(LockstepOnBatches, backend="ddp")
    return Target(workload, 1.0, ours, {"Accelerate": accelerate}, fused, updates=20)


TUNED = functools.partial(Lockstep, backend="ddp", compile=True, fused_loss=True)
TARGETS = {
    "dense": Target(
        LLAMA_1B,
        1.2,
        TUNED,
        {
            "PyTorch by hand": functools.partial(PyTorch, backend="fsdp", compile=True),
            "Accelerate, tuned": functools.partial(Accelerate, backend="fsdp", best=True, compile=True),
            "Accelerate, Liger": functools.partial(with_liger, Accelerate, backend="fsdp", best=True),
        },
        {"Lockstep, fsdp": functools.partial(TUNED, backend="fsdp")},
    ),
    "fp8": Target(WIDE, 1.2, functools.partial(TUNED, create=in_fp8), {"Lockstep, bf16": TUNED}),
    "bert": small_batches(Bert()),
    "resnet": small_batches(ResNet()),
    "lora": small_batches(Lora()),
}


def flops_for_each_token(workload: LanguageModel) -> int:
    """Six for each weight of a product, and causal attention's half of the scores."""
    config = workload.config()
    attention = 2 * workload.width * (workload.width + config.num_key_value_heads * config.head_dim)
    block = attention + 3 * workload.width * config.intermediate_size + workload.length * workload.width
    return 6 * (workload.layers * block + workload.vocabulary * workload.width)


def scaled_down(workload: Any) -> Any:
    """Weights and activations shrink alike, so that the ratios of bytes stay."""
    if not isinstance(workload, LanguageModel):
        return workload.shrink()
    factor = workload.width // 64
    sizes = {name: getattr(workload, name) // factor for name in ("width", "vocabulary", "length")}
    return workload.replace(**sizes, mlp_width=workload.config().intermediate_size // factor)


def contenders(target: Target, *, has_kernels: bool) -> dict[str, Any]:
    field = {OURS: target.ours, **target.peers, **target.others}
    if has_kernels and importlib.util.find_spec("liger_kernel"):
        return field
    if left_out := [name for name in field if "Liger" in name]:
        print(f"Left out, since it needs a GPU and liger-kernel: {left_out[0]}", file=sys.stderr)
    return {name: build for name, build in field.items() if name not in left_out}


def differing(losses: dict[str, list[float]], precision: str) -> dict[str, str]:
    ours = losses.get(OURS)
    allowed = ours and LOSS_AGREEMENT[precision] * (max(ours) - min(ours))
    return {
        name: f"its losses, {theirs}, differ from Lockstep's, {ours}"
        for name, theirs in losses.items()
        if ours and not max(abs(a - b) for a, b in zip(ours, theirs, strict=True)) <= allowed
    }


def time_target(target: Target, rounds: int, tiny: bool) -> tuple[dict[str, Row], dict[str, str]]:
    workload = target.workload.shrink().replace(device="cpu", layers=2) if tiny else target.workload
    field = contenders(target, has_kernels=not tiny)
    runs: dict[str, list[Row]] = {}
    failures = {}
    processes = fresh_processes(rounds * len(field), workload.device)
    for (_, name), run_fresh in zip(in_rounds(field, rounds, alternates=True), processes, strict=True):
        try:
            run = run_fresh(measure, field[name], workload, 2 if tiny else target.updates, None)
            runs.setdefault(name, []).append(run)
        except Exception as error:
            traceback.print_exc()
            failures[name] = f"{type(error).__name__}: {error}"
    rows = {
        name: each[0] | {"rate": statistics.median(statistics.median(run["rates"]) for run in each)}
        for name, each in runs.items()
    }
    losses = {name: row["losses"] for name, row in rows.items()}
    return rows, failures | differing(losses, workload.mixed_precision)


def speed_cells(target: Target, rows: dict[str, Row]) -> Iterator[list[Any]]:
    fastest = max((rows[name]["rate"] for name in target.peers if name in rows), default=None)
    for name, row in rows.items():
        peak = next((flops for device, flops in PEAK_FLOPS.items() if device in row["hardware"]), None)
        is_known = peak and isinstance(target.workload, LanguageModel)
        share = (
            row["rate"] / row["ranks"] * flops_for_each_token(target.workload) / peak if is_known else None
        )
        wanted = target.ratio if name == OURS else None
        speed = [f"{row['rate']:,.0f}", fastest and row["rate"] / fastest, wanted, share and f"{share:.0%}"]
        yield [name, *speed, row["peak_bytes"] / 2**30]


def count_target(target: Target) -> tuple[dict[str, Row], dict[str, str]]:
    from benchmarks.common.device_counts import count_update
    from tests.support.gpu_ranks import launch_on_gpus

    workload = scaled_down(target.workload)
    rows = {
        name: launch_on_gpus(functools.partial(count_update, build, workload), 1)[0]
        for name, build in contenders(target, has_kernels=False).items()
    }
    return rows, differing({name: row["losses"] for name, row in rows.items()}, workload.mixed_precision)


def count_cells(_: Target, rows: dict[str, Row]) -> Iterator[list[Any]]:
    for name, row in rows.items():
        yield [
            name,
            row["waits"],
            row["operators"],
            row["bytes"] / 1e6,
            row["calls"],
            row["graphs"],
            row["again"],
        ]


def main(
    targets: Annotated[Any, commas("Which to measure.", choices=TARGETS)] = tuple(TARGETS),
    counts: Annotated[bool, typer.Option("--counts", help="Count, and don't time.")] = False,
    rounds: Rounds = 1,
    json: Json = None,
    tiny: Tiny = False,
) -> None:
    if not (counts or tiny or torch.cuda.device_count()):
        raise typer.BadParameter("There is no GPU. Pass --counts, or --tiny for a rehearsal on the CPU.")
    if counts or tiny:
        os.environ["LOCKSTEP_EMULATE_FP8"] = "1"
    if counts:
        from tests.support import gpus

        gpus.hide()
    headings = ["waits", "operators", "MB moved", "Python calls", "graphs", "recompilations"]
    if not counts:
        headings = ["tokens or images/s", "over the fastest peer", "target", "of the peak", "peak GiB"]
    record, failures = {}, []
    for name in targets:
        target = TARGETS[name]
        record[name], failed = count_target(target) if counts else time_target(target, rounds, tiny)
        failures += [f"{name}, {contender}: {reason}" for contender, reason in failed.items()]
        cells = (count_cells if counts else speed_cells)(target, record[name])
        print_table(["row", "contender", *headings], ([name, *each] for each in cells))
        write_json(json, record)
    if failures:
        sys.exit("\n".join(failures))
