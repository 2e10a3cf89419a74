"""`strategy.edit`: changing master weights in place, in the same way on every backend."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lockstep.errors import ConfigError, LockstepError, RankMismatchError, abridge
from lockstep.internals.torch import uncompiled
from lockstep.models.parameters import ParamInfo
from lockstep.ranks.communicator import name_ranks
from lockstep.strategies.training.model import PreparedModel
from lockstep.strategies.training.state import TrainingState

RIGHT_CALL = (
    "Call it as `with strategy.edit(model):`, or with a submodule or a parameter of a prepared model."
)


@contextlib.contextmanager
def edit(state: TrainingState, targets: tuple[Any, ...]) -> Iterator[None]:
    for model in list(state.models):
        model.refresh()
    comm, chosen = state.comm, _find_params(state, targets)
    for model in chosen:
        model.require_writable()
        if model.guard.editing or model.guard.status.is_mid_update:
            raise LockstepError(
                "strategy.edit can't be used between backward and step, or inside another edit of the model. Move "
                "it after strategy.step."
            )
    names = [
        f"{state.models.index(model)} {info.name}" for model, params in chosen.items() for info in params
    ]
    comm.roll_call(f"edit of {len(names)} parameters (checksum {zlib.crc32(' '.join(names).encode()):x})")
    with comm.inside("edit"):
        full_tensors = {
            model: {info: _full(model, info) for info in params} for model, params in chosen.items()
        }
    try:
        with contextlib.ExitStack() as swaps, torch.no_grad():
            for model, values in full_tensors.items():
                swaps.enter_context(_swapped_in(model, values))
            yield
            results = {model: {info: _result(info) for info in params} for model, params in chosen.items()}
    except Exception as error:
        # After a mismatch the others have had the same error, and wait no more.
        if not isinstance(error, RankMismatchError):
            comm.roll_call("the end of edit", [True])
        raise
    if failed := [rank for rank, (flag,) in enumerate(comm.roll_call("the end of edit", [False])) if flag]:
        raise RankMismatchError(
            f"An error in strategy.edit on {name_ranks(failed)} left the weights unchanged."
        )
    for model, values in results.items():
        for value in values.values():
            comm.broadcast_(value)
        model.assign(values)
        if model.buffer_sync and any(isinstance(target, nn.Module) for target in targets):
            model.buffer_sync.follow_coordinator()


def _find_params(state: TrainingState, targets: tuple[Any, ...]) -> dict[PreparedModel, list[ParamInfo]]:
    """In the order of the models and of their parameters, which is the same on all ranks."""
    if not targets:
        raise ConfigError(f"edit needs something to edit. {RIGHT_CALL}")
    found: set[ParamInfo] = set()
    for target in map(uncompiled, targets):
        is_module = isinstance(target, nn.Module)
        infos = [state.find_param(tensor) for tensor in (target.parameters() if is_module else [target])]
        if None in infos or not (infos or any(target in model.module.modules() for model in state.models)):
            raise ConfigError(f"This {type(target).__name__} is no part of a prepared model. {RIGHT_CALL}")
        found.update(info for info in infos if info)
    chosen = {model: [info for info in model.params if info in found] for model in state.models}
    return {model: params for model, params in chosen.items() if params}


def _full(model: PreparedModel, info: ParamInfo) -> torch.Tensor:
    """A copy of the master weights on this rank's device. Collective."""
    with model.unguarded():
        return model.mesh.comm.gather_full(model.engine.masters[info]).to(info.master_dtype)


@contextlib.contextmanager
def _swapped_in(model: PreparedModel, values: dict[ParamInfo, torch.Tensor]) -> Iterator[None]:
    held = {info: info.current() for info in values}
    model.guard.editing = {info: nn.Parameter(values[info], held[info].requires_grad) for info in values}
    # The caller may still hold the parameters that the model had a moment ago.
    interceptor = model.guard.interceptor(values)
    interceptor.set()
    for info, parameter in model.guard.editing.items():
        info.put(parameter)
    try:
        yield
    finally:
        interceptor.lift()
        model.guard.editing = {}
        for info, parameter in held.items():
            info.put(parameter)


def _result(info: ParamInfo) -> torch.Tensor:
    value = info.current().detach()
    if value.shape != info.shape:
        raise LockstepError(
            f"strategy.edit can't change the shape of {abridge(info.names)} from {info.shape} to "
            f"{tuple(value.shape)}. Resize layers before prepare."
        )
    return value.to(info.master_dtype)
