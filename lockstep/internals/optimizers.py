"""PyTorch's private names for an optimizer's hooks."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from lockstep.patches import Patches

PRE_HOOKS, POST_HOOKS = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"


def step_hooks(optimizer: torch.optim.Optimizer, table: str) -> list[Any]:
    return list(vars(optimizer).get(table, {}).values())


@contextlib.contextmanager
def without_step_hooks(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    with Patches() as patches:
        for table in (PRE_HOOKS, POST_HOOKS):
            if vars(optimizer).get(table):
                patches.set(optimizer, table, collections.OrderedDict())
        yield


def has_state_dict_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """False for a wrapper that never called `Optimizer.__init__`."""
    return "_optimizer_state_dict_post_hooks" in vars(optimizer)
