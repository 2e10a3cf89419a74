"""torchmetrics' private names."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchmetrics import Metric
from torchmetrics.metric import CompositionalMetric, jit_distributed_available
from torchmetrics.utilities.data import dim_zero_cat

from lockstep.patches import Patches

default_availability = jit_distributed_available


def reductions(metric: Metric) -> dict[str, Any]:
    return metric._reductions


def is_concatenation(reduce: Any) -> bool:
    return reduce is dim_zero_cat


def is_untouched(metric: Metric, states: dict[str, Any]) -> bool:
    return all(
        not states[name]
        if isinstance(default, list)
        else torch.equal(states[name], default.to(states[name].device))
        for name, default in metric._defaults.items()
    )


def replace_sync(metric: Metric, merge_states: Callable[..., None]) -> None:
    """torchmetrics gathers list states entry by entry, which hangs where ranks hold different numbers."""
    if not isinstance(metric, CompositionalMetric):
        Patches().replace(metric, "_sync_dist", merge_states)


def note_update(metric: Metric) -> None:
    """A rank that answered `compute` from its cache would leave the others waiting."""
    metric._computed = None
    metric._update_count += 1


@contextlib.contextmanager
def states_restored(metrics: list[Metric]) -> Iterator[None]:
    saved = [metric._copy_state_dict() for metric in metrics]
    try:
        yield
    finally:
        for metric, states in zip(metrics, saved, strict=True):
            for name, value in states.items():
                setattr(metric, name, value)
