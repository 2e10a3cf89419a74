"""Under tensor parallelism, what Accelerate does for each process must be done for each data-parallel rank."""

import contextlib
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.utils import recursively_apply

from lockstep.internals import accelerate as internals
from lockstep.patches import Patches
from lockstep.ranks.mesh import ParallelMesh


class DataRanks:
    """Accelerate's collectives span the world, in which the ranks of a tensor-parallel group are neighbours."""

    def __init__(self, mesh: ParallelMesh) -> None:
        self.are_shared = mesh.tensor.size > 1
        self.is_copy = mesh.tensor.rank > 0
        self.state = SimpleNamespace(
            process_index=mesh.data.rank, num_processes=mesh.data.size, device=mesh.comm.device
        )
        self._copies = mesh.tensor.size

    def as_world(self) -> contextlib.AbstractContextManager[None]:
        """For code that reads the world size from Accelerate's state, and runs no collective."""
        if not self.are_shared:
            return contextlib.nullcontext()
        return internals.as_ranks(self.state.process_index, self.state.num_processes)

    def run_as_world(self, owner: Any, name: str) -> None:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self.as_world():
                return getattr(type(owner), name)(owner, *args, **kwargs)

        if self.are_shared and name not in vars(owner):
            Patches().replace(owner, name, call)

    def adapt_loader(self, loader: Any) -> None:
        if not self.are_shared or not hasattr(loader, "adjust_state_dict_for_prefetch"):
            return
        if getattr(loader, "use_stateful_dataloader", False):
            self.run_as_world(loader, "adjust_state_dict_for_prefetch")
        if isinstance(loader, DataLoaderDispatcher):
            loader.state = self.state
        elif self.state.num_processes == 1 and "torch" not in (loader.rng_types or ()):
            # Accelerate shuffles by a shared generator only where it shards over several ranks.
            loader.rng_types = [*(loader.rng_types or ()), "torch"]

    def without_copies(self, gathered: Any) -> Any:
        def first_of_each(rows: torch.Tensor) -> torch.Tensor:
            groups = (
                self.state.num_processes,
                self._copies,
                len(rows) // (self.state.num_processes * self._copies),
            )
            return rows.unflatten(0, groups)[:, 0].flatten(0, 1)

        return recursively_apply(first_of_each, gathered) if self.are_shared else gathered

    def as_term(self, tensors: Any) -> Any:
        """What this rank adds to a sum over the world."""
        return recursively_apply(torch.zeros_like, tensors) if self.is_copy else tensors


def has_only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
