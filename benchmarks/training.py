"""One workload through Lockstep and its peers, each in fresh processes, interleaved and repeated.

    python benchmarks/training.py                      # the GPU preset if there is a GPU, else two CPU ranks
    torchrun --nproc-per-node 8 benchmarks/training.py --preset gpu

It writes results.json and results.png to --output, and fails if a contender fails or the losses disagree.
"""

import argparse
import contextlib
import dataclasses
import importlib
import json
import logging
import multiprocessing
import os
import platform
import re
import shutil
import statistics
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from contenders import Lockstep, line_up
from rich.console import Console
from rich.table import Table
from workload import PRESETS, Workload

import lockstep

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


def peak_memory(device: str, *, reset: bool = False) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def in_fresh_processes(turn: int, ranks: int, *arguments: Any) -> dict[str, Any]:
    if "RANK" not in os.environ:
        return lockstep.launch(measure, ranks, *arguments)[0]
    # Under torchrun each rank starts a child, and the children meet on a port of their own.
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    os.environ["MASTER_PORT"] = str(
        int(os.environ.setdefault("FIRST_PORT", os.environ["MASTER_PORT"])) + 1 + turn
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def summarise(runs: dict[tuple[str, str], list[dict[str, Any]]]) -> list[dict[str, Any]]:
    rows = []
    for (backend, name), rounds in runs.items():
        medians = [statistics.median(run["rates"]) for run in rounds]
        row = {"backend": backend, "name": name, "tokens_per_second": statistics.median(medians)}
        row |= {"lowest": min(medians), "highest": max(medians), "losses": rounds[0]["losses"]}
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


def show(rows: list[dict[str, Any]]) -> None:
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
    Console(width=170).print(table)


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    rates = [row["tokens_per_second"] for row in rows]
    spread = [[abs(row[end] - row["tokens_per_second"]) for row in rows] for end in ("lowest", "highest")]
    colours = ["tab:blue" if row["name"].startswith("Lockstep") else "silver" for row in rows]
    axes.barh([f"{row['backend']}: {row['name']}" for row in rows], rates, xerr=spread, color=colours)
    axes.invert_yaxis()
    axes.set_xlabel("tokens/s (median, with the slowest and fastest round)")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--preset", choices=PRESETS, default="gpu" if torch.cuda.device_count() else "cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a regular expression for 'backend contender'")
    parser.add_argument("--compiled", action=argparse.BooleanOptionalAction, help="default: on a GPU")
    parser.add_argument("--updates", type=int, help="timed updates in each round")
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"), help="shared by all machines")
    arguments = parser.parse_args()
    workload = PRESETS[arguments.preset]
    workload = dataclasses.replace(workload, timed_updates=arguments.updates or workload.timed_updates)
    compiled = workload.device == "cuda" if arguments.compiled is None else arguments.compiled
    keys = [key for key in line_up(compiled=compiled) if re.search(arguments.only, " ".join(key))]
    if workload.device == "cpu":
        # Forked ranks then start with their imports done, and start-up time is the set-up alone.
        os.environ["DS_ACCELERATOR"] = "cpu"
        for name in ("accelerate", "deepspeed", "lightning.fabric", "lockstep.strategies.registry"):
            with contextlib.suppress(ImportError):
                importlib.import_module(name)

    is_first = os.environ.get("RANK", "0") == "0"
    scratch = arguments.output / "checkpoints"
    runs: dict[tuple[str, str], list[dict[str, Any]]] = {}
    failures = {}
    turns = [(number, key) for number in range(arguments.rounds) for key in keys[:: -1 if number % 2 else 1]]
    for turn, (number, key) in enumerate(turns):
        if is_first:
            print(f"Round {number + 1} of {arguments.rounds}: {' '.join(key)}", file=sys.stderr, flush=True)
        try:
            run = in_fresh_processes(turn, workload.ranks, key, workload, f"{scratch}/{turn}", number == 0)
            runs.setdefault(key, []).append(run)
        except Exception as error:
            failures[" ".join(key)] = f"{type(error).__name__}: {error}"
        if is_first:
            shutil.rmtree(scratch / str(turn), ignore_errors=True)
    if not is_first:
        return

    rows = summarise(runs)
    failures |= dict.fromkeys(
        disagreeing(rows, workload) if rows else [], "its losses differ from the others'"
    )
    hardware = (
        torch.cuda.get_device_name()
        if workload.device == "cuda"
        else f"{os.cpu_count()} {platform.machine()} cores"
    )
    record = {
        "hardware": hardware,
        "workload": dataclasses.asdict(workload),
        "rows": rows,
        "failures": failures,
    }
    record["versions"] = {
        name: version(name) for name in ("torch", "accelerate", "deepspeed", "transformers")
    }
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "results.json").write_text(json.dumps(record, indent=2))
    show(rows)
    plot(rows, arguments.output / "results.png")
    if failures:
        sys.exit("\n".join(f"{name}: {reason}" for name, reason in failures.items()))


if __name__ == "__main__":
    main()
