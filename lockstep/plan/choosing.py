"""The rows of a plan, and which of them to take."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from lockstep.config.options import parse_options
from lockstep.config.parallel_sizes import ParallelSizes
from lockstep.errors import ConfigError, suggest
from lockstep.models.parameters import COMPUTE_TYPES
from lockstep.plan.ranks import RANKS, Setting
from lockstep.plan.stages import cut_into_stages
from lockstep.plan.tracing import Trace, Tracer
from lockstep.plan.workload import load_workload

# The part of a device that tensors may take. The rest is for the CUDA context, NCCL and fragmentation.
USABLE = 0.9
ALWAYS_RESHARD = {"reshard_after_forward": True, "sync_each_batch": True}
# The shares of the blocks that are tried where only full checkpointing fits.
SHARES = (0.25, 0.5, 0.75)
# Selective checkpointing costs less time than recomputing any share does.
SELECTIVE_COST = 0.1

Recomputation = bool | float | str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """One strategy with some options. All sizes are bytes for one rank."""

    strategy: str
    # What to pass to `create_strategy`.
    options: dict[str, Any]
    peak: int
    # The three parts of the peak.
    state: int
    buffers: int
    activations: int
    host: int
    # What a rank sends in one update with ring collectives, and the full tensors that those carry.
    sent: int
    collectives: dict[str, int]
    fits: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    model: str
    parameters: int
    trained_parameters: int
    devices: int
    memory: int
    usable_memory: int
    # The sequences of a micro-batch and their length, where it consists of token ids.
    batch_shape: tuple[int, int] | None
    mixed_precision: str
    accumulation_steps: int
    rows: list[Row]
    choice: Row | None
    # What the figures leave out.
    notes: list[str]


def estimate(strategy: str, stages: list[Trace], setting: Setting, options: dict[str, Any]) -> Row:
    """For the stage with the highest peak."""
    ranks = [RANKS[strategy](trace, setting) for trace in stages]
    for rank in ranks:
        rank.run()
    rank = max(ranks, key=lambda each: sum(each.peak))
    state, buffers, activations = rank.peak
    return Row(
        strategy=strategy,
        options=options,
        peak=sum(rank.peak),
        state=state,
        buffers=buffers,
        activations=activations,
        host=rank.host,
        sent=rank.sent,
        collectives=dict(rank.collectives),
        fits=sum(rank.peak) <= USABLE * setting.memory,
    )


def make_plan(
    target: str,
    *,
    devices: int,
    memory: int,
    tokens: int | None = None,
    sequence_length: int | None = None,
    mixed_precision: str = "bf16",
    accumulation_steps: int = 1,
    fused_loss: bool = False,
    activation_checkpointing: Recomputation | None = None,
    sizes: ParallelSizes | None = None,
) -> Plan:
    """Each strategy has a row for no, selective and full checkpointing, or the one given, and more until one fits."""
    given = parse_options({"activation_checkpointing": activation_checkpointing})
    if mixed_precision not in COMPUTE_TYPES:
        raise ConfigError(
            f"--mixed-precision can't be {mixed_precision!r}. {suggest(mixed_precision, COMPUTE_TYPES)}"
        )
    sizes = sizes or ParallelSizes()
    sizes.check(devices)
    workload = load_workload(target, tokens, sequence_length)
    counts = {id(each): (each.numel(), each.requires_grad) for each in workload.model.parameters()}
    tracer = Tracer(
        workload, mixed_precision, fused_loss=fused_loss, sizes=sizes, devices=devices, memory=memory
    )
    stages = functools.cache(lambda kind: cut_into_stages(tracer.trace(kind), tracer.parts.stages))
    kinds = list(given.values()) or [False, "selective", True]
    setting = Setting(devices=devices, sizes=sizes, memory=memory, accumulation=accumulation_steps)
    common: dict[str, Any] = {"mixed_precision": mixed_precision, **sizes.in_use()}
    common |= {"gradient_accumulation_steps": accumulation_steps} if accumulation_steps > 1 else {}
    common |= {"fused_loss": True} if fused_loss else {}
    rows = [row for name in RANKS for row in _rows_of(name, stages, kinds, setting, common)]
    return Plan(
        model=type(workload.model).__name__,
        parameters=sum(count for count, _ in counts.values()),
        trained_parameters=sum(
            count for key, (count, needs) in counts.items() if needs and key in workload.optimized
        ),
        devices=devices,
        memory=memory,
        usable_memory=int(USABLE * memory),
        batch_shape=workload.shape,
        notes=workload.notes,
        mixed_precision=mixed_precision,
        accumulation_steps=accumulation_steps,
        rows=rows,
        choice=min((row for row in rows if row.fits), key=_cost, default=None),
    )


def _rows_of(
    strategy: str,
    stages: Callable[[Recomputation], list[Trace]],
    kinds: list[Recomputation],
    setting: Setting,
    common: dict[str, Any],
) -> Iterator[Row]:
    def options_for(kind: Recomputation) -> dict[str, Any]:
        return common | ({"activation_checkpointing": kind} if kind else {})

    def rows_for(kind: Recomputation) -> list[Row]:
        row = estimate(strategy, stages(kind), setting, options_for(kind))
        if strategy != "fsdp" or row.fits:
            return [row]
        lean = dataclasses.replace(setting, always_reshards=True)
        resharded = estimate(
            strategy, stages(kind), lean, row.options | {"fsdp_config": dict(ALWAYS_RESHARD)}
        )
        return [row, resharded] if resharded.peak < row.peak else [row]

    *lighter, fullest = map(rows_for, kinds)
    if lighter and fullest[-1].fits and not any(rows[-1].fits for rows in lighter):
        lighter.append(next((rows[-1:] for rows in map(rows_for, SHARES) if rows[-1].fits), []))
    for rows in (*lighter, fullest):
        yield from rows
    # Spread experts can't be offloaded with the parameters.
    can_offload = strategy != "ddp" and (strategy != "zero3" or setting.sizes.expert == 1)
    if can_offload and not fullest[-1].fits:
        offload = {"offload_optimizer": True} | ({"offload_parameters": True} if strategy == "zero3" else {})
        offloading = dataclasses.replace(setting, offloads=True)
        yield estimate(strategy, stages(kinds[-1]), offloading, options_for(kinds[-1]) | offload)


def _cost(row: Row) -> tuple[bool, float, bool, int, bool]:
    """Offload slows a run most, then recomputation, then traffic. DDP never waits for weights, so it goes first."""
    kind = row.options.get("activation_checkpointing", 0)
    recomputed = SELECTIVE_COST if kind == "selective" else float(kind)
    return bool(row.host), recomputed, row.strategy != "ddp", row.sent, row.strategy != "fsdp"
