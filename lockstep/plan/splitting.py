"""Rank 0's part of a model under model parallelism, with collectives that only allocate and report their size."""

import contextlib
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from lockstep.config.parallel_sizes import ParallelSizes
from lockstep.parallel.expert.dispatch import Dispatcher
from lockstep.parallel.expert.split import ExpertSplit
from lockstep.parallel.pipeline.stages import StageLayout, lay_out
from lockstep.parallel.splits import ModelSplit, Placement, placement_of
from lockstep.parallel.tensor import collectives
from lockstep.parallel.tensor.split import TensorSplit
from lockstep.patches import Patches, patched
from lockstep.ranks.communicator import UnconnectedCommunicator
from lockstep.ranks.mesh import ParallelMesh
from lockstep.rng import CPU


class Traffic(NamedTuple):
    collective: str
    # The bytes of the whole tensor, and the ranks of the group.
    size: int
    ranks: int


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
        self._sizes = sizes
        self._report: Callable[[Traffic], None] = lambda _: None
        self._splits: list[ModelSplit] = []
        if sizes.tensor > 1:
            self._splits.append(
                TensorSplit(model, mesh, plan=options.get("tp_plan"), blocks=blocks, compiles=False)
            )
        if sizes.expert > 1:
            experts: Any = types.SimpleNamespace(size=sizes.expert, all_to_all=self._all_to_all)
            mesh.expert.comm = experts
            self._splits.append(ExpertSplit(model, mesh))
        self.stages: StageLayout | None = None
        if sizes.pipeline > 1:
            self.stages = lay_out(model, blocks, sizes.pipeline, options.get("blocks_per_stage"), devices)
        for split in self._splits:
            split.apply(model, Patches())

    def place(self, parameter: torch.Tensor) -> Placement:
        return placement_of(parameter, self._splits)

    @contextlib.contextmanager
    def reporting(self, report: Callable[[Traffic], None]) -> Iterator[None]:
        ranks = self._sizes.tensor
        absent = types.SimpleNamespace(
            all_reduce=lambda full, group: report(Traffic("all-reduce", full.nbytes, ranks)),
            all_gather=lambda _, own, group: report(Traffic("all-gather", own.nbytes * ranks, ranks)),
        )
        with (
            patched(self, "_report", report),
            patched(collectives, "dist", absent),
            patched(Dispatcher, "exchange_counts", _even_counts),
        ):
            yield

    def report_split_head(self, input_bytes: int, widening: float) -> None:
        """The collectives of an output layer that is not run: of its logits, and of its input's gradient."""
        self._report(Traffic("all-gather", int(input_bytes * widening), self._sizes.tensor))
        self._report(Traffic("all-reduce", input_bytes, self._sizes.tensor))

    def _all_to_all(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        self._report(Traffic("all-to-all", rows.nbytes, self._sizes.expert))
        return rows.new_empty(sum(received))


def _even_counts(dispatcher: Any, ids: torch.Tensor) -> tuple[list[int], torch.Tensor]:
    """As if the router chose all experts equally often."""
    ranks, own = dispatcher.comm.size, dispatcher.own_count
    counts = torch.arange(len(ids)).remainder(ranks * own).bincount(minlength=ranks * own).view(ranks, own)
    return counts.sum(1).tolist(), counts
