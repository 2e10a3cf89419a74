"""A parameter that is not the full master weights, as a `ShardedTensor`."""

import weakref
from typing import Any

import torch

from lockstep.errors import LockstepError
from lockstep.internals.tensor_data import raw_data
from lockstep.internals.torch import outside_torch_functions, storage_id
from lockstep.models.parameters import ParamInfo
from lockstep.models.records import Holding, ParamRecord
from lockstep.parallel.splits import LAYER_WEIGHTS
from lockstep.shards import Shard, cut_box
from lockstep.strategies.backends.base import Engine
from lockstep.strategies.guards.audit import WriteAudit
from lockstep.strategies.guards.sharded_tensor import ShardedTensor, TensorRequests
from lockstep.strategies.guards.writes import WriteCounter
from lockstep.transfers import wait_for_stream


class ModelStatus:
    """What a model's owner, its guard and its weights all go by."""

    def __init__(self) -> None:
        # Whether it has had a `backward` and no `step` since.
        self.is_mid_update = False
        # Whether an average stands in for the weights.
        self.is_averaged = False
        self.is_offloaded = False
        # While it is, each parameter's values, since its own memory is freed.
        self.on_host: dict[ParamInfo, torch.Tensor] = {}
        # The weights of which the user holds ordinary copies.
        self.handed_out: dict[ShardedWeight, None] = {}
        self.copies_by_storage: weakref.WeakValueDictionary[object, HandedOut] = weakref.WeakValueDictionary()

    def on_alias(self, alias: torch.Tensor) -> None:
        if (
            self.handed_out
            and (copy := self.copies_by_storage.get(storage_id(alias)))
            and copy.storage() is not None
        ):
            copy.counters.append(WriteCounter(alias))

    def on_assignment(self, tensor: torch.Tensor, value: torch.Tensor) -> bool:
        return False

    def require_writable(self) -> None:
        self.require_on_device("trained, edited or loaded, and neither can its average")
        self.require_own_weights()

    def require_on_device(self, action: str) -> None:
        if self.is_offloaded:
            raise LockstepError(
                f"Inside `with strategy.offloaded(model):` the model is on the host, so it can't be {action}. Do that "
                "before or after. It can be saved and exported, and iter_full_weights works."
            )

    def require_own_weights(self) -> None:
        if self.is_averaged:
            raise LockstepError(
                "Inside `with ema.applied():` the model holds the average, so it can't be trained, edited or loaded, "
                "and the average can't be updated or saved. Do that before or after."
            )


class HandedOut:
    """A full copy that the user holds as an ordinary tensor, such as a value of a state dict."""

    def __init__(self, full: torch.Tensor) -> None:
        # Until the model's next call, a write to it can still be passed on.
        self.full: torch.Tensor | None = full
        self.storage = weakref.ref(full.untyped_storage())
        # Its own, and one for each result of `data`.
        self.counters = [WriteCounter(full)]

    def was_written(self) -> bool:
        return any([counter.was_written() for counter in self.counters])  # noqa: C419 (each must be read)


class ShardedWeight(ShardedTensor):
    def __init__(
        self,
        ranks: TensorRequests,
        index: int,
        record: ParamRecord,
        engine: Engine,
        audit: WriteAudit,
        status: ModelStatus,
    ) -> None:
        self.info: ParamInfo = engine.plan.params[index]
        super().__init__(ranks, ("weight", index), self.info.name, self.info.shape, self.info.master_dtype)
        self.record = record
        # What stands for the parameter once the model has been prepared again.
        self.successor: ShardedWeight | None = None
        self.handed_out: list[HandedOut] = []
        # An alias that the user keeps must not keep a released engine's memory alive.
        self._engine, self._audit, self._status = weakref.proxy(engine), weakref.proxy(audit), status

    def shard(self) -> Shard:
        return self._engine.masters[self.info]

    def _has_values(self) -> bool:
        return self.record.is_on_this_rank and self.record.has_values()

    def writable_shard(self) -> Shard | None:
        is_shard_all = self.record.holding is Holding.MASTER or not self._has_values()
        return self.shard() if is_shard_all else None

    def in_pass(self) -> torch.Tensor | None:
        return self.record.unshard() if self.is_alive and not self._status.is_offloaded else None

    def local_copy(self) -> torch.Tensor | None:
        record, info = self.record, self.info
        if record.is_part or (
            record.holding is Holding.SHARD and not (self.is_alive and record.has_values_everywhere())
        ):
            return None
        # Under a bridge the other ranks serve the master weights, unless they are amid the collectives of an update.
        is_served = self.is_alive and self.ranks.is_served and not self._status.is_mid_update
        if is_served and record.holding is Holding.COPY and info.compute_dtype != self.dtype:
            return None
        values = raw_data(info.parameter)
        if self.is_alive and self._status.is_offloaded:
            values = self._status.on_host[info].to(values.device)
        return values.to(self.dtype, copy=True, memory_format=torch.contiguous_format)

    def require_on_device(self) -> None:
        self._status.require_on_device("differentiated")

    def before_write(self) -> None:
        self._status.require_writable()
        # An earlier pass may still be uploading offloaded weights.
        wait_for_stream(self.ranks.comm.device)

    def store(self, full: torch.Tensor) -> None:
        super().store(full)
        if self.record.holding is not Holding.MASTER and self._has_values():
            raw_data(self.info.parameter).copy_(cut_box(full, self.record.box))

    def after_write(self) -> None:
        super().after_write()
        self.record.after_write()
        self.handed_out = [each for each in self.handed_out if each.full is not None]
        self._audit.note_new_values([self.info])

    def with_gradient(self, full: torch.Tensor) -> torch.Tensor:
        with outside_torch_functions():
            attached = _FullWeight.apply(self.info.parameter, full, self)
        attached.grad_fn.metadata[LAYER_WEIGHTS] = 1
        return attached

    def hand_out(self, full: torch.Tensor) -> None:
        self.handed_out.append(copy := HandedOut(full))
        self._status.copies_by_storage[storage_id(full)] = copy
        self._status.handed_out[self] = None

    def pass_on_writes(self) -> None:
        for each in list(self.handed_out):
            if not each.was_written():
                continue
            if each.full is None:
                self._audit.lost[self.name] = None
            else:
                self.ranks.write(self, each.full)


class _FullWeight(torch.autograd.Function):
    """The gradient of a weight that was read outside a pass, as for a penalty, goes the way of all others."""

    @staticmethod
    def forward(ctx: Any, parameter: torch.Tensor, full: torch.Tensor, weight: ShardedWeight) -> torch.Tensor:
        ctx.weight = weight
        return full.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        weight = ctx.weight
        while weight.successor:
            weight = weight.successor
        if not (weight.info.is_trained and weight.is_alive):
            return None, None, None
        weight.require_on_device()
        # Autograd accumulates only into a parameter that has its shape.
        weight.record.unshard()
        own = cut_box(gradient, weight.record.box)
        if weight is ctx.weight:
            return own, None, None
        # This graph ends in the node that the parameter had before.
        with outside_torch_functions():
            torch.autograd.backward(weight.info.parameter, own.to(weight.info.parameter.dtype))
        return None, None, None
