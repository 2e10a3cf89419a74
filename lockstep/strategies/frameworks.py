"""The members of a strategy that a framework built on Lockstep needs, beyond the loop."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep.data.batches import map_tensors, tensors_in
from lockstep.errors import ConfigError
from lockstep.ranks.team import Team
from lockstep.strategies.current import also_on_class
from lockstep.strategies.training import Training


class FrameworkSupport(Training):
    @classmethod
    def is_available(cls) -> bool:
        """Whether this class can run on this machine."""
        return True

    @also_on_class
    def is_model_parallel(self) -> bool:
        """Whether weights are sharded, so that every rank must join each forward pass."""
        return self is not None and self._roster.backend.shards_weights

    def allow_gradient_accumulation(self) -> bool:
        return True

    def allow_mixed_precision(self) -> bool:
        """Whether the caller may bring its own autocast and scaler. No: `step` would see scaled gradients."""
        return False

    def allow_clip_gradients(self) -> bool:
        """Whether `p.grad` holds the whole, unscaled gradient, once `wait_optimizer_synced` has returned."""
        return not self._roster.backend.shards_optimizer and self.config.mixed_precision != "fp16"

    def prepare_before_load(self) -> bool:
        return True

    def prepare_for_inference(self, model: nn.Module) -> nn.Module:
        """The model without a training wrapper, which is the model itself: `prepare` adds none."""
        return _require_module(model, "prepare_for_inference(model)")

    def set_batch_size(self, model: nn.Module, batch_size: int) -> None:
        """Set the micro-batch size for batches that don't come from a prepared loader."""
        _require_module(model, "set_batch_size(model, batch_size)")
        if not isinstance(batch_size, int) or isinstance(batch_size, bool) or batch_size < 1:
            raise ConfigError(f"The batch size must be a whole number from 1 up, not {batch_size!r}.")
        self._window_size(batch_size)
        self._micro_batch_size = batch_size

    def sync_model(self, model: nn.Module) -> None:
        """Give all ranks the coordinator's buffers, and its weights unless they are sharded. Collective."""
        team = self.team
        prepared = self._roster.find_model(_require_module(model, "sync_model(model)"))
        team.roll_call("sync_model")
        if prepared is None:
            tensors = [*model.parameters(), *model.buffers()]
        else:
            tensors = [shard.data for shard in prepared.shards().values() if shard.replicas == team.size]
        for tensor in tensors:
            _broadcast_bulk(team, tensor)
        if prepared is not None:
            prepared.publish()

    def sync_optimizer(self, optimizer: Optimizer) -> None:
        """Give all ranks the coordinator's settings, and its state where that is not sharded. Collective."""
        if not isinstance(optimizer, Optimizer):
            raise ConfigError(
                f"Expected an optimizer, not a {type(optimizer).__name__}: sync_optimizer(optimizer)."
            )
        team = self.team
        team.roll_call("sync_optimizer")
        if self._roster.find_update(optimizer) and self._roster.backend.shards_optimizer:
            own = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
            for group, settings in zip(optimizer.param_groups, team.broadcast_object(own), strict=True):
                group.update(settings)
        elif team.size > 1:
            state = _coordinators_state(team, optimizer.state_dict())
            if team.rank:
                optimizer.load_state_dict(state)

    @also_on_class
    def gather_all_tensors_fn(self) -> Callable[..., list[torch.Tensor]]:
        """A `dist_sync_fn` for torchmetrics: one tensor from each data-parallel rank.

        It can't take filler out of a sum. Use `prepare_metric`, or skip updates where `is_filler()`.
        """

        def gather_all_tensors(result: torch.Tensor, group: object = None) -> list[torch.Tensor]:
            return [result] if self is None else self._data.for_each_data_rank(self.allgather(result))

        return gather_all_tensors

    @also_on_class
    def extract_model_for_serialization(self, model: nn.Module) -> nn.Module | None:
        """A plain, whole CPU copy on the coordinator, ready to pickle, and None elsewhere. Collective."""
        _require_module(model, "extract_model_for_serialization(model)")
        prepared = None if self is None else self._roster.find_model(model)
        if prepared is None:
            return model
        self.team.roll_call("extract_model_for_serialization")
        masters = prepared.engine.masters
        weights: dict[str, Any] = {slot.name: self.team.assemble(masters[slot]) for slot in prepared.slots}
        if not self.is_coordinator():
            return None
        weights = {slot.name: weights[slot.name].to(slot.master_dtype) for slot in prepared.slots}
        return prepared.blueprint.build(prepared.slots, weights)

    @classmethod
    def replace_model_from_serialization(cls, state: nn.Module | None) -> nn.Module:
        """The model in what `extract_model_for_serialization` returned. It needs no strategy."""
        if not isinstance(state, nn.Module):
            raise ConfigError(
                f"Expected what extract_model_for_serialization returned on the coordinator (rank 0), not "
                f"{'None, which the other ranks get' if state is None else type(state).__name__}."
            )
        return state

    @classmethod
    def get_ray_trainer_backend(cls, **kwargs: Any) -> Any:
        """The `torch_config` of a Ray `TorchTrainer` whose workers will create a strategy."""
        from lockstep.strategies import ray_setup

        return ray_setup.torch_config(**kwargs)

    @classmethod
    def get_trainer_cls(cls, backend_config: Any) -> tuple[type, Mapping[str, Any]]:
        """Ray's trainer class, and the keyword arguments that hand it `backend_config`."""
        from lockstep.strategies import ray_setup

        return ray_setup.trainer_class(), {"torch_config": ray_setup.require_torch_config(backend_config)}

    def engine(self, model: nn.Module) -> Any:
        """The backend's own object behind a prepared model, to look at; None where there is none."""
        return self._roster.model(model, "engine(model)").engine.native

    def gathered(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Hold a sharded model's whole weights, so that ranks may make different forward passes inside.

        Entering is collective. It is for inference, such as a sampling loop of one's own.
        """
        return self._roster.model(model, "gathered(model)").engine.gathered()

    def release(self, model: nn.Module) -> None:
        """Forget a prepared model and its optimizer, so that their memory can be freed."""
        self._roster.release(self._roster.model(model, "release(model)"))


def _broadcast_bulk(team: Team, tensor: torch.Tensor) -> None:
    """In place, and over the device's process group also for a tensor in host memory."""
    sent = tensor.detach().to(team.bulk_device)
    team.broadcast_(sent)
    if sent.device != tensor.device:
        tensor.detach().copy_(sent)


def _coordinators_state(team: Team, state: Any) -> Any:
    """Only the structure is pickled. The other ranks get the tensors in host memory."""
    outline = team.broadcast_object(
        map_tensors(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), state)
    )
    if team.rank:
        state = map_tensors(lambda tensor: torch.empty_like(tensor, device="cpu"), outline)
    for tensor in tensors_in(state):
        _broadcast_bulk(team, tensor)
    return state


def _require_module(model: object, right_call: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"Expected a model, not a {type(model).__name__}. Call it as {right_call}.")
    return model
