"""One workload through Lockstep and its peers, each in fresh processes, interleaved and repeated.

On several GPUs, run `torchrun --nproc-per-node 8 -m benchmarks training`.

It rewrites results.json and results.txt in `--output` after each contender, so a run that is cut off still
reports. At the end it draws results.png, and fails if a contender failed or the losses disagree.
"""

import dataclasses
import functools
import re
import shutil
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import torch.distributed as dist
import typer

from benchmarks.common.memory import resident_peak
from benchmarks.common.options import BACKENDS, Tiny
from benchmarks.common.peers import Accelerate, Contender, DeepSpeed, Fabric, Lockstep, PyTorch
from benchmarks.common.processes import fresh_processes, is_first_rank, silence_libraries
from benchmarks.common.reports import describe_hardware, plot_bars, print_table, write_json
from benchmarks.common.timing import in_rounds, now
from benchmarks.common.workloads import LLAMA_1B, LLAMA_4M, WARM_UP_UPDATES, LanguageModel

# Each preset's workload, and its timed updates.
PRESETS = {"gpu": (LLAMA_1B, 6), "cpu": (LLAMA_4M, 12)}
# How far a contender's loss may be from the median of all, as a fraction of how far the loss fell.
LOSS_AGREEMENT = {"no": 0.002, "bf16": 0.05}
TIMES = ("start_up", "stall", "save", "load")
# Rivals stand next to each other, since a run that is cut off loses the last ones.
HEADLINE = [
    *(
        f"{b} {name}"
        for b in ("ddp", "fsdp", "zero3", "zero2", "zero1")
        for name in ("Lockstep", "Accelerate")
    ),
    *(
        f"{backend} {name}, compiled"
        for backend in ("fsdp", "ddp")
        for name in ("Lockstep", "PyTorch by hand", "Accelerate, best settings")
    ),
]

Builder = Callable[[LanguageModel], Contender]
Row = dict[str, Any]


def line_up(*, compiled: bool) -> dict[str, Builder]:
    """Each contender by its backend and name."""
    entries: dict[str, Builder] = {}

    def enter(backend: str, name: str, kind: Any, **settings: bool) -> None:
        entries[f"{backend} {name}"] = functools.partial(kind, backend=backend, **settings)

    for backend in BACKENDS:
        enter(backend, "Lockstep", Lockstep)
        enter(backend, "Accelerate", Accelerate)
        if backend.startswith("zero"):
            enter(backend, "DeepSpeed by hand", DeepSpeed)
            continue
        enter(backend, "Accelerate, best settings", Accelerate, best=True)
        enter(backend, "PyTorch by hand", PyTorch)
        if backend == "ddp":
            enter(backend, "Fabric", Fabric)
        if compiled:
            enter(backend, "Lockstep, compiled", Lockstep, compile=True, fused_loss=True)
            enter(backend, "Accelerate, best settings, compiled", Accelerate, best=True, compile=True)
            enter(backend, "PyTorch by hand, compiled", PyTorch, compile=True)
    return entries


def measure(build: Builder, workload: LanguageModel, updates: int, folder: Path | None) -> Row:
    """What one rank of one contender runs. With a `folder`, it also saves and loads."""
    silence_libraries()
    resident, started = resident_peak(reset=True), time.perf_counter()
    contender = build(workload)
    losses, moments = [], []
    for window in contender.windows(WARM_UP_UPDATES + updates):
        losses.append(contender.update(window))
        moments.append(now())
    mean_losses = torch.tensor([float(loss) for loss in losses], device=contender.device)
    dist.all_reduce(mean_losses)
    tokens = workload.accumulation * workload.batch_size * workload.length * dist.get_world_size()
    on_gpu = workload.device == "cuda"
    result = {
        "rates": [tokens / (moments[n] - moments[n - 1]) for n in range(WARM_UP_UPDATES, len(moments))],
        "losses": (mean_losses / dist.get_world_size()).tolist(),
        "peak_bytes": torch.cuda.max_memory_allocated() if on_gpu else resident_peak() - resident,
        "start_up": moments[0] - started,
        "hardware": describe_hardware(workload.device),
        "ranks": dist.get_world_size(),
    }
    if folder:
        # The second save is timed: a run saves many times, and buffers are set up by the first.
        for attempt in ("first", "second"):
            before = now()
            finish = contender.start_save(folder / attempt)
            result["stall"] = time.perf_counter() - before
            finish()
            saved = now()
        contender.load(folder / "second")
        result |= {"save": saved - before, "load": now() - saved}
    return result


