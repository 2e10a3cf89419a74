"""`lockstep selftest`."""

import contextlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from lockstep.cli.reports import print_json
from lockstep.config import detect_launcher
from lockstep.environment import changed_environment
from lockstep.errors import ConfigError, printable

if TYPE_CHECKING:
    from lockstep.selftest.checks import Report

PLACEMENT = ("ACCELERATE_USE_CPU", "ACCELERATE_TORCH_DEVICE")
COLOURS = {"passed": "green", "skipped": "yellow", "failed": "red"}


def selftest(
    ranks: Annotated[
        int | None,
        typer.Option(
            "--ranks", "-n", min=1, help="Without a launcher. Default: one for each GPU, or 2 on the CPU."
        ),
    ] = None,
    device: Annotated[str, typer.Option(help="cpu or cuda. Default: cuda where there is a GPU.")] = "auto",
    process_group_backend: Annotated[
        str, typer.Option(help="gloo lets several ranks share one GPU.")
    ] = "auto",
    checkpoints: Annotated[
        Path | None,
        typer.Option(help="A folder that all ranks share, for a checkpoint that is removed again."),
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds that a rank waits for the others.")] = 60,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Train a tiny model on each installed backend beside plain PyTorch, and measure the devices' speed.

    Run it under your launcher, or by itself on this machine's devices. It needs no network. Exits with 1 on a failure.
    """
    import torch

    from lockstep.ranks.launch import launch

    launcher = detect_launcher()
    options = {"device": device, "process_group_backend": process_group_backend, "timeout": timeout}
    if launcher.name == "python":
        gpus = 0 if device == "cpu" else torch.cuda.device_count()
        reports = launch(_run, ranks or gpus or 2, options, checkpoints)
    elif ranks in (None, launcher.size):
        reports = [_run(options, checkpoints)]
    else:
        raise ConfigError(
            f"--ranks is {ranks}, but {launcher.name} started {launcher.size}. Leave --ranks out."
        )
    # A mismatch is most often the echo of another rank's failure.
    report = min(reports, key=lambda each: (each.passed, each.began_with_mismatch))
    if launcher.rank:
        # The coordinator may only know that this rank was lost.
        _show_details(report, Console(stderr=True), "failed", f"rank {launcher.rank}: ")
    elif as_json:
        print_json(report)
    else:
        _show(report)
    raise typer.Exit(0 if report.passed else 1)


def _run(options: dict[str, Any], folder: Path | None) -> "Report":
    from lockstep.selftest.checks import run_selftest

    # Each check chooses its own backend and precision, whatever `accelerate launch` was told.
    settings = {name: None for name in os.environ if name.startswith("ACCELERATE_") and name not in PLACEMENT}
    # DeepSpeed prints as it is imported.
    with changed_environment(settings), contextlib.redirect_stdout(sys.stderr):
        return run_selftest(options, folder)


def _show(report: "Report") -> None:
    console, speeds = Console(), report.speeds
    table = Table("check", "backend", "precision", "difference", "allowed", "verdict")
    table.title = f"{report.ranks} x {speeds.device}, beside plain PyTorch"
    for row in report.results:
        numbers = ["" if value is None else f"{value:.1e}" for value in (row.difference, row.allowed)]
        table.add_row(
            row.check, row.backend, row.precision, *numbers, f"[{COLOURS[row.verdict]}]{row.verdict}"
        )
    console.print(table)
    for verdict in ("skipped", "failed"):
        _show_details(report, console, verdict)
    bandwidth = speeds.all_reduce_bandwidth
    console.print(
        f"All-reduce bus bandwidth: {f'{bandwidth / 1e9:.3g} GB/s' if bandwidth else 'none on one rank'}"
    )
    console.print(
        f"Matrix products in {speeds.matrix_dtype}: {speeds.matrix_flops / 1e12:.3g} TFLOP/s on each rank"
    )


def _show_details(report: "Report", console: Console, verdict: str, prefix: str = "") -> None:
    for row in report.results:
        if row.detail and row.verdict == verdict:
            line = f"{prefix}{row.check} ({row.backend}, {row.precision}) {verdict}: {printable(row.detail)}"
            console.print(line, markup=False, soft_wrap=True)
