"""FSDP2: each rank holds some rows of every parameter, and blocks are gathered as they run."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from lockstep.config import StrategyConfig
from lockstep.data.batches import replace_tensors, tensors_in
from lockstep.errors import ConfigError, LockstepError
from lockstep.internals import fsdp as internals
from lockstep.internals.torch import copy_gradient_hooks, gradient_hooks, untie_from_base
from lockstep.overrides import Hook
from lockstep.ranks.process_group import ProcessGroupTeam
from lockstep.shards import Shard
from lockstep.strategies.backends.base import BYSTANDER, Backend, Engine, Plan, Role
from lockstep.strategies.backends.fsdp_offload import HostGradients
from lockstep.strategies.backends.replicated import average_gradients, whole_shard
from lockstep.strategies.models.blocks import blocks_to_shard
from lockstep.strategies.models.guards import refuse_double_backward
from lockstep.strategies.models.slots import COMPUTE_TYPES, Slot
from lockstep.strategies.models.taps import GradientTaps
from lockstep.strategies.models.working_copies import WorkingCopies
from lockstep.transfers import wait_for_stream


class Caller(nn.Module):
    """FSDP's root. Any method of the model or of a part can run through it, with the shared weights gathered."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class FsdpEngine(Engine):
    parameters_are_masters = False

    def __init__(self, plan: Plan, mesh: DeviceMesh) -> None:
        super().__init__(plan)
        settings = plan.config.fsdp
        self.can_gather = plan.fits_whole(plan.weight_bytes, part=0.4)
        # FSDP keeps one copy of each shard, which is the optimizer's, so the two offload together.
        offloads = plan.offload or plan.config.offload_optimizer
        has_room = bool(self.trained) and not offloads
        fits_weights = has_room and plan.fits_whole(plan.weight_bytes)
        fits_gradients = has_room and plan.fits_whole(4 * sum(slot.numel for slot in self.trained))
        self._reshards = (
            not fits_weights if settings.reshard_after_forward is None else settings.reshard_after_forward
        )
        self._reshards |= not self.trained
        self._keeps_weights = fits_weights and not self._reshards
        self._keeps_gradients = (
            fits_gradients if settings.sync_each_batch is None else not settings.sync_each_batch
        )

        self._whole = self._shard(mesh, offloads)
        self._copies = WorkingCopies(self._whole, self.team.device, lasting=bool(self.trained))
        self._root = internals.Root(self.native)
        self._sharded: dict[Slot, Any] = {
            slot: slot.current() for slot in plan.slots if slot not in self._whole
        }
        self.masters = {slot: self._local_rows(slot, mesh) for slot in self._sharded}
        for slot, master in self.masters.items():
            slot.deliver(self.team, master)
        self.masters |= {slot: whole_shard(slot, self.team) for slot in self._whole}
        self._trained_ids = {id(self._sharded[slot]) for slot in self.trained if slot in self._sharded}
        self._tap_gathered_parameters()

        self._role = BYSTANDER
        self._unreduced: set[internals.Group] = set()
        self._is_whole_reduced = False
        # Whether gathered weights are still of use, and how many `gathered` contexts are open.
        self._holds_weights = False
        self._pins = 0
        for group in self._root.groups:
            group.keep_freezes()
            group.before_post_backward(self._decide_post_backward)
        leaves_gpu = offloads and self.team.device.type == "cuda"
        self._host_gradients = [HostGradients(group) for group in self._groups_with_gradients if leaves_gpu]

    def _shard(self, mesh: DeviceMesh, offloads: bool) -> list[Slot]:
        """Returns the parameters that FSDP can't take, and which stay whole: scalars and odd types."""
        plan = self.plan
        floats = [slot.compute_dtype for slot in plan.slots if slot.compute_dtype.is_floating_point]
        compute = COMPUTE_TYPES[plan.config.mixed_precision]
        compute = compute if compute in floats or not floats else floats[0]
        whole = [slot for slot in plan.slots if not _can_shard(slot, compute)]
        for slot in whole:
            slot.arrive(self.team, self.team.device)
        reduce = torch.promote_types(compute, torch.float32)
        options: dict[str, Any] = {
            "mesh": mesh,
            "mp_policy": MixedPrecisionPolicy(compute, reduce, cast_forward_inputs=False),
            "offload_policy": CPUOffloadPolicy(self.team.device.type == "cuda")
            if offloads
            else OffloadPolicy(),
            "ignored_params": {slot.parameter for slot in whole},
        }
        self.native = Caller(plan.module)
        self._blocks: list[Any] = [unit.block for unit in plan.units[:-1]]
        for unit in plan.units:
            for slot in unit.slots:
                if slot not in whole:
                    slot.vacate(self.team.device, slot.master_dtype)
            module = unit.block or self.native
            module.register_forward_hook(Hook(lambda _, __, output: replace_tensors(untie_from_base, output)))
            fully_shard(module, reshard_after_forward=self._reshards and module is not self.native, **options)
            for slot in unit.slots:
                if slot.current() is not slot.parameter:
                    # An optimizer that was built earlier, or the user, may still hold the old parameter.
                    slot.parameter.data = slot.parameter.new_empty(0)
        for block, following in itertools.pairwise(self._blocks) if plan.config.fsdp.forward_prefetch else ():
            block.set_modules_to_forward_prefetch([following])
        return whole

    def _local_rows(self, slot: Slot, mesh: DeviceMesh) -> Shard:
        rows = math.ceil(slot.shape[0] / mesh.size(mesh.ndim - 1))
        first_row = min(rows * mesh.get_local_rank(mesh.ndim - 1), slot.shape[0])
        return Shard(
            shape=slot.shape,
            data=internals.local_tensor(self._sharded[slot]).view(-1),
            start=first_row * math.prod(slot.shape[1:]),
            replica=mesh.get_local_rank(0) if mesh.ndim > 1 else 0,
            replicas=mesh.size(0) if mesh.ndim > 1 else 1,
        )

    def _tap_gathered_parameters(self) -> None:
        twins: dict[int, tuple[Any, Any]] = {}
        for group in self._root.groups:
            twins |= group.twins()
        leaves = [twins[id(self._sharded[s])][1] if s in self._sharded else s.parameter for s in self.trained]
        for slot, leaf in zip(self.trained, leaves, strict=True):
            copy_gradient_hooks(slot.parameter, leaf)
        self.taps = GradientTaps(leaves)
        self._groups_with_gradients = {g for g in self._root.groups if self._trained_ids & g.twins().keys()}

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        calls = self._root.count_calls()
        try:
            with self._copies.in_place():
                # On a GPU, FSDP would move arguments that it can see, and rebuild their containers.
                output = self.native(functools.partial(function, *args, **kwargs))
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
    def backward_pass(self, role: Role) -> Iterator[None]:
        self._role = role
        if role.is_target:
            self._is_whole_reduced = False
        try:
            with self._copies.in_place_if_kept():
                yield
        except BaseException:
            self._root.abandon_pass()
            raise
        finally:
            self._role = BYSTANDER

    def _decide_post_backward(self, group: internals.Group) -> None:
        role = self._role
        if role.is_target and group in self._groups_with_gradients:
            self._unreduced.add(group)
        waits = self._keeps_gradients and (not role.is_last or group.awaits_another_backward())
        reduces = (role.is_target or role.is_last) and group in self._unreduced and not waits
        if reduces:
            self.order.note("reduce", self._root.groups.index(group))
            group.complete_gradients(self._trained_ids)
            self._unreduced.remove(group)
        keeps = self._pins > 0 or (self._keeps_weights and not reduces)
        group.set_post_backward(reduce=reduces, reshard=not keeps)
        self._holds_weights = self._keeps_weights

    def gradients(self) -> list[torch.Tensor | None]:
        if hooked := [slot.name for slot, sharded in self._sharded.items() if gradient_hooks(sharded)]:
            raise LockstepError(
                f"A gradient hook on {hooked[0]} was never called. Under FSDP, register it before prepare."
            )
        if self._unreduced:
            self._root.forget_calls(since=0)
            with self.backward_pass(Role(is_target=False, is_last=True, overlaps=False)), torch.no_grad():
                self._root.finish_backward()
        if not self._is_whole_reduced:
            average_gradients([slot.parameter for slot in self._whole if slot.is_trained], self.team)
            self._is_whole_reduced = True
        on_host = {key: view for block in self._host_gradients for key, view in block.by_parameter.items()}
        if on_host:
            wait_for_stream(self.team.device)

        def gradient_of(slot: Slot) -> torch.Tensor | None:
            if (sharded := self._sharded.get(slot)) is None:
                return slot.parameter.grad
            if sharded.grad is None:
                return on_host.get(id(sharded))
            return internals.local_tensor(sharded.grad).view(-1)

        return [gradient_of(slot) for slot in self.trained]

    def clear_gradients(self) -> None:
        for group in self._root.groups:
            group.clear_gradients()
        for gradients in self._host_gradients:
            gradients.clear()
        for slot in self._whole:
            slot.parameter.grad = None
        self._unreduced.clear()
        self._is_whole_reduced = False

    def publish(self, *, everything: bool) -> None:
        self._copies.drop()
        self._holds_weights = False
        for group in self._root.groups:
            group.reshard()
        if self._pins:
            self._gather()

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        if not self._pins:
            self.team.roll_call("generate, or gathered")
            self._set_reshard_after_forward(False)
            self._gather()
        self._pins += 1
        try:
            yield
        finally:
            self._pins -= 1
            if not self._pins:
                self._set_reshard_after_forward(self._reshards)
                if not (self._holds_weights and self._keeps_weights):
                    self._reshard()

    def _gather(self) -> None:
        self._root.wait_for_new_weights()
        with self.team.inside("gathering weights"):
            for group in self._root.groups:
                group.gather()

    def _reshard(self) -> None:
        for group in self._root.groups if not self._pins else ():
            group.reshard()

    def _set_reshard_after_forward(self, reshards: bool) -> None:
        for block in self._blocks:
            block.set_reshard_after_forward(reshards, recurse=False)


