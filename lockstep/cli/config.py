"""`lockstep config`: what a file resolves to."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from lockstep.config import StrategyConfig, accelerate, deepspeed, load_config, names
from lockstep.config.files import read_document
from lockstep.config.options import OPTIONS
from lockstep.errors import printable


def show_config(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="A DeepSpeed JSON, an accelerate YAML, a framework's config, or a strategy's name.",
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False,
    ranks: Annotated[
        int | None, typer.Option(min=1, help="Also show the data-parallel size and batch at this world size.")
    ] = None,
) -> None:
    """Show what a config file resolves to, and which of its keys have no effect."""
    is_name = file in names.BUILT_IN or not (os.path.exists(file) or os.path.splitext(file)[1])
    document = None if is_name else read_document(file)
    config = load_config(file if document is None else document)
    launcher_keys = _launcher_keys(document or {})
    resolved = _resolved(config) | ({"update": _update(config, ranks)} if ranks else {})
    if as_json:
        everything = resolved | {"no_effect": sorted(config.notes), "launcher_keys": launcher_keys}
        typer.echo(json.dumps(everything, indent=2, sort_keys=True, default=str))
        return
    rows = {printable(name): printable(value) for name, value in _rows(resolved)}
    width = max(map(len, rows))
    for name, value in rows.items():
        typer.echo(f"{name:<{width}}  {value}")
    if config.notes:
        typer.echo("\nNo effect:\n" + "\n".join(f"  {printable(note)}" for note in config.notes))
    if launcher_keys:
        typer.echo(f"\nFor the launcher, and not acted on here: {', '.join(launcher_keys)}")


def _resolved(config: StrategyConfig) -> dict[str, Any]:
    resolved = {name: getattr(config, name) for name in OPTIONS if not name.endswith("_config")}
    if config.backend == "fsdp":
        resolved["fsdp"] = dataclasses.asdict(config.fsdp)
    if config.deepspeed:
        settings = dataclasses.asdict(config.deepspeed)
        resolved["deepspeed"] = {
            key: settings[key] for key in ("optimizer", "scheduler", "engine") if settings[key]
        }
    if config.mixed_precision == "fp16":
        resolved["loss_scaling"] = dataclasses.asdict(config.loss_scaling)
    return resolved


def _update(config: StrategyConfig, ranks: int) -> dict[str, int | None]:
    """None stands for what depends on the loader's batch size."""
    size, rows = config.parallel_sizes.data_parallel_size(ranks), config.micro_batch_size
    count = config.micro_batches_per_update(rows, size) if rows or not config.global_batch_size else None
    return {
        "data_parallel_size": size,
        "micro_batches": count,
        "samples": count * rows if count and rows else config.global_batch_size,
    }


def _launcher_keys(document: Mapping[str, Any]) -> list[str]:
    inner = document.get("deepspeed_config")
    keys = [*document, *(inner if isinstance(inner, Mapping) else ())]
    known = (*accelerate.LAUNCHER_KEYS, *deepspeed.LAUNCHER_KEYS)
    return [] if "strategy" in document else sorted(key for key in keys if key in known)


def _rows(block: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in block.items():
        if isinstance(value, Mapping):
            yield from _rows(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value, default=str)
