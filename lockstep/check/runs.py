"""A few updates of a job, in plain PyTorch or through a strategy. Each run has processes of its own."""

import dataclasses
import itertools
import math
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lockstep.check.job import CheckJob, build_job
from lockstep.config import StrategyConfig
from lockstep.config.values import as_precision
from lockstep.data.batches import to_device
from lockstep.data.counts import count_samples
from lockstep.errors import ConfigError
from lockstep.internals.torch import RunningNorm
from lockstep.models.divisors import find_terms
from lockstep.models.parameters import COMPUTE_TYPES
from lockstep.patches import Patches
from lockstep.pytree import map_tensors
from lockstep.ranks.devices import choose_device
from lockstep.rng import capture_rng_state
from lockstep.strategies.registry import create_strategy
from lockstep.transforms.float8 import fp8_product, is_emulated, multiply_with, require_fp8
from lockstep.transforms.language_calls import LanguageModelCalls


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    target: str
    steps: int
    # Micro-batches in one update, over all ranks.
    window: int
    device: str
    keep_dropout: bool
    options: dict[str, Any]


@dataclasses.dataclass(kw_only=True)
class Trace:
    """One entry for each update."""

    losses: list[float] = dataclasses.field(default_factory=list)
    norms: list[float] = dataclasses.field(default_factory=list)
    weights: list[dict[str, torch.Tensor]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(kw_only=True)
class Reference:
    trace: Trace
    # What in the job is outside the promise of same numbers.
    dropout_layers: list[str]
    statistics_layers: list[str]
    draws_random_numbers: bool
    buffer_names: set[str]


def take_batches(setup: Setup) -> list[Any]:
    """The same batches for every run, so that only the backends differ."""
    data = build_job(setup.target).data
    if isinstance(data, Dataset):
        data = DataLoader(data, batch_size=2)
    batches = list(itertools.islice(data, setup.steps * setup.window))
    if not batches:
        raise ConfigError(f"The data of {setup.target} has no batches.")
    return batches


def _windows(batches: list[Any], setup: Setup) -> list[list[Any]]:
    """Short data is gone through again, with its short last window."""
    epoch = [batches[first : first + setup.window] for first in range(0, len(batches), setup.window)]
    return list(itertools.islice(itertools.cycle(epoch), setup.steps))


def _start(setup: Setup) -> tuple[CheckJob, list[str]]:
    job = build_job(setup.target)
    return job, _turn_off_dropout(job.model, dry_run=setup.keep_dropout)


def _turn_off_dropout(model: nn.Module, *, dry_run: bool) -> list[str]:
    found = []
    for path, module in model.named_modules():
        is_layer = "Dropout" in type(module).__name__
        for name, value in list(vars(module).items()):
            is_rate = "dropout" in name or (is_layer and name == "p")
            if is_rate and isinstance(value, float) and value > 0 and module.training:
                found.append(path or type(module).__name__)
                if not dry_run:
                    setattr(module, name, 0.0)
    return found


def run_plain(setup: Setup, batches: list[Any], reordered: bool) -> Reference:
    """`reordered` changes only the rounding: it adds an update's batches in reverse, at another scale."""
    job, dropout_layers = _start(setup)
    device = choose_device(setup.device, local_rank=0)
    precision = as_precision("mixed_precision", setup.options.get("mixed_precision"))
    half = None if precision == "no" else COMPUTE_TYPES[precision]
    model = job.model.to(device)
    if any(parameter.itemsize == 2 for parameter in model.parameters()):
        model.float()
    if precision == "fp8":
        require_fp8(device)
        multiply_with(fp8_product(is_emulated()), model, Patches())
    # So that a transformers model's own loss shows its divisor, and packed documents stay apart.
    LanguageModelCalls(compiles=False).apply(model, Patches())
    optimizer = job.build_optimizer()
    stepped = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    trace, scale = Trace(), 3.0 if reordered else 1.0
    rng_state = repr(map_tensors(torch.Tensor.tolist, capture_rng_state(device)))
    for window in _windows(batches, setup):
        weights = [float((job.weight or count_samples)(batch)) for batch in window]
        total = counted = 0.0
        for batch, weight in list(zip(window, weights, strict=True))[:: -1 if reordered else 1]:
            if weight:
                # In half precision the floor is the distance from full precision.
                with torch.autocast(device.type, half, enabled=bool(half) and not reordered):
                    loss = job.loss(model, to_device(batch, device)).float()
                terms = find_terms(loss)
                weight = float(terms.divisors[0]) if terms.is_one_mean and not job.weight else weight
            if weight:
                loss = loss * weight / sum(weights)
                (loss * scale).backward()
                total, counted = total + loss.item(), counted + weight
        # With no `weight`, the losses may have turned out to be means over something else than samples.
        excess = counted / sum(weights) if counted else 1.0
        for parameter in stepped:
            if parameter.grad is not None:
                parameter.grad /= scale * excess
        # `clip_grad_norm_` takes no sparse gradients.
        norm = nn.utils.get_total_norm([each.grad.to_dense() for each in stepped if each.grad is not None])
        nn.utils.clip_grads_with_norm_(stepped, job.max_grad_norm or math.inf, norm)
        trace.norms.append(float(norm))
        trace.losses.append(total / excess)
        optimizer.step()
        optimizer.zero_grad()
        state = {key: value for key, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
        trace.weights.append({key: value.to("cpu", copy=True) for key, value in state.items()})
    return Reference(
        trace=trace,
        dropout_layers=dropout_layers,
        statistics_layers=[
            path
            for path, module in model.named_modules()
            if isinstance(module, RunningNorm) and module.training and module.track_running_stats
        ],
        draws_random_numbers=rng_state != repr(map_tensors(torch.Tensor.tolist, capture_rng_state(device))),
        buffer_names={name for name, _ in model.named_buffers(remove_duplicate=False)},
    )


def _splitting(job: CheckJob, config: StrategyConfig) -> dict[str, Any]:
    """One job serves runs with and without each option."""
    plan = {"tp_plan": job.tp_plan} if config.tensor_parallel_size > 1 else {}
    return plan | ({"blocks_per_stage": job.blocks_per_stage} if config.pipeline_parallel_size > 1 else {})


def run_strategy(setup: Setup, batches: list[Any], spec: str) -> Trace:
    with create_strategy(spec, device=setup.device, **setup.options) as strategy:
        job, _ = _start(setup)
        model, optimizer = strategy.prepare(
            job.model, job.build_optimizer(), **_splitting(job, strategy.config)
        )
        rank, size = strategy.data_parallel_rank(), strategy.data_parallel_size()
        trace = Trace()
        for all_batches in _windows(batches, setup):
            own = [strategy.to_device(batch) for batch in all_batches[rank::size]]
            for window in strategy.accumulate(own, job.weight, steps=math.ceil(setup.window / size)):
                strategy.forward_backward(window, lambda batch: job.loss(model, batch), model)
            result = strategy.step(optimizer, max_grad_norm=job.max_grad_norm or math.inf)
            strategy.zero_grad(optimizer)
            trace.losses.append(result.loss)
            trace.norms.append(result.grad_norm)
            trace.weights.append(strategy.full_state_dict(model))
        return trace
