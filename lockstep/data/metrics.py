"""torchmetrics that give the value of one process."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torchmetrics import Metric, MetricCollection

from lockstep.data.batches import to_device
from lockstep.data.context import DataContext
from lockstep.data.gathering import exchange_results
from lockstep.errors import ConfigError
from lockstep.internals import torchmetrics as internals
from lockstep.patches import Hook, PatchedMethod, Patches


def prepare_metric(metric: Any, context: DataContext) -> Any:
    if not isinstance(metric, Metric | MetricCollection):
        raise ConfigError(
            f"prepare_metric takes a torchmetrics Metric or MetricCollection, not a {type(metric).__name__}."
        )
    metric.to(context.comm.device)
    leaves = [module for module in metric.modules() if isinstance(module, Metric)]
    for leaf in leaves:
        _synchronise_through(leaf, context)
    # A collection must not see filler at all: it groups the metrics whose first states are equal.
    for part in {metric, *leaves}:
        _ignore_filler(part, context)
    return metric


def _ignore_filler(metric: Any, context: DataContext) -> None:
    update, forward = (_plain(metric, name) for name in ("update", "forward"))
    leaves = [module for module in metric.modules() if isinstance(module, Metric)]
    is_trial = context.metric_trials

    def update_unless_filler(*args: Any, **kwargs: Any) -> None:
        if is_trial or not context.is_filler():
            update(*args, **kwargs)
        else:
            for leaf in leaves:
                internals.note_update(leaf)

    def forward_leaving_no_trace_of_filler(*args: Any, **kwargs: Any) -> Any:
        if is_trial or not context.is_filler():
            return forward(*args, **kwargs)
        is_trial.append(metric)
        try:
            with internals.states_restored(leaves):
                return forward(*args, **kwargs)
        finally:
            is_trial.pop()

    patches = Patches()
    patches.replace(metric, "update", update_unless_filler)
    patches.replace(metric, "forward", forward_leaving_no_trace_of_filler)


def _plain(metric: Any, name: str) -> Callable[..., Any]:
    method = getattr(metric, name)
    return method.__wrapped__ if isinstance(method, PatchedMethod) else method


def _synchronise_through(metric: Metric, context: DataContext) -> None:
    def merge_states(*_: Any, **__: Any) -> None:
        reductions = internals.reductions(metric)
        states = {name: getattr(metric, name) for name in reductions}
        everyone = exchange_results(context.comm, f"{type(metric).__name__}.compute", states)
        everyone = context.for_each_data_rank(everyone)
        # A rank that saw only filler still holds the defaults, which would distort a mean.
        active = [theirs for theirs in everyone if not internals.is_untouched(metric, theirs)] or everyone[:1]
        for name, reduce in reductions.items():
            parts = to_device([theirs[name] for theirs in active], metric.device)
            merged = _interleave(parts) if isinstance(parts[0], list) else _stack(parts, reduce)
            setattr(metric, name, reduce(merged) if reduce is not None and len(merged) else merged)

    metric.distributed_available_fn = Hook(
        lambda: context.comm.size > 1, copied_as=internals.default_availability
    )
    internals.replace_sync(metric, merge_states)


def _interleave(lists: list[list[Any]]) -> list[Any]:
    """Entries in the order in which one process would have had their batches."""
    gap = object()
    return [
        entry for row in itertools.zip_longest(*lists, fillvalue=gap) for entry in row if entry is not gap
    ]


def _stack(tensors: list[torch.Tensor], reduce: Any) -> Any:
    return tensors if internals.is_concatenation(reduce) else torch.stack(torch.broadcast_tensors(*tensors))
