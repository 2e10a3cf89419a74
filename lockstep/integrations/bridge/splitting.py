"""What another library's loop must keep to, and can't be told of, when models are split."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lockstep.errors import ConfigError
from lockstep.patches import Patches
from lockstep.ranks import agreement
from lockstep.ranks.communicator import name_ranks
from lockstep.ranks.mesh import ParallelMesh

NO_PIPELINE = (
    "A pipeline interleaves the passes of several micro-batches, and another library's loop calls backward for each "
    "by itself. Use tensor_parallel_size in place of pipeline_parallel_size, or Lockstep's own loop with "
    "strategy.forward_backward: see docs/migrating.md."
)
PLAN_NOTE = "Under another library's loop, set the plan as the model's attribute: model.tp_plan = {...}."


def own_plan(members: list[nn.Module]) -> dict[str, str] | None:
    """From the models' attribute `tp_plan`. None leaves it to transformers' models, where that is a property."""
    if not any(isinstance(inspect.getattr_static(each, "tp_plan", None), Mapping) for each in members):
        return None
    return {
        f"{number}.{pattern}" if len(members) > 1 else pattern: style
        for number, member in enumerate(members)
        for pattern, style in (getattr(member, "tp_plan", None) or {}).items()
    }


def require_same_loss(mesh: ParallelMesh, loss: Any) -> None:
    """The loop loads the batches, so only the loss shows whether a tensor-parallel group got the same. Collective."""
    if mesh.tensor.size > 1 and isinstance(loss, torch.Tensor) and loss.numel() == 1:
        advice = (
            "Split the data, and seed what loads it, by the strategy's data_parallel_rank() and not by the global "
            "rank."
        )
        agreement.require_same_loss(mesh.tensor, loss, advice)


def require_whole_groups(mesh: ParallelMesh, calling: list[int]) -> None:
    """For a call of a model that only the ranks `calling` make."""
    if mesh.tensor.size > 1:
        for group in mesh.ranks_by_batch():
            if len({rank in calling for rank in group}) > 1:
                raise ConfigError(
                    f"Under tensor parallelism the {name_ranks(group)} compute each pass together, but only some "
                    "called the model. Call it on all ranks with the same input, not on the main process alone."
                )


def sync_metrics_over_data_ranks(mesh: ParallelMesh, model: nn.Module, patches: Patches) -> None:
    """torchmetrics would count each batch once for each rank that shares it."""
    kind = getattr(sys.modules.get("torchmetrics"), "Metric", ()) if mesh.tensor.size > 1 else ()
    for module in model.modules():
        if isinstance(module, kind) and module.process_group is None:
            patches.set(module, "process_group", mesh.data.group)
