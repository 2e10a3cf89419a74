"""FSDP2 and HSDP: parameters are sharded on dim 0.

Each block all-gathers its weights and reduce-scatters its gradients.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from lockstep.data.batches import replace_tensors, tensors_in
from lockstep.errors import LockstepError
from lockstep.internals import fsdp as internals
from lockstep.internals.torch import copy_tensor_hooks, tensor_hooks, untie_from_base
from lockstep.overrides import Hook
from lockstep.shards import Shard
from lockstep.strategies.backends.base import (
    PASS_THROUGH,
    Backend,
    BackwardMode,
    Engine,
    ModelPlan,
    ShardedEngine,
)
from lockstep.strategies.backends.fsdp_offload import HostGradients
from lockstep.strategies.backends.replicated import all_reduce_gradients, keep_on_first_replica
from lockstep.strategies.models.blocks import blocks_to_shard
from lockstep.strategies.models.hooks import GradientHooks, refuse_double_backward
from lockstep.strategies.models.parameters import COMPUTE_TYPES, ComputeWeights, ParamInfo
from lockstep.transfers import wait_for_stream


class FsdpRoot(nn.Module):
    """FSDP's root. Any method of the model or of a part can run through it, with the root's weights all-gathered."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class FsdpEngine(ShardedEngine):
    gradient_divisor = 1

    def __init__(self, plan: ModelPlan) -> None:
        super().__init__(plan)
        settings = plan.config.fsdp
        # FSDP keeps one copy of each shard, which is the optimizer's, so the two offload together.
        offloads = plan.offload or plan.config.offload_optimizer
        has_room = bool(self.trained) and not offloads
        fits_weights = has_room and plan.fits_whole(plan.weight_bytes)
        fits_gradients = has_room and plan.fits_whole(4 * sum(info.numel for info in self.trained))
        self._reshards = (
            not fits_weights if settings.reshard_after_forward is None else settings.reshard_after_forward
        )
        self._reshards |= not self.trained
        self._keeps_weights = fits_weights and not self._reshards
        self._keeps_gradients = (
            fits_gradients if settings.sync_each_batch is None else not settings.sync_each_batch
        )

        self._replicated = self._shard(offloads)
        self._replicated_trained = [info.parameter for info in self._replicated if info.is_trained]
        self._compute_weights = ComputeWeights(self._replicated, self.comm.device, lasting=bool(self.trained))
        self._root = internals.RootState(self.native)
        self._sharded: dict[ParamInfo, Any] = {
            info: info.current() for info in plan.params if info not in self._replicated
        }
        self.masters = {info: self._local_rows(info) for info in self._sharded}
        for info, master in self.masters.items():
            info.fill_shard(self.comm, master)
        self.masters |= {info: info.as_replica(self.mesh) for info in self._replicated}
        self._trained_ids = {id(self._sharded[info]) for info in self.trained if info in self._sharded}
        self._hook_unsharded_parameters()

        self._unreduced: set[internals.ParamGroup] = set()
        self._are_replicated_reduced = False
        for group in self._root.groups:
            group.keep_freezes()
            group.before_post_backward(self._decide_post_backward)
        leaves_gpu = offloads and self.comm.device.type == "cuda"
        self._host_gradients = [HostGradients(group) for group in self._groups_with_gradients if leaves_gpu]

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
            "ignored_params": {info.parameter for info in replicated},
        }
        self.native = FsdpRoot(plan.module)
        self._blocks: list[Any] = [unit.block for unit in plan.units[:-1]]
        for unit in plan.units:
            for info in unit.params:
                if info not in replicated:
                    info.set_aside(self.comm.device, info.master_dtype)
            module: Any = unit.block or self.native
            module.register_forward_hook(Hook(lambda _, __, output: replace_tensors(untie_from_base, output)))
            fully_shard(module, reshard_after_forward=self._reshards and module is not self.native, **options)
            module.set_gradient_divide_factor(1)
            module.set_force_sum_reduction_for_comms(True)
            for info in unit.params:
                if info.current() is not info.parameter:
                    # An optimizer that was built earlier, or the user, may still hold the old parameter.
                    info.parameter.data = info.parameter.new_empty(0)
        for block, following in itertools.pairwise(self._blocks) if plan.config.fsdp.forward_prefetch else ():
            block.set_modules_to_forward_prefetch([following])
        return replicated

    def _local_rows(self, info: ParamInfo) -> Shard:
        rows = math.ceil(info.shape[0] / self.mesh.shard.size)
        first_row = min(rows * self.mesh.shard.rank, info.shape[0])
        data = internals.local_tensor(self._sharded[info]).view(-1)
        return self.mesh.sharded(data, info.shape, first_row * math.prod(info.shape[1:]))

    def _hook_unsharded_parameters(self) -> None:
        unsharded_parameters: dict[int, tuple[Any, Any]] = {}
        for group in self._root.groups:
            unsharded_parameters |= group.unsharded_parameters()
        leaves = [
            unsharded_parameters[id(self._sharded[s])][1] if s in self._sharded else s.parameter
            for s in self.trained
        ]
        for info, leaf in zip(self.trained, leaves, strict=True):
            copy_tensor_hooks(info.parameter, leaf)
        self.grad_hooks = GradientHooks(leaves)
        self._groups_with_gradients = {
            g for g in self._root.groups if self._trained_ids & g.unsharded_parameters().keys()
        }

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        calls = self._root.count_calls()
        try:
            # On a GPU, FSDP would move arguments that it can see, and rebuild their containers.
            output = self._compute_weights.call(self.native, functools.partial(function, *args, **kwargs))
        except BaseException:
            self._root.abandon_pass()
            raise
        differentiable = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        if torch.is_grad_enabled() and (differentiable or self.trained):
            self._holds_weights = True
            for tensor in differentiable:
                tensor.register_hook(refuse_double_backward)
        else:
            self._root.forget_calls(since=calls)
            if not self._holds_weights:
                self._reshard()
        return output

    @contextlib.contextmanager
    def backward_pass(self, mode: BackwardMode) -> Iterator[None]:
        self._mode = mode
        if mode.is_target and self._are_replicated_reduced:
            keep_on_first_replica(self._replicated_trained, self.mesh)
            self._are_replicated_reduced = False
        try:
            with self._compute_weights.in_place_if_kept():
                yield
        except BaseException:
            self._root.abandon_pass()
            raise
        finally:
            self._mode = PASS_THROUGH

    def _decide_post_backward(self, group: internals.ParamGroup) -> None:
        mode = self._mode
        if mode.is_target and group in self._groups_with_gradients:
            self._unreduced.add(group)
        waits = self._keeps_gradients and (not mode.is_last or group.awaits_another_backward())
        reduces = (mode.is_target or mode.is_last) and group in self._unreduced and not waits
        if reduces:
            self.order.note("reduce", self._root.groups.index(group))
            group.complete_gradients(self._trained_ids)
            self._unreduced.remove(group)
        keeps = self._gathered_depth > 0 or (self._keeps_weights and not reduces)
        group.set_post_backward(reduce=reduces, reshard=not keeps)
        self._holds_weights = self._keeps_weights

    def gradients(self) -> list[torch.Tensor | None]:
        if hooked := [info.name for info, sharded in self._sharded.items() if tensor_hooks(sharded)]:
            raise LockstepError(
                f"A gradient hook on {hooked[0]} was never called. Under FSDP, register it before prepare."
            )
        if self._unreduced:
            self._root.forget_calls(since=0)
            with (
                self.backward_pass(BackwardMode(is_target=False, is_last=True, overlaps=False)),
                torch.no_grad(),
            ):
                self._root.finish_backward()
        if self._replicated_trained and not self._are_replicated_reduced:
            all_reduce_gradients(self._replicated_trained, self.mesh.gradient_comm)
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

    def clear_gradients(self) -> None:
        for group in self._root.groups:
            group.clear_gradients()
        for gradients in self._host_gradients:
            gradients.clear()
        for info in self._replicated:
            info.parameter.grad = None
        self._unreduced.clear()
        self._are_replicated_reduced = False

    def publish(self, *, everything: bool) -> None:
        self._compute_weights.drop()
        self._holds_weights = False
        for group in self._root.groups:
            group.reshard()
        if self._gathered_depth:
            self._begin_gathered()

    def _begin_gathered(self) -> None:
        self._set_reshard_after_forward(False)
        self._root.wait_for_new_weights()
        for group in self._root.groups:
            group.gather()

    def _end_gathered(self) -> None:
        self._set_reshard_after_forward(self._reshards)
        if not (self._holds_weights and self._keeps_weights):
            self._reshard()

    def _reshard(self) -> None:
        for group in self._root.groups if not self._gathered_depth else ():
            group.reshard()

    def _set_reshard_after_forward(self, reshards: bool) -> None:
        for block in self._blocks:
            block.set_reshard_after_forward(reshards, recurse=False)


def _can_shard(info: ParamInfo, compute: torch.dtype) -> bool:
    is_number = info.compute_dtype.is_floating_point or info.compute_dtype.is_complex
    return bool(info.shape) and info.numel > 0 and (info.compute_dtype == compute or not is_number)


class FsdpBackend(Backend):
    shards_optimizer = True
    shards_weights = True

    def blocks_to_shard(self, model: nn.Module) -> list[nn.Module]:
        return blocks_to_shard(model, self.config.fsdp)

    def create_engine(self, plan: ModelPlan) -> Engine:
        return FsdpEngine(plan)
