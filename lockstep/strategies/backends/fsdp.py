"""FSDP2 and HSDP: parameters are sharded on dim 0.

Each block all-gathers its weights and reduce-scatters its gradients.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from lockstep.config import StrategyConfig
from lockstep.internals import fsdp as internals
from lockstep.internals.torch import outside_subclasses
from lockstep.models.blocks import blocks_to_shard
from lockstep.models.compute_weights import ComputeWeights
from lockstep.models.hooks import GradientHooks
from lockstep.models.parameters import (
    COMPUTE_TYPES,
    ParamInfo,
    all_reduce_gradients,
    keep_on_first_replica,
)
from lockstep.ranks.communicator import Communicator
from lockstep.shards import Shard
from lockstep.strategies.backends import fsdp_gloo
from lockstep.strategies.backends.base import Backend, BackwardMode, Engine, ModelPlan
from lockstep.strategies.backends.fsdp_offload import HostGradients, pinning_exactly
from lockstep.strategies.backends.sharded import ShardedEngine
from lockstep.strategies.backends.tracker import BlockUnit, UnshardTracker
from lockstep.transfers import wait_for_stream


class FsdpRoot(nn.Module):
    """FSDP's root, so that the model keeps its class. It has the parameters that are in no block."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)


class FsdpUnit(BlockUnit):
    def __init__(
        self,
        block: nn.Module | None,
        group: internals.ParamGroup | None,
        shards: dict[ParamInfo, Any],
        plan: ModelPlan,
        *,
        stays_unsharded: bool,
        offloads: bool,
    ) -> None:
        super().__init__(block, list(shards), plan, stays_unsharded=stays_unsharded)
        if group:
            group.unshard_into({id(shard): info.parameter for info, shard in shards.items()})
        # None for a root whose parameters are all in blocks.
        self.group = group
        if group and fsdp_gloo.serves(plan, self.params):
            group.replace_collectives(fsdp_gloo.AllGather(), fsdp_gloo.ReduceScatter(), fsdp_gloo.copy_in)
        self._trained_ids = {id(shard) for info, shard in shards.items() if info.is_trained}
        self._keeps_own_gradients = plan.mesh.gradient.size == 1 and not offloads
        self._prefetches_forward = plan.config.fsdp.forward_prefetch

    @property
    def awaits_all_reduce(self) -> bool:
        return self.group is not None and self.group.partial_sum is not None

    def prefetch_size(self, is_backward: bool) -> float:
        return is_backward or self._prefetches_forward

    def start_gather(self, is_backward: bool) -> None:
        if self.group:
            self.group.start_gather(is_prefetched=bool(self.prefetch_size(is_backward)))

    def finish_gather(self, is_backward: bool) -> None:
        if self.group:
            self.group.finish_gather(is_prefetched=bool(self.prefetch_size(is_backward)))

    def reshard(self) -> None:
        if self.group:
            self.group.reshard()

    def reduce(self) -> None:
        assert self.group is not None
        self.group.complete_gradients(self._trained_ids)
        if self._keeps_own_gradients:
            self.group.hand_over_gradients()
        else:
            self.group.reduce()


