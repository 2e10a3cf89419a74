"""Several optimizers over disjoint parameters of one model, stepped and saved as one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from lockstep.shards import Shard
from lockstep.strategies.backends.base import Backend
from lockstep.strategies.training.model import PreparedModel
from lockstep.strategies.training.optimizers.coupling import Coupling, find_coupling
from lockstep.strategies.training.optimizers.elementwise import is_elementwise
from lockstep.strategies.training.optimizers.full_tensor import FullTensorOptimizer
from lockstep.strategies.training.optimizers.prepared import PreparedOptimizer


def agree_on_couplings(optimizers: Sequence[Optimizer], backend: Backend) -> list[Coupling | None]:
    """None for an optimizer that needs no owners. Call it while the parameters have their shapes. Collective."""
    comm = backend.comm

    def agree(optimizer: Optimizer) -> Coupling:
        return (
            max(comm.exchange("prepare", find_coupling(optimizer, comm.device)))
            if comm.size > 1
            else Coupling.NONE
        )

    return [
        agree(each) if backend.shards_optimizer and not is_elementwise(each) else None for each in optimizers
    ]


def prepare_optimizers(
    optimizers: Sequence[Optimizer], couplings: list[Coupling | None], model: PreparedModel, backend: Backend
) -> "PreparedOptimizer | OptimizerList":
    members = [
        PreparedOptimizer(optimizer, model, backend, index)
        if coupling is None
        else FullTensorOptimizer(optimizer, model, backend, index, coupling)
        for index, (optimizer, coupling) in enumerate(zip(optimizers, couplings, strict=True))
    ]
    return members[0] if len(members) == 1 else OptimizerList(members)


class OptimizerList:
    """It stands wherever one `PreparedOptimizer` does. Its groups are those of its members, in order."""

    def __init__(self, members: list[PreparedOptimizer]) -> None:
        self.members = members
        self.model = members[0].model
        self.is_sharded = members[0].is_sharded
        self.algorithm = " and ".join(member.algorithm for member in members)
        self._member_of = {info.name: member for member in members for info in member.tensors}
        self._member_of |= {member.global_key: member for member in members}

    def require_gradients_were_computed(self) -> None:
        for member in self.members:
            member.require_gradients_were_computed()

    def settings(self) -> dict[str, Any]:
        return {
            f"{key} of optimizer {index}": value
            for index, member in enumerate(self.members)
            for key, value in member.settings().items()
        }

    def step(self, gradients: list[torch.Tensor | None], factor: float) -> None:
        for member in self.members:
            member.step(gradients, factor)

    def groups(self) -> list[dict[str, Any]]:
        return [group for member in self.members for group in member.groups()]

    def state(self) -> dict[str, dict[str, Any]]:
        return {name: state for member in self.members for name, state in member.state().items()}

    def owners(self) -> dict[str, int]:
        return {name: rank for member in self.members for name, rank in member.owners().items()}

    def holds(self, parameter: str) -> bool:
        return self._member_of[parameter].holds(parameter)

    def allocate(self, parameter: str, key: str, dtype: torch.dtype) -> Shard:
        return self._member_of[parameter].allocate(parameter, key, dtype)

    def install(self, groups: list[dict[str, Any]], state: dict[str, dict[str, Any]]) -> None:
        for member in self.members:
            count = len(member.optimizer.param_groups)
            own = {name: entries for name, entries in state.items() if self._member_of[name] is member}
            member.install(groups[:count], own)
            groups = groups[count:]
