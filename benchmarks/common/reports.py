"""Ratios within one run, their medians, and how they are printed."""

import importlib.util
import itertools
import json
import math
import os
import platform
import statistics
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

import torch


def ratios(own: Iterable[float], *peers: Iterable[float]) -> list[float]:
    """Each figure over the highest of the peers' figures from the same round."""
    return [mine / max(theirs) for mine, *theirs in zip(own, *peers, strict=True)]


def with_range(values: Sequence[float], digits: int = 2, *, outside: int = 0) -> str:
    """The median, and the range of all but the `outside` lowest and highest."""
    ordered = sorted(values)
    middle, low, high = statistics.median(ordered), ordered[outside], ordered[-1 - outside]
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def with_interval(values: Sequence[float]) -> str:
    """The median, and the order statistics that enclose the true median 19 times in 20."""
    return with_range(values, outside=max(0, math.floor(len(values) / 2 - math.sqrt(len(values)))))


def describe_hardware(device: str) -> str:
    return (
        torch.cuda.get_device_name() if device == "cuda" else f"{os.cpu_count()} {platform.machine()} cores"
    )


def print_table(headings: Sequence[str], rows: Iterable[Iterable[Any]], file: TextIO | None = None) -> None:
    """In Markdown, with floats to two places. Each row is printed as it comes, so a run that is cut off reports."""
    print(file=file)
    for row in itertools.chain([headings, ["---"] * len(headings)], rows):
        cells = (f"{cell:.2f}" if isinstance(cell, float) else "" if cell is None else cell for cell in row)
        print(f"| {' | '.join(map(str, cells))} |", file=file, flush=True)


def write_json(path: Path | None, record: Any) -> None:
    if path:
        path.write_text(json.dumps(record, indent=2) + "\n")


def plot_bars(path: Path, values: dict[str, float], label: str, format: str, spread: Any = None) -> None:
    """One bar for each contender, with Lockstep's in blue. `spread` is matplotlib's `xerr`."""
    if not importlib.util.find_spec("matplotlib"):
        print(f"matplotlib is not installed, so {path} is not drawn.", file=sys.stderr)
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 0.7 + 0.25 * len(values)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if "Lockstep" in name else "silver" for name in values]
    bars = axes.barh(list(values), list(values.values()), xerr=spread, color=colours)
    axes.bar_label(bars, fmt=format, padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel(label)
    figure.savefig(path, dpi=110)
