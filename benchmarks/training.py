"""One workload through Lockstep and its peers, each in fresh processes, interleaved and repeated.

    python benchmarks/training.py                      # the GPU preset if there is a GPU, else two CPU ranks
    python benchmarks/training.py --headline           # only what the targets compare, in a few minutes
    torchrun --nproc-per-node 8 benchmarks/training.py --preset gpu

It rewrites results.json and results.txt in --output after each contender, so a run that is cut off still
reports. At the end it draws results.png, and fails if a contender failed or the losses disagree.
"""

import argparse
import dataclasses
import json
import logging
import os
import platform
import re
import shutil
import statistics
import sys
import time
import traceback
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from contenders import HEADLINE, Lockstep, line_up
from processes import fresh_processes
from rich.console import Console
from rich.table import Table
from workload import PRESETS, Workload

# How far a contender's loss may be from the median of all, as a fraction of how far the loss fell.
LOSS_AGREEMENT = {False: 0.002, True: 0.05}
TIMES = ("start_up", "stall", "save", "load")


def measure(key: tuple[str, str], workload: Workload, folder: str, checkpoints: bool) -> dict[str, Any]:
    """What one rank of one contender runs."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    def now() -> float:
        if workload.device == "cuda":
            torch.cuda.synchronize()
        if dist.is_initialized():
            dist.barrier()
        return time.perf_counter()

    memory_before, started = peak_memory("cpu", reset=True), time.perf_counter()
    contender = line_up(compiled=True)[key](workload)
    updates = range(workload.warm_up_updates + workload.timed_updates)
    windows = [workload.window(update, dist.get_rank(), contender.device) for update in updates]
    if isinstance(contender, Lockstep):
        contender.read_from(windows)
    losses, moments = [], []
    for window in windows:
        losses.append(contender.update(window))
        moments.append(now())
    mean_losses = torch.tensor([float(loss) for loss in losses], device=contender.device)
    dist.all_reduce(mean_losses)
    tokens = workload.accumulation * workload.batch_size * workload.length * dist.get_world_size()
    result = {
        "rates": [tokens / (moments[n] - moments[n - 1]) for n in updates[workload.warm_up_updates :]],
        "losses": (mean_losses / dist.get_world_size()).tolist(),
        "peak_bytes": peak_memory(workload.device) - (memory_before if workload.device == "cpu" else 0),
        "start_up": moments[0] - started,
        "hardware": describe_hardware(workload),
    }
    if checkpoints:
        # The second save is timed: a run saves many times, and buffers are set up by the first.
        for attempt in ("first", "second"):
            before = now()
            finish = contender.start_save(f"{folder}/{attempt}")
            result["stall"] = time.perf_counter() - before
            finish()
            saved = now()
        contender.load(f"{folder}/second")
        result |= {"save": saved - before, "load": now() - saved}
    return result


def describe_hardware(workload: Workload) -> str:
    if workload.device == "cuda":
        return torch.cuda.get_device_name()
    return f"{os.cpu_count()} {platform.machine()} cores"


def peak_memory(device: str, *, reset: bool = False) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def summarise(runs: dict[tuple[str, str], list[dict[str, Any]]]) -> list[dict[str, Any]]:
    rows = []
    for (backend, name), rounds in runs.items():
        medians = [statistics.median(run["rates"]) for run in rounds]
        row = {"backend": backend, "name": name, "tokens_per_second": statistics.median(medians)}
        # The spread is that of the rounds, or of the updates while there is only one.
        spread = medians if len(rounds) > 1 else rounds[0]["rates"]
        row |= {"rounds": len(rounds), "lowest": min(spread), "highest": max(spread)}
        row["losses"] = rounds[0]["losses"]
        for field in ("peak_bytes", *TIMES):
            values = [run[field] for run in rounds if field in run]
            row[field] = statistics.median(values) if values else None
        rows.append(row)
    by_key = {(row["backend"], row["name"]): row for row in rows}
    for row in rows:
        ours = by_key.get((row["backend"], "Lockstep, compiled" if "compiled" in row["name"] else "Lockstep"))
        row["lockstep_over_this"] = ours and ours["tokens_per_second"] / row["tokens_per_second"]
    return rows


def disagreeing(rows: list[dict[str, Any]], workload: Workload) -> list[str]:
    usual = [statistics.median(losses) for losses in zip(*(row["losses"] for row in rows), strict=True)]
    allowed = LOSS_AGREEMENT[workload.bf16] * abs(usual[0] - usual[-1])
    for row in rows:
        row["loss_difference"] = max(abs(a - b) for a, b in zip(row["losses"], usual, strict=True))
    return [f"{row['backend']} {row['name']}" for row in rows if not row["loss_difference"] <= allowed]


def tabulate(rows: list[dict[str, Any]]) -> Table:
    headings = [
        "tokens/s",
        "spread",
        "Lockstep / this",
        "peak GiB",
        *(f"{t.replace('_', '-')} s" for t in TIMES),
    ]
    table = Table("backend", "contender", *headings, "loss difference")
    for row in rows:
        figures = [row["lockstep_over_this"], row["peak_bytes"] / 2**30, *(row[field] for field in TIMES)]
        table.add_row(
            row["backend"],
            row["name"],
            f"{row['tokens_per_second']:,.0f}",
            f"{(row['highest'] - row['lowest']) / row['tokens_per_second']:.0%}",
            *("" if figure is None else f"{figure:.2f}" for figure in figures),
            f"{row['loss_difference']:.0e}",
        )
    return table


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    rates = [row["tokens_per_second"] for row in rows]
    spread = [[abs(row[end] - row["tokens_per_second"]) for row in rows] for end in ("lowest", "highest")]
    colours = ["tab:blue" if row["name"].startswith("Lockstep") else "silver" for row in rows]
    axes.barh([f"{row['backend']}: {row['name']}" for row in rows], rates, xerr=spread, color=colours)
    axes.invert_yaxis()
    axes.set_xlabel("tokens/s (median, with the spread)")
    figure.savefig(path, dpi=120)


def report(
    runs: dict[tuple[str, str], list[dict[str, Any]]],
    failures: dict[str, str],
    workload: Workload,
    output: Path,
) -> dict[str, Any]:
    """Write what has been measured so far."""
    rows = summarise(runs)
    differing = dict.fromkeys(
        disagreeing(rows, workload) if rows else [], "its losses differ from the others'"
    )
    record = {
        "hardware": next((rounds[0]["hardware"] for rounds in runs.values()), None),
        "workload": dataclasses.asdict(workload),
        "versions": {name: version(name) for name in ("torch", "accelerate", "deepspeed", "transformers")},
        "rows": rows,
        "failures": failures | differing,
    }
    output.mkdir(parents=True, exist_ok=True)
    (output / "results.json").write_text(json.dumps(record, indent=2))
    with (output / "results.txt").open("w", encoding="utf-8") as file:
        Console(file=file, width=170).print(tabulate(rows))
    return record


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--preset", choices=PRESETS, default="gpu" if torch.cuda.device_count() else "cpu")
    parser.add_argument("--headline", action="store_true", help="fewer contenders, and no checkpoints")
    parser.add_argument("--rounds", type=int, help="default: 3, or 1 with --headline")
    parser.add_argument("--only", default="", help="a regular expression for 'backend contender'")
    parser.add_argument(
        "--compiled", action=argparse.BooleanOptionalAction, help="default: with the gpu preset"
    )
    parser.add_argument("--updates", type=int, help="timed updates in each round")
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"), help="shared by all machines")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    workload = PRESETS[arguments.preset]
    workload = dataclasses.replace(workload, timed_updates=arguments.updates or workload.timed_updates)
    compiled = arguments.preset == "gpu" if arguments.compiled is None else arguments.compiled
    field = line_up(compiled=compiled)
    keys = [key for key in HEADLINE if key in field] if arguments.headline else list(field)
    if not (keys := [key for key in keys if re.search(arguments.only, " ".join(key))]):
        sys.exit(f"No contender matches --only {arguments.only!r}.")
    rounds = arguments.rounds or (1 if arguments.headline else 3)

    is_first = os.environ.get("RANK", "0") == "0"
    scratch = arguments.output / "checkpoints"
    runs: dict[tuple[str, str], list[dict[str, Any]]] = {}
    failures: dict[str, str] = {}
    for number in range(rounds):
        saves = number == 0 and not arguments.headline
        for key, run_fresh in zip(
            keys[:: -1 if number % 2 else 1], fresh_processes(len(keys), workload), strict=True
        ):
            if is_first:
                print(f"Round {number + 1} of {rounds}: {' '.join(key)}", file=sys.stderr, flush=True)
            folder = scratch / f"{keys.index(key)}"
            try:
                run = run_fresh(measure, key, workload, str(folder), saves)
                runs.setdefault(key, []).append(run)
            except Exception as error:
                traceback.print_exc()
                failures[" ".join(key)] = f"{type(error).__name__}: {error}"
            if is_first:
                shutil.rmtree(folder, ignore_errors=True)
                record = report(runs, failures, workload, arguments.output)
    if not is_first:
        return
    Console(width=170).print(tabulate(record["rows"]))
    plot(record["rows"], arguments.output / "results.png")
    if record["failures"]:
        sys.exit("\n".join(f"{name}: {reason}" for name, reason in record["failures"].items()))


if __name__ == "__main__":
    main()