def summarize(runs: dict[str, list[Row]]) -> dict[str, Row]:
    rows = {}
    for key, rounds in runs.items():
        backend, name = key.split(" ", 1)
        medians = [statistics.median(run["rates"]) for run in rounds]
        rows[key] = row = {"backend": backend, "name": name, "tokens_per_second": statistics.median(medians)}
        # The spread is that of the rounds, or of the updates while there is only one.
        spread = medians if len(rounds) > 1 else rounds[0]["rates"]
        row |= {"rounds": len(rounds), "lowest": min(spread), "highest": max(spread)}
        row["losses"] = rounds[0]["losses"]
        for field in ("peak_bytes", *TIMES):
            values = [run[field] for run in rounds if field in run]
            row[field] = statistics.median(values) if values else None
    usual = [statistics.median(each) for each in zip(*(row["losses"] for row in rows.values()), strict=True)]
    for key, row in rows.items():
        ours = rows.get(f"{row['backend']} Lockstep{', compiled' if 'compiled' in key else ''}")
        row["lockstep_over_this"] = ours and ours["tokens_per_second"] / row["tokens_per_second"]
        row["loss_difference"] = max(abs(a - b) for a, b in zip(row["losses"], usual, strict=True))
        row["loss_fall"] = abs(usual[0] - usual[-1])
    return rows


def report(
    runs: dict[str, list[Row]], failures: dict[str, str], workload: LanguageModel, output: Path
) -> Row:
    """Write what has been measured so far."""
    rows, allowed = summarize(runs), LOSS_AGREEMENT[workload.mixed_precision]
    differing = [key for key, row in rows.items() if not row["loss_difference"] <= allowed * row["loss_fall"]]
    first = next((rounds[0] for rounds in runs.values()), {})
    record = {
        "hardware": first.get("hardware"),
        "ranks": first.get("ranks"),
        "workload": dataclasses.asdict(workload),
        "versions": {name: version(name) for name in ("torch", "accelerate", "deepspeed", "transformers")},
        "rows": list(rows.values()),
        "failures": failures | dict.fromkeys(differing, "its losses differ from the others'"),
    }
    output.mkdir(parents=True, exist_ok=True)
    write_json(output / "results.json", record)
    headings = ["backend", "contender", "tokens/s", "spread", "Lockstep / this", "peak GiB"]
    headings += [*(f"{name.replace('_', '-')} s" for name in TIMES), "loss difference"]
    with (output / "results.txt").open("w", encoding="utf-8") as file:
        print_table(headings, map(cells, rows.values()), file)
    return record


def cells(row: Row) -> list[Any]:
    rate = row["tokens_per_second"]
    speed = [f"{rate:,.0f}", f"{(row['highest'] - row['lowest']) / rate:.0%}", row["lockstep_over_this"]]
    costs = [row["peak_bytes"] / 2**30, *(row[name] for name in TIMES)]
    return [row["backend"], row["name"], *speed, *costs, f"{row['loss_difference']:.0e}"]


def plot(rows: list[Row], path: Path) -> None:
    rates = {f"{row['backend']}: {row['name']}": row["tokens_per_second"] for row in rows}
    spread = [[abs(row[end] - row["tokens_per_second"]) for row in rows] for end in ("lowest", "highest")]
    plot_bars(path, rates, "tokens/s (median, with the spread)", "{:,.0f}", spread)


def main(
    preset: Annotated[
        Literal["gpu", "cpu"] | None, typer.Option(help="Default: gpu, if there is one.")
    ] = None,
    headline: Annotated[bool, typer.Option("--headline", help="Fewer contenders, and no saves.")] = False,
    rounds: Annotated[int | None, typer.Option(min=1, help="Default: 3, or 1 with `--headline`.")] = None,
    only: Annotated[str, typer.Option(help="A regular expression for 'backend contender'.")] = "",
    compiled: Annotated[bool | None, typer.Option(help="Default: with the gpu preset.")] = None,
    updates: Annotated[int | None, typer.Option(min=1, help="Timed updates in each round.")] = None,
    output: Annotated[Path, typer.Option(help="A folder that all machines share.")] = Path("build/benchmark"),
    tiny: Tiny = False,
) -> None:
    workload, usual_updates = PRESETS[preset or ("gpu" if torch.cuda.device_count() else "cpu")]
    workload = workload.shrink() if tiny else workload
    field = line_up(compiled=workload == LLAMA_1B if compiled is None else compiled)
    keys = [key for key in (HEADLINE if headline else field) if key in field and re.search(only, key)]
    if not keys:
        raise typer.BadParameter(f"No contender matches --only {only!r}.")
    rounds = rounds or (1 if headline else 3)

    runs: dict[str, list[Row]] = {}
    failures: dict[str, str] = {}
    processes = fresh_processes(rounds * len(keys), workload.device)
    for (number, key), run_fresh in zip(in_rounds(keys, rounds, alternates=True), processes, strict=True):
        folder = output / "checkpoints" / str(keys.index(key))
        saves = number == 0 and not headline
        try:
            run = run_fresh(
                measure, field[key], workload, updates or usual_updates, folder if saves else None
            )
            runs.setdefault(key, []).append(run)
        except Exception as error:
            traceback.print_exc()
            failures[key] = f"{type(error).__name__}: {error}"
        if is_first_rank():
            shutil.rmtree(folder, ignore_errors=True)
            record = report(runs, failures, workload, output)
    if is_first_rank():
        print((output / "results.txt").read_text("utf-8"))
        if runs:
            plot(record["rows"], output / "results.png")
        if record["failures"]:
            sys.exit("\n".join(f"{key}: {reason}" for key, reason in record["failures"].items()))
