"""Rank 0's part of a model under model parallelism, with collectives that only allocate and report their size."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from lockstep.config.parallel_sizes import ParallelSizes
from lockstep.parallel.expert.dispatch import Dispatcher
from lockstep.parallel.expert.split import ExpertSplit
from lockstep.parallel.pipeline.stages import StageLayout, lay_out
from lockstep.parallel.splits import ModelSplit, Placement, placement_of
from lockstep.parallel.tensor.split import TensorSplit
from lockstep.patches import Patches, do_nothing
from lockstep.ranks.communicator import UnconnectedCommunicator
from lockstep.ranks.mesh import MeshDim, ParallelMesh
from lockstep.rng import CPU


class Traffic(NamedTuple):
    collective: str
    # The bytes of the full tensor, and the ranks of the group.
    size: int
    ranks: int


@dataclasses.dataclass
class CountingDim(MeshDim):
    """A dimension of the mesh whose collectives send nothing."""

    report: Callable[[Traffic], None]

    def all_reduce_(self, tensor: torch.Tensor) -> None:
        self.report(Traffic("all-reduce", tensor.nbytes, self.size))

    def start_all_reduce(self, tensor: torch.Tensor) -> Callable[[], None]:
        self.all_reduce_(tensor)
        return do_nothing

    def all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        everyone = [torch.empty_like(tensor) for _ in range(self.size)]
        self.report(Traffic("all-gather", tensor.nbytes * self.size, self.size))
        return everyone

    def all_to_all(self, sent: torch.Tensor, sent_lengths: list[int], lengths: list[int]) -> torch.Tensor:
        self.report(Traffic("all-to-all", sent.nbytes, self.size))
        return sent.new_empty(sum(lengths))


class EvenDispatcher(Dispatcher):
    """As if the router chose all experts equally often. Its real choices have no values here."""

    def exchange_counts(self, ids: torch.Tensor) -> tuple[list[int], torch.Tensor]:
        experts = self.dim.size * self.own_count
        counts = torch.arange(len(ids)).remainder(experts).bincount(minlength=experts).view(self.dim.size, -1)
        return counts.sum(1).tolist(), counts


class Parts:
    """The model's real splits, on a mesh without other ranks. They raise what `prepare` would."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        sizes: ParallelSizes,
        devices: int,
        options: Mapping[str, Any],
    ) -> None:
        world = UnconnectedCommunicator(rank=0, size=devices, device=CPU)
        mesh = ParallelMesh(
            world, tensor_size=sizes.tensor, expert_size=sizes.expert, pipeline_size=sizes.pipeline
        )
        # Told of each collective that the model makes.
        self.report: Callable[[Traffic], None] = do_nothing
        mesh.tensor, mesh.expert = (
            CountingDim(**vars(dim), report=lambda traffic: self.report(traffic))
            for dim in (mesh.tensor, mesh.expert)
        )
        self._sizes = sizes
        self._splits: list[ModelSplit] = []
        if sizes.tensor > 1:
            self._splits.append(
                TensorSplit(model, mesh, plan=options.get("tp_plan"), blocks=blocks, compiles=False)
            )
        if sizes.expert > 1:
            self._splits.append(ExpertSplit(model, mesh, dispatcher=EvenDispatcher))
        self.stages: StageLayout | None = None
        if sizes.pipeline > 1:
            self.stages = lay_out(model, blocks, sizes.pipeline, options.get("blocks_per_stage"), devices)
        for split in self._splits:
            split.apply(model, Patches())

    def place(self, parameter: torch.Tensor) -> Placement:
        return placement_of(parameter, self._splits)

    def report_split_head(self, input_bytes: int) -> None:
        """The all-reduce of the input's gradient, for an output layer that is not run."""
        self.report(Traffic("all-reduce", input_bytes, self._sizes.tensor))
