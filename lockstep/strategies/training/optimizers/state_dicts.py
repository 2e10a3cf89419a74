"""`state_dict` and `load_state_dict` of a prepared optimizer, which give and take what plain PyTorch's do."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from lockstep.internals.state_dicts import has_state_dict_hooks
from lockstep.pytree import map_tensors
from lockstep.strategies.guards.state_dicts import host_values, with_values
from lockstep.strategies.training.optimizers import kernels
from lockstep.strategies.training.optimizers.prepared import PreparedOptimizer, parameters_of
from lockstep.strategies.training.optimizers.state_view import ParamState

CALL = "state_dict() of a sharded optimizer, which all ranks must call (or use a checkpoint handle)"


def hook_state_dicts(prepared: PreparedOptimizer) -> None:
    patches = prepared.model.patches
    patches.on_undo(_drop_sharded_state, prepared)
    for each in filter(has_state_dict_hooks, prepared.chain):
        after_save, before_load, after_load = (
            functools.partial(hook, prepared) for hook in (_after_save, _before_load, _after_load)
        )
        patches.add_hook(each.register_state_dict_post_hook(after_save, prepend=True))
        patches.add_hook(each.register_load_state_dict_pre_hook(before_load))
        patches.add_hook(each.register_load_state_dict_post_hook(after_load, prepend=True))


def make_plain(prepared: PreparedOptimizer) -> None:
    """Give the optimizer its full state, on the CPU where it was sharded, and its own kernel. Collective."""
    if prepared.view:
        for owner in prepared.state_owners.values():
            plain = map_tensors(host_values, _with_full_values(prepared, owner.state))
            owner.state.clear()
            owner.state.update(plain)
    if prepared.has_chosen_kernel:
        kernels.forget_choice(prepared.optimizer.param_groups)


def _after_save(prepared: PreparedOptimizer, _: Optimizer, saved: dict[str, Any]) -> None:
    if prepared.has_chosen_kernel:
        kernels.forget_choice(saved["param_groups"])
    if prepared.view:
        saved["state"] = _with_full_values(prepared, saved["state"])


def _with_full_values(prepared: PreparedOptimizer, state: Mapping[Any, Any]) -> dict[Any, Any]:
    """Collective."""
    plain = {
        key: dict(own) if isinstance(own, ParamState) else own
        for key, own in state.items()
        if not isinstance(own, ParamState) or own
    }
    with_values(plain, list(plain), prepared.model.guard.requests, CALL)
    return plain


def _before_load(prepared: PreparedOptimizer, optimizer: Optimizer, loaded: dict[str, Any]) -> dict[str, Any]:
    """PyTorch would move full state to the device, and round it to a compute copy's type. It leaves a `Shard`."""
    groups, state = loaded["param_groups"], dict(loaded["state"])
    places = itertools.chain.from_iterable(group["params"] for group in groups)
    for place, parameter in zip(places, parameters_of(optimizer), strict=False):
        info = prepared.model.find_param(parameter)
        if prepared.view and info is not None and info in prepared.tensors and place in state:
            state[place] = {key: prepared.cut(info, key, value) for key, value in state[place].items()}
    if prepared.has_chosen_kernel:
        groups = kernels.with_choice(groups)
    return loaded | {
        "param_groups": groups,
        "state": state,
    }


def _after_load(prepared: PreparedOptimizer, _: Optimizer) -> None:
    # Entering takes in what has been put into `state`.
    with prepared.on_shards():
        pass


def _drop_sharded_state(prepared: PreparedOptimizer) -> None:
    for owner in prepared.state_owners.values():
        for key in [key for key, own in owner.state.items() if isinstance(own, ParamState)]:
            del owner.state[key]
