"""`strategy.offloaded`: a model's whole state on the host for a while, in the same way on every backend."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lockstep.errors import ConfigError, LockstepError
from lockstep.internals import bitsandbytes
from lockstep.internals.tensor_data import raw_data
from lockstep.internals.torch import outside_torch_functions
from lockstep.strategies.training.model import PreparedModel
from lockstep.strategies.training.state import TrainingState

RIGHT_CALL = "offloaded(model, reference)"
# The engine's methods that a call of the model, `backward` and `step` don't stand in front of.
REFUSED = {"gathered": "called", "gradients": "asked for its gradients"}


@contextlib.contextmanager
def offloaded(state: TrainingState, modules: Sequence[Any]) -> Iterator[None]:
    if not modules:
        raise ConfigError(f"offloaded needs the models that are to leave the device. Call {RIGHT_CALL}.")
    named = [state.model(module, RIGHT_CALL).module for module in modules]
    for model in list(state.models):
        if model.guard.editing or model.guard.is_lifted:
            raise LockstepError(
                "strategy.offloaded can't be used inside a forward pass, a backward pass, a step or strategy.edit. "
                "Move it before or after."
            )
        if model.module in named:
            model.refresh()
    chosen = {number: model for number, model in enumerate(state.models, 1) if model.module in named}
    state.comm.roll_call(f"offloaded, with the prepared models {list(chosen)}")
    with contextlib.ExitStack() as stack:
        for model in chosen.values():
            stack.enter_context(_on_host(state, model))
        yield


@contextlib.contextmanager
def _on_host(state: TrainingState, model: PreparedModel) -> Iterator[None]:
    # It may still be there from a block at whose end the device had no room.
    if not model.is_offloaded:
        model.guard.pass_on_writes()
        model.guard.audit.collect()
        _leave(state, model)
    model.offload_depth += 1
    try:
        yield
    finally:
        model.offload_depth -= 1
        if not model.offload_depth:
            _come_back(model)


def _leave(state: TrainingState, model: PreparedModel) -> None:
    engine, guard, patches = model.engine, model.guard, model.offload_patches
    with torch.inference_mode(False), outside_torch_functions():
        # The model's own parameters must keep their device, so these aliases stand in for them.
        weights = {info: raw_data(info.parameter) for info in model.params}
        masters = {info: shard.like(raw_data(shard.data)) for info, shard in engine.masters.items()}
        tensors = [*weights.values(), *(shard.data for shard in masters.values())]
        model.mirror.leave([*tensors, *_other_tensors(state, model)], engine.scratch_tensors())
    guard.hold_on_host(weights, patches)
    patches.on_undo(engine.masters.update, dict(engine.masters))
    engine.masters.update(masters)
    for method, action in REFUSED.items():
        patches.replace(engine, method, functools.partial(guard.status.require_on_device, action))


def _other_tensors(state: TrainingState, model: PreparedModel) -> Iterator[torch.Tensor]:
    yield from model.engine.state_tensors()
    if update := state.find_update(model.module):
        for member in update.optimizer.members:
            yield from member.state_tensors()
    for average in model.averages:
        yield from (shard.data for shard in average.shards_by_param.values())
    # Models may share a module that has no parameters, such as a table of rotary embeddings.
    others = [each for each in state.models if each is not model and not each.is_offloaded]
    shared = {id(buffer) for each in others for buffer in each.module.buffers()}
    yield from (buffer for buffer in model.module.buffers() if id(buffer) not in shared)
    yield from model.buffer_sync.agreed_values() if model.buffer_sync else ()
    for layer in model.four_bit_layers.values():
        yield from bitsandbytes.live_scales(layer)


def _come_back(model: PreparedModel) -> None:
    try:
        model.come_back()
    except torch.OutOfMemoryError as error:
        error.add_note(
            "The device has no room for a model at the end of strategy.offloaded. It stays on the host, where it can "
            "be saved. Free the device's memory inside the block; the end of the next such block tries again."
        )
        raise
