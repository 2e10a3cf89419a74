"""The rows of a plan, and which of them to take."""

import dataclasses
from collections.abc import Iterator
from typing import Any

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
    sizes: ParallelSizes | None = None,
) -> Plan:
    """Each strategy has a row without activation checkpointing, one with it, and then more until one fits."""
    if mixed_precision not in COMPUTE_TYPES:
        raise ConfigError(
            f"--mixed-precision can't be {mixed_precision!r}. {suggest(mixed_precision, COMPUTE_TYPES)}"
        )
    sizes = sizes or ParallelSizes()
    sizes.check(devices)
    workload = load_workload(target, tokens, sequence_length)
    counts = {id(each): (each.numel(), each.requires_grad) for each in workload.model.parameters()}
    tracer = Tracer(
        workload, COMPUTE_TYPES[mixed_precision], fused_loss=fused_loss, sizes=sizes, devices=devices
    )
    plain = cut_into_stages(tracer.trace(), tracer.parts.stages)
    tracer.checkpoint_activations()
    checkpointed = cut_into_stages(tracer.trace(), tracer.parts.stages)
    setting = Setting(devices=devices, sizes=sizes, memory=memory, accumulation=accumulation_steps)
    common: dict[str, Any] = {"mixed_precision": mixed_precision, **sizes.in_use()}
    common |= {"gradient_accumulation_steps": accumulation_steps} if accumulation_steps > 1 else {}
    common |= {"fused_loss": True} if fused_loss else {}
    rows = [row for name in RANKS for row in _rows_of(name, plain, checkpointed, setting, common)]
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
        mixed_precision=mixed_precision,
        accumulation_steps=accumulation_steps,
        rows=rows,
        choice=min((row for row in rows if row.fits), key=_cost, default=None),
    )


def _rows_of(
    strategy: str, plain: list[Trace], checkpointed: list[Trace], setting: Setting, common: dict[str, Any]
) -> Iterator[Row]:
    recomputing = common | {"activation_checkpointing": True}
    for trace, options in ((plain, common), (checkpointed, recomputing)):
        yield (row := estimate(strategy, trace, setting, options))
        if strategy == "fsdp" and not row.fits:
            lean = dataclasses.replace(setting, always_reshards=True)
            resharded = estimate(strategy, trace, lean, options | {"fsdp_config": dict(ALWAYS_RESHARD)})
            if resharded.peak < row.peak:
                yield (row := resharded)
    # Spread experts can't be offloaded with the parameters.
    can_offload = strategy != "ddp" and (strategy != "zero3" or setting.sizes.expert == 1)
    if can_offload and not row.fits:
        offload = {"offload_optimizer": True} | ({"offload_parameters": True} if strategy == "zero3" else {})
        yield estimate(
            strategy, checkpointed, dataclasses.replace(setting, offloads=True), recomputing | offload
        )


def _cost(row: Row) -> tuple[bool, bool, bool, int, bool]:
    """Offload slows a run most, then recomputation, then traffic. DDP never waits for weights, so it goes first."""
    recomputes = "activation_checkpointing" in row.options
    return bool(row.host), recomputes, row.strategy != "ddp", row.sent, row.strategy != "fsdp"
