"""Every rank holds the whole model. On one rank this is plain PyTorch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lockstep.overrides import override
from lockstep.ranks.team import Team
from lockstep.shards import Shard
from lockstep.strategies.backends.base import Backend, Engine, Plan, Role
from lockstep.strategies.models.slots import Slot, pin_block
from lockstep.strategies.models.taps import GradientTaps
from lockstep.strategies.models.working_copies import WorkingCopies


def whole_shard(slot: Slot, team: Team) -> Shard:
    # The parameter itself, since a user may assign new memory to its `data`.
    return Shard(shape=slot.shape, data=slot.parameter, replica=team.rank, replicas=team.size)


def average_gradients(parameters: list[Any], team: Team) -> None:
    """One all-reduce for each type of gradient. A missing gradient counts as zero."""
    for dtype in dict.fromkeys(parameter.dtype for parameter in parameters):
        alike = [parameter for parameter in parameters if parameter.dtype == dtype]
        for parameter in alike:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        flat = torch.cat([parameter.grad.reshape(-1) for parameter in alike]).div_(team.size)
        team.allreduce_(flat)
        for parameter, piece in zip(alike, flat.split([p.numel() for p in alike]), strict=True):
            parameter.grad.copy_(piece.view(parameter.shape))


class ReplicatedEngine(Engine):
    """The model's parameters are the masters, and `.grad` holds the gradient."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        device = self.team.device
        for unit in plan.units:
            for slot in unit.slots:
                slot.arrive(self.team, torch.device("cpu") if plan.offload else device)
            if plan.offload and device.type == "cuda":
                pin_block(unit.slots)
        for module in plan.module.modules():
            if isinstance(module, torch.nn.RNNBase):
                module.flatten_parameters()
        self.masters = {slot: whole_shard(slot, self.team) for slot in plan.slots}
        self.taps = GradientTaps([slot.parameter for slot in self.trained])
        self._is_reduced = False
        self._overrides = []
        # An offloaded model visits the device one block at a time.
        for unit in plan.units[:-1] if plan.offload else []:
            assert unit.block is not None
            visit = functools.partial(_call_with, WorkingCopies(unit.slots, device, lasting=False))
            self._overrides.append(
                override(unit.block, "forward", functools.partial(visit, unit.block.forward))
            )
        slots = plan.units[-1].slots if plan.offload else plan.slots
        self._copies = WorkingCopies(slots, device, lasting=bool(self.trained))

    def reduce(self) -> None:
        """Average `.grad` over all ranks. Doing so twice changes nothing."""
        if self.team.size > 1:
            average_gradients(self.taps.leaves, self.team)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return _call_with(self._copies, function, *args, **kwargs)

    @contextlib.contextmanager
    def backward_pass(self, role: Role) -> Iterator[None]:
        if role.is_target:
            self._is_reduced = False
        with self._copies.in_place_if_kept():
            yield
        if role.is_target and role.is_last:
            self.reduce()
            self._is_reduced = True

    def gradients(self) -> list[torch.Tensor | None]:
        if not self._is_reduced:
            self.reduce()
            self._is_reduced = True
        return [leaf.grad for leaf in self.taps.leaves]

    def clear_gradients(self) -> None:
        for leaf in self.taps.leaves:
            leaf.grad = None
        self._is_reduced = False

    def publish(self, *, everything: bool) -> None:
        self._copies.drop()

    def release(self) -> None:
        super().release()
        self._copies.drop()
        for change in self._overrides:
            change.remove()


def _call_with(copies: WorkingCopies, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with copies.in_place():
        return function(*args, **kwargs)


class ReplicatedBackend(Backend):
    """Needs nothing but a team, so it also serves strategies that bring their own transport."""

    def create_engine(self, plan: Plan) -> Engine:
        return ReplicatedEngine(plan)
