"""`lockstep plan`."""

import contextlib
import dataclasses
import json
import re
import sys
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from lockstep.config.parallel_sizes import ParallelSizes
from lockstep.errors import ConfigError

if TYPE_CHECKING:
    from lockstep.plan.choosing import Plan, Row

UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}
LABELS = {"fsdp_config": "reshard", "offload_optimizer": "offload"}


def plan(
    model: Annotated[
        str,
        typer.Argument(
            help="A transformers name, folder or config.json, or a function as my_model.py:build."
        ),
    ],
    devices: Annotated[int, typer.Option(min=1, help="The world size: one rank for each device.")],
    memory: Annotated[str, typer.Option(help="One device's memory, as 80GB or 24GiB.")],
    tokens: Annotated[int | None, typer.Option(min=1, help="Tokens in one micro-batch on one rank.")] = None,
    sequence_length: Annotated[
        int | None, typer.Option(min=1, help="Tokens in one sequence. Default: as many as the model takes.")
    ] = None,
    mixed_precision: Annotated[str, typer.Option(help="no, bf16, fp16 or fp8.")] = "bf16",
    accumulation_steps: Annotated[
        int,
        typer.Option(
            "--accumulation-steps", "--gradient-accumulation-steps", min=1, help="Micro-batches in an update."
        ),
    ] = 1,
    fused_loss: Annotated[bool, typer.Option("--fused-loss", help="Plan for fused_loss=True.")] = False,
    activation_checkpointing: Annotated[
        str | None,
        typer.Option(help="true, false, selective, or a share of the blocks. Default: a row for each."),
    ] = None,
    tensor_parallel_size: Annotated[int, typer.Option(min=1, help="Ranks that split each layer.")] = 1,
    expert_parallel_size: Annotated[int, typer.Option(min=1, help="Ranks that spread the experts.")] = 1,
    pipeline_parallel_size: Annotated[int, typer.Option(min=1, help="Stages of a pipeline.")] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with sizes in bytes.")] = False,
) -> None:
    """Estimate each strategy's memory and traffic for a model, and say which to take.

    It needs no GPU and no weights, and assumes AdamW. A function returns the model, or the dict that
    `lockstep check` takes. Exits with 1 if nothing fits.
    """
    capacity = parse_memory(memory)
    from lockstep.plan.choosing import make_plan

    # What the user's function prints would spoil the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        result = make_plan(
            model,
            devices=devices,
            memory=capacity,
            tokens=tokens,
            sequence_length=sequence_length,
            mixed_precision=mixed_precision,
            accumulation_steps=accumulation_steps,
            fused_loss=fused_loss,
            activation_checkpointing=activation_checkpointing,
            sizes=ParallelSizes(1, tensor_parallel_size, expert_parallel_size, pipeline_parallel_size),
        )
    if as_json:
        print(json.dumps(dataclasses.asdict(result), indent=2))
    else:
        _show(result)
    raise typer.Exit(0 if result.choice else 1)


def parse_memory(text: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *([kmgt])(i?)b?", text.strip().lower())
    size = int(float(found[1]) * (1024 if found[3] else 1000) ** UNITS[found[2]]) if found else 0
    if not size:
        raise ConfigError(
            f"--memory takes one device's memory with a unit, as in 80GB or 24GiB, not {text!r}."
        )
    return size


def _label(row: "Row") -> str:
    kind = row.options.get("activation_checkpointing")
    labels = [{True: "ckpt", "selective": "selective"}.get(kind) or f"ckpt {kind:g}"] if kind else []
    labels += [label for key, label in LABELS.items() if key in row.options]
    return " +".join([row.strategy, *labels])


def _show(result: "Plan") -> None:
    unit, scale = ("GB", 1e9) if max(row.peak for row in result.rows) >= 1e9 else ("MB", 1e6)

    def size(value: int) -> str:
        return f"{value / scale:,.1f}"

    console = Console(markup=False, highlight=False)
    trained = (
        "" if result.trained_parameters == result.parameters else f", {result.trained_parameters:,} trained"
    )
    batch = "{} x {} tokens".format(*result.batch_shape) if result.batch_shape else "the job's first batch"
    console.print(
        f"{result.model}: {result.parameters:,} parameters{trained}, AdamW, mixed precision "
        f"{result.mixed_precision}.\nDevices: {result.devices} x {size(result.memory)} {unit}, of which tensors may "
        f"take {size(result.usable_memory)}. Micro-batch: {batch}, {result.accumulation_steps} in an update.",
        soft_wrap=True,
    )
    table = Table(title=f"{unit} for each rank", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("strategy")
    for name in ("state", "buffers", "activations", "peak", "host", "sent", "fits"):
        table.add_column(name, justify="right", no_wrap=True)
    for row in result.rows:
        sizes = map(size, (row.state, row.buffers, row.activations, row.peak, row.host, row.sent))
        verdict = "take" if row is result.choice else "yes" if row.fits else "no"
        table.add_row(_label(row), *sizes, verdict, style="bold" if row is result.choice else None)
    console.print(table)
    legend = "ckpt: activation checkpointing, of all blocks or a share. sent: network traffic in one update."
    console.print(legend, *result.notes, sep="\n", soft_wrap=True)
    if choice := result.choice:
        options = "".join(f", {key}={value!r}" for key, value in choice.options.items())
        advice = f"Take {choice.strategy}: lockstep.create_strategy({choice.strategy!r}{options})"
        if choice.host:
            advice += f"\nEach rank also needs {size(choice.host)} {unit} of host memory."
    else:
        least = min(result.rows, key=lambda row: row.peak)
        advice = f"Nothing fits. The smallest is {_label(least)}, with {size(least.peak)} {unit}. "
        if least.activations > least.peak / 2:
            fused = "" if "fused_loss" in least.options else "--fused-loss, "
            advice += f"Most of that is activations: try fewer --tokens, {fused}or sequence parallelism."
        else:
            advice += (
                "Most of that is full weights and gradients: use larger devices, train fewer parameters, or split "
                "the model further with --tensor-parallel-size, --expert-parallel-size or --pipeline-parallel-size."
            )
    console.print(advice, soft_wrap=True)
