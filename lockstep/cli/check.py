"""`lockstep check`."""

import dataclasses
import math
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.markup import escape
from rich.table import Table

from lockstep.cli.reports import print_json
from lockstep.config import load_config
from lockstep.config.parallel_sizes import ParallelSizes
from lockstep.errors import ConfigError, printable

if TYPE_CHECKING:
    from lockstep.check.compare import CheckReport, Differences

COLOURS = {"match": "green", "expected": "yellow", "mismatch": "red", "failed": "red"}


def check(
    target: Annotated[str, typer.Argument(help="A function that builds the job, as my_job.py:build.")],
    backends: Annotated[
        list[str] | None,
        typer.Option(
            "--backends", "--backend", "-b", help="Names, with commas. Default: all that are installed."
        ),
    ] = None,
    ranks: Annotated[
        list[str] | None,
        typer.Option(
            "--ranks",
            "--world-sizes",
            "-n",
            help="World sizes, with commas. Default: 2, or the fewest that fit.",
        ),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Updates in each run.")] = 3,
    mixed_precision: Annotated[str, typer.Option(help="no, bf16, fp16 or fp8.")] = "no",
    tensor_parallel_size: Annotated[int, typer.Option(min=1, help="Ranks that split each layer.")] = 1,
    expert_parallel_size: Annotated[int, typer.Option(min=1, help="Ranks that spread the experts.")] = 1,
    pipeline_parallel_size: Annotated[int, typer.Option(min=1, help="Stages of a pipeline.")] = 1,
    device: Annotated[str, typer.Option(help="cpu, or cuda with a GPU for each rank.")] = "cpu",
    keep_dropout: Annotated[bool, typer.Option("--keep-dropout", help="Don't turn dropout off.")] = False,
    timeout: Annotated[float, typer.Option(help="Seconds that a rank waits for the others.")] = 300,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Run a few updates of your own job on several backends, beside plain PyTorch.

    The function returns a dict of "model", "data" (a DataLoader or other batches) and "loss" (a function of
    model and batch), and optionally "optimizer", "weight", "max_grad_norm", "tp_plan" and "blocks_per_stage".
    Exits with 1 on a mismatch.
    """
    from lockstep.check import compare
    from lockstep.check.runs import Setup

    split = ParallelSizes(1, tensor_parallel_size, expert_parallel_size, pipeline_parallel_size)
    options = {"mixed_precision": mixed_precision, "timeout": timeout, **split.in_use()}
    sizes = _world_sizes(ranks, default=max(2, math.prod(split)))
    widest = max(map(split.data_parallel_size, sizes))
    layouts = []
    for name in _split(backends) or _installed_backends(with_local=not split.splits_models):
        is_local = load_config(name, device=device, **options).backend == "local"
        layouts += [(name, size) for size in ([1] if is_local else sizes)]
    setup = Setup(
        target=target,
        steps=steps,
        window=2 * widest * split.pipeline,
        device=device,
        keep_dropout=keep_dropout,
        options=options,
    )
    # No spinner: its thread would be running while ranks are forked.
    progress = Console(stderr=True, style="dim", quiet=as_json)
    report = compare.check(setup, layouts, lambda what: progress.print(f"Running {what}"))
    if as_json:
        print_json(report)
    else:
        _show(report)
    raise typer.Exit(0 if report.passed else 1)


def _split(values: list[str] | None) -> list[str]:
    return [word for value in values or [] for word in value.replace(",", " ").split()]


def _world_sizes(values: list[str] | None, default: int) -> list[int]:
    words = _split(values) or [str(default)]
    if not all(word.isdecimal() and int(word) > 0 for word in words):
        raise ConfigError(f"--ranks takes numbers from 1 up, as in --ranks 1,2,3, not {','.join(words)}.")
    return [int(word) for word in words]


def _installed_backends(*, with_local: bool) -> list[str]:
    from importlib.util import find_spec

    names = ["local", "ddp", "fsdp"] if with_local else ["ddp", "fsdp"]
    if find_spec("deepspeed"):
        return [*names, "zero1", "zero2", "zero3"]
    Console(stderr=True).print("DeepSpeed is not installed, so the ZeRO stages are left out.")
    return names


def _cells(differences: "Differences | None") -> list[str]:
    values = dataclasses.astuple(differences) if differences else [math.nan] * 3
    return ["" if math.isnan(value) else f"{value:.1e}" for value in values]


def _show(report: "CheckReport") -> None:
    console = Console()
    table = Table("backend", "ranks", "loss", "grad norm", "weights", "verdict")
    table.title = "Largest difference from plain PyTorch"
    table.add_row("rounding floor", "", *_cells(report.floor), "", end_section=True)
    for row in report.rows:
        verdict = f"[{COLOURS[row.verdict]}]{row.verdict}"
        table.add_row(escape(row.backend), str(row.ranks), *_cells(row.differences), verdict)
    console.print(table)
    for row in report.rows:
        if row.detail:
            what = "failed" if row.verdict == "failed" else "first parameter that diverges"
            console.print(
                f"{row.backend} on {row.ranks}: {what}: {printable(row.detail)}", markup=False, soft_wrap=True
            )
    for explanation in report.explanations:
        console.print(explanation, markup=False, soft_wrap=True)
