"""`state_dict` and `load_state_dict` of a prepared optimizer, which give and take what plain PyTorch's do."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from lockstep.internals.optimizers import has_state_dict_hooks
from lockstep.pytree import map_tensors
from lockstep.strategies.guards.access import link_of
from lockstep.strategies.guards.state_dicts import host_values, with_values
from lockstep.strategies.training.optimizers import kernels
from lockstep.strategies.training.optimizers.prepared import PreparedOptimizer, parameters_of
from lockstep.strategies.training.optimizers.state_view import ParamState

CALL = "state_dict() of a sharded optimizer, which all ranks must call (or use a checkpoint handle)"


def hook_state_dicts(prepared: PreparedOptimizer) -> None:
    patches = prepared.model.patches
    patches.on_undo(_drop_sharded_state, prepared)
    for each in filter(has_state_dict_hooks, prepared.chain):
        after_save, after_load = (
            functools.partial(_after_save, prepared),
            functools.partial(_after_load, prepared),
        )
        patches.add_hook(each.register_state_dict_post_hook(after_save, prepend=True))
        patches.add_hook(each.register_load_state_dict_pre_hook(functools.partial(_before_load, prepared)))
        patches.add_hook(each.register_load_state_dict_post_hook(after_load, prepend=True))


def make_plain(prepared: PreparedOptimizer) -> None:
    """Give the optimizer its full state, on the CPU where it was sharded, and its own kernel. Collective."""
    if prepared.view:
        for owner in prepared.state_owners.values():
            plain = map_tensors(host_values, _with_full_values(prepared, owner.state))
            owner.state.clear()
            owner.state.update(plain)
        prepared.optimizer.state.update(
            {info.parameter: state for info, state in prepared.idle_state.items()}
        )
    if prepared.has_chosen_kernel:
        kernels.forget_choice(prepared.optimizer.param_groups)


def _after_save(prepared: PreparedOptimizer, optimizer: Optimizer, saved: dict[str, Any]) -> None:
    if prepared.has_chosen_kernel:
        kernels.forget_choice(saved["param_groups"])
    if prepared.view:
        places = itertools.chain.from_iterable(group["params"] for group in saved["param_groups"])
        infos = dict(zip(places, map(prepared.model.find_param, parameters_of(optimizer)), strict=True))
        idle = {
            place: prepared.idle_state[info] for place, info in infos.items() if info in prepared.idle_state
        }
        saved["state"] = idle | _with_full_values(prepared, saved["state"])


def _with_full_values(prepared: PreparedOptimizer, state: Mapping[Any, Any]) -> dict[Any, Any]:
    """Collective."""
    plain = {
        key: own.copy() if isinstance(own, ParamState) else own
        for key, own in state.items()
        if not isinstance(own, ParamState) or own
    }
    # A count of steps must not go on beside moments that stay as they were.
    plain = map_tensors(lambda value: value if link_of(value) else value.clone(), plain)
    with_values(plain, list(plain), prepared.model.guard.requests, CALL)
    return plain


def _before_load(prepared: PreparedOptimizer, optimizer: Optimizer, loaded: dict[str, Any]) -> dict[str, Any]:
    """PyTorch would move full state to the device, and round it to a compute copy's type. It leaves a `Shard`."""
    prepared.idle_state = {}
    groups, state = loaded["param_groups"], dict(loaded["state"])
    places = itertools.chain.from_iterable(group["params"] for group in groups)
    for place, parameter in zip(places, parameters_of(optimizer), strict=False):
        info = prepared.model.find_param(parameter)
        if not prepared.view or info is None or info not in prepared.tensors or place not in state:
            continue
        if prepared.is_idle(info):
            prepared.idle_state[info] = map_tensors(
                lambda value: host_values(value).clone(), state.pop(place)
            )
        else:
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