class FsdpEngine(ShardedEngine):
    gradient_divisor = 1

    def __init__(self, plan: ModelPlan, tracker: UnshardTracker) -> None:
        super().__init__(plan, tracker)
        settings = plan.config.fsdp
        # FSDP keeps one copy of each shard, which is the optimizer's, so the two offload together.
        offloads = plan.offload or plan.config.offload_optimizer
        has_room = bool(self.trained) and not offloads
        fits_weights = has_room and plan.fits_whole(plan.weight_bytes)
        fits_gradients = has_room and plan.fits_whole(4 * sum(info.numel for info in self.trained))
        reshards = (
            not fits_weights if settings.reshard_after_forward is None else settings.reshard_after_forward
        )
        self._keeps_weights = fits_weights and not reshards
        self._keeps_gradients = (
            fits_gradients if settings.sync_each_batch is None else not settings.sync_each_batch
        )

        # Under offload, the sums that wait for HSDP's all-reduce would take the memory that it is meant to save.
        self._all_reduces_once = self.mesh.replicate.size > 1 and not offloads

        attributes = {module: (type(module), set(vars(module))) for module in plan.module.modules()}
        self._replicated = self._shard(offloads)
        self._replicated_trained = [info.parameter for info in self._replicated if info.is_trained]
        self._are_replicated_reduced = False
        self.compute_weights = ComputeWeights(self._replicated, self.comm.device, lasting=bool(self.trained))
        self._state = internals.RootState(self.native)
        self._state.leave_modules_plain(attributes, plan.patches)
        self._sharded: dict[ParamInfo, Any] = {
            info: info.current() for info in plan.params if info not in self._replicated
        }
        self.masters = {info: self._local_rows(info) for info in self._sharded}
        for info, master in self.masters.items():
            info.fill_shard(self.comm, master)
        self.masters |= {info: info.as_replica(self.mesh) for info in self._replicated}

        units = [
            FsdpUnit(
                unit.block,
                self._state.groups.get(unit.block or self.native),
                {info: self._sharded[info] for info in unit.params if info in self._sharded},
                plan,
                stays_unsharded=bool(self.trained) and (unit.block is None or not reshards),
                offloads=offloads,
            )
            for unit in plan.units
        ]
        for info in self._sharded:
            for module, name in info.places:
                # As FSDP did with the shard, since a recurrent layer keeps a second list of its weights.
                setattr(module, name, info.parameter)
        self._hook_gradients()
        self.adopt([*units[:-1]], units[-1])
        leaves_gpu = offloads and self.comm.device.type == "cuda"
        self._host_gradients = [
            HostGradients(u.group) for u in units if leaves_gpu and u.is_trained and u.group
        ]

    def _shard(self, offloads: bool) -> list[ParamInfo]:
        """Returns the parameters that FSDP can't take, and which stay replicated: scalars and odd types."""
        plan = self.plan
        floats = [info.compute_dtype for info in plan.params if info.compute_dtype.is_floating_point]
        compute = COMPUTE_TYPES[plan.config.mixed_precision]
        compute = compute if compute in floats or not floats else floats[0]
        replicated = [info for info in plan.params if not _can_shard(info, compute)]
        for info in replicated:
            info.materialize(self.comm, self.comm.device)
        reduce = torch.promote_types(compute, torch.float32)
        options: dict[str, Any] = {
            "mesh": self.mesh.device_mesh(self.mesh.replicate, self.mesh.shard),
            "mp_policy": MixedPrecisionPolicy(compute, reduce, cast_forward_inputs=False),
            "offload_policy": CPUOffloadPolicy(self.comm.device.type == "cuda")
            if offloads
            else OffloadPolicy(),
            "ignored_params": set(plan.module.parameters())
            - {i.parameter for i in plan.params if i not in replicated},
        }
        self.native = FsdpRoot(plan.module)
        for unit in plan.units:
            for info in unit.params:
                if info not in replicated:
                    info.set_aside(self.comm.device, info.master_dtype)
            module: Any = unit.block or self.native
            has_integers = not all(info.master_dtype.is_floating_point for info in unit.params)
            with (
                pinning_exactly(),
                internals.IntegersStayFrozen() if has_integers else contextlib.nullcontext(),
            ):
                fully_shard(module, **options)
            module.set_gradient_divide_factor(1)
            module.set_force_sum_reduction_for_comms(True)
            for info in unit.params:
                if info.current() is not info.parameter:
                    # FSDP has its shard, and the blank may go.
                    info.parameter.data = info.parameter.new_empty(0)
        return replicated

    def _local_rows(self, info: ParamInfo) -> Shard:
        rows = math.ceil(info.shape[0] / self.mesh.shard.size)
        first_row = min(rows * self.mesh.shard.rank, info.shape[0])
        data = internals.local_tensor(self._sharded[info]).view(-1)
        width = math.prod(info.shape[1:])
        return self.mesh.sharded(data, info.shape, first_row * width, chunk=rows * width)

    def _hook_gradients(self) -> None:
        self.grad_hooks = GradientHooks([info.parameter for info in self.trained])
        by_id = {
            key: add for group in self._state.groups.values() for key, add in group.accumulators().items()
        }
        self._accumulators = [by_id.get(id(self._sharded.get(info))) for info in self.trained]
        self._is_accumulating = False

    def _on_gradient(self, index: int) -> None:
        super()._on_gradient(index)
        # A gradient that is reduced at once needs no wider type.
        if self._is_accumulating and (accumulate := self._accumulators[index]):
            with outside_subclasses():
                accumulate()

    @contextlib.contextmanager
    def backward_pass(self, mode: BackwardMode) -> Iterator[None]:
        if mode.is_target:
            self._reopen_replicated()
        self._is_accumulating = self._keeps_gradients and (self._owes_reduction or not mode.is_last)
        with self._deferring_all_reduce(mode), super().backward_pass(mode):
            yield

    @contextlib.contextmanager
    def _deferring_all_reduce(self, mode: BackwardMode) -> Iterator[None]:
        """Under HSDP, passes before the last only reduce-scatter within the shard group, which is one machine."""
        defers = self._all_reduces_once and mode.is_target and not mode.is_last
        if self._all_reduces_once and mode.is_target and mode.is_last:
            # Also a block that no rank uses in this pass.
            for unit in self.units:
                unit.has_gradient |= isinstance(unit, FsdpUnit) and unit.awaits_all_reduce
        with self._state.without_all_reduce() if defers else contextlib.nullcontext():
            yield
        self._owes_reduction |= defers and self.may_be_differentiated

    def _reopen_replicated(self) -> None:
        if self._are_replicated_reduced:
            keep_on_first_replica(self._replicated_trained, self.mesh)
            self._are_replicated_reduced = False

    def before_all_gathers(self) -> None:
        self._state.wait_for_new_weights()

    def after_forward_pass(self) -> None:
        self._state.finish_forward()

    def _spent_by_backward(self) -> list[BlockUnit]:
        is_over = self._mode.is_target and (self._reduces() or not self._keeps_weights)
        return self.units if is_over else []

    def _finish_reductions(self) -> None:
        self._state.finish_backward()

    def _gradient_shards(self) -> list[torch.Tensor | None]:
        if self._replicated_trained and not self._are_replicated_reduced:
            all_reduce_gradients(self._replicated_trained, self.mesh.gradient.comm)
            self._are_replicated_reduced = True
        on_host = {key: view for block in self._host_gradients for key, view in block.by_parameter.items()}
        if on_host:
            wait_for_stream(self.comm.device)

        def gradient_of(info: ParamInfo) -> torch.Tensor | None:
            if (sharded := self._sharded.get(info)) is None:
                return info.parameter.grad
            if sharded.grad is None:
                return on_host.get(id(sharded))
            return internals.local_tensor(sharded.grad).view(-1)

        return [gradient_of(info) for info in self.trained]

    def _clear_gradients(self) -> None:
        for group in self._state.groups.values():
            group.clear_gradients()
        for gradients in self._host_gradients:
            gradients.clear()
        for info in self._replicated:
            info.parameter.grad = None
        self._are_replicated_reduced = False

    def state_tensors(self) -> list[torch.Tensor]:
        return super().state_tensors() + [
            each for group in self._state.groups.values() for each in group.gradients()
        ]

    def release(self) -> None:
        super().release()
        for unit in self.units:
            unit.group = None  # type: ignore[attr-defined]
        del self._state, self._sharded, self._accumulators, self._host_gradients
        self.native = None

    def _publish_shards(self) -> None:
        """FSDP all-gathers straight from the master weights."""


def _can_shard(info: ParamInfo, compute: torch.dtype) -> bool:
    is_number = info.compute_dtype.is_floating_point or info.compute_dtype.is_complex
    return bool(info.shape) and info.numel > 0 and (info.compute_dtype == compute or not is_number)


class FsdpBackend(Backend):
    shards_optimizer = True
    shards_weights = True

    def __init__(self, comm: Communicator, config: StrategyConfig) -> None:
        super().__init__(comm, config)
        self._tracker = UnshardTracker(comm, config)

    def backward_pass(
        self, loss: torch.Tensor, retain_graph: bool
    ) -> contextlib.AbstractContextManager[None]:
        return self._tracker.backward_pass(loss, retain_graph)

    def blocks_to_shard(self, model: nn.Module) -> list[nn.Module]:
        return blocks_to_shard(model, self.config.fsdp)

    def create_engine(self, plan: ModelPlan) -> Engine:
        return FsdpEngine(plan, self._tracker)