def _can_shard(slot: Slot, compute: torch.dtype) -> bool:
    is_number = slot.compute_dtype.is_floating_point or slot.compute_dtype.is_complex
    return bool(slot.shape) and slot.numel > 0 and (slot.compute_dtype == compute or not is_number)


class FsdpBackend(Backend):
    team: ProcessGroupTeam
    shards_optimizer = True
    shards_weights = True

    def __init__(self, team: ProcessGroupTeam, config: StrategyConfig) -> None:
        super().__init__(team, config)
        wanted = config.fsdp.shard_size
        size = team.local_size if wanted == "node" else wanted or team.size
        if team.size % size:
            raise ConfigError(f"FSDP can't shard over groups of {size} ranks: there are {team.size} in all.")
        if size == team.size:
            self._mesh = DeviceMesh.from_group(team.group, team.device.type)
        else:
            shard_group, replica_group = team.split(size)
            grid = torch.arange(team.size, device="cpu").view(-1, size)
            self._mesh = DeviceMesh.from_group(
                [replica_group, shard_group], team.device.type, grid, mesh_dim_names=("replicate", "shard")
            )

    def blocks_to_shard(self, model: nn.Module) -> list[nn.Module]:
        return blocks_to_shard(model, self.config.fsdp)

    def create_engine(self, plan: Plan) -> Engine:
        return FsdpEngine(plan, self._mesh)
