"""Giving all ranks the coordinator's model and optimizer, without overwriting a shard."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep.pytree import map_tensors, tensors_in
from lockstep.ranks.communicator import Communicator
from lockstep.strategies.training.state import TrainingState


def sync_model(state: TrainingState, model: nn.Module) -> None:
    state.refresh(model)
    comm, prepared = state.comm, state.live_model(model)
    comm.roll_call("sync_model")
    if prepared is None:
        tensors = [*model.parameters(), *model.buffers()]
    else:
        shards = prepared.shards().values()
        tensors = [shard.data for shard in shards if shard.replicas == comm.size]
    for tensor in tensors:
        _broadcast_bulk(comm, tensor)
    if prepared is not None:
        prepared.publish()


def sync_optimizer(state: TrainingState, optimizer: Optimizer) -> None:
    comm = state.comm
    comm.roll_call("sync_optimizer")
    if state.find_update(optimizer) and state.backend.shards_optimizer:
        own = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
        for group, settings in zip(optimizer.param_groups, comm.broadcast_object(own), strict=True):
            group.update(settings)
    elif comm.size > 1:
        received = _coordinators_state(comm, optimizer.state_dict())
        if comm.rank:
            optimizer.load_state_dict(received)


def _broadcast_bulk(comm: Communicator, tensor: torch.Tensor) -> None:
    """In place, and over the device's process group also for a tensor in host memory."""
    sent = tensor.detach().to(comm.bulk_device)
    comm.broadcast_(sent)
    if sent.device != tensor.device:
        tensor.detach().copy_(sent)


def _coordinators_state(comm: Communicator, state: Any) -> Any:
    """Only the structure is pickled. The other ranks get the tensors in host memory."""
    outline = comm.broadcast_object(
        map_tensors(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), state)
    )
    if comm.rank:
        state = map_tensors(lambda tensor: torch.empty_like(tensor, device="cpu"), outline)
    for tensor in tensors_in(state):
        _broadcast_bulk(comm, tensor)
    return state
