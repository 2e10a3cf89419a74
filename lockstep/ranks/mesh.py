"""The mesh: which ranks share a batch, hold copies of a parameter, reduce a gradient, and share an RNG state."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lockstep.config import StrategyConfig
from lockstep.config.parallel_sizes import ParallelSizes
from lockstep.errors import ConfigError, LockstepError
from lockstep.ranks.communicator import Communicator, LocalCommunicator
from lockstep.ranks.process_group import ProcessGroupCommunicator
from lockstep.shards import Shard

# The relative difference that another order of a sum can make in half precision.
ROUNDING = 0.02


@dataclasses.dataclass
class MeshDim:
    """One named dimension, as this rank sees it."""

    name: str
    size: int
    # This rank's coordinate, and the global ranks that differ from it in this dimension only.
    rank: int
    ranks: Sequence[int]
    # Over those ranks. Dimensions with the same ranks may share one.
    comm: Communicator
    has_overlapped: bool = dataclasses.field(default=False, kw_only=True)

    @property
    def group(self) -> Any:
        """Its process group. None without torch.distributed, and for a kind of parallelism that is not in use."""
        return self.comm.group if isinstance(self.comm, ProcessGroupCommunicator) else None

    # What `functional.py` is built on. `torch.compile` traces the first two, and not the communicator's own.

    def all_reduce_(self, tensor: torch.Tensor) -> None:
        """Sum a contiguous `tensor` in place."""
        with self._watched():
            dist.all_reduce(tensor, group=self._group_for(tensor))

    def all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Every rank's contiguous `tensor`. They have one shape."""
        everyone = [torch.empty_like(tensor) for _ in range(self.size)]
        with self._watched():
            dist.all_gather(everyone, tensor, group=self._group_for(tensor))
        return everyone

    def start_all_reduce(self, tensor: torch.Tensor) -> Callable[[], None]:
        """Begin to sum a contiguous `tensor` in place. The function that is returned waits for the sum."""
        # On a GPU the sum is made on another stream, so the first is compared with a blocking one.
        term = tensor.clone() if tensor.is_cuda and not self.has_overlapped else None
        self.has_overlapped = True
        with self._watched():
            work = dist.all_reduce(tensor, group=self._group_for(tensor), async_op=True)

        def wait() -> None:
            with self._watched():
                work.wait()
            if term is not None:
                self._compare_with_blocking_sum(tensor.clone(), term)

        return wait

    def _compare_with_blocking_sum(self, found: torch.Tensor, term: torch.Tensor) -> None:
        self.all_reduce_(term)
        # An overflow, as fp16 has on purpose, makes this NaN.
        if (found - term).float().norm() > ROUNDING * term.float().norm():
            raise LockstepError(
                f"An asynchronous {self.name}-parallel all-reduce gave another sum than a blocking one. Try another "
                "process_group_backend, or another release of PyTorch."
            )

    def all_to_all(self, sent: torch.Tensor, sent_lengths: list[int], lengths: list[int]) -> torch.Tensor:
        return self.comm.all_to_all(sent, sent_lengths, lengths)

    def _group_for(self, tensor: torch.Tensor) -> Any:
        comm = self.comm
        assert isinstance(comm, ProcessGroupCommunicator)
        # On CPUs, too, the host's group is left to the roll calls, which explain a mismatch.
        return comm.group if tensor.device.type == comm.device.type else comm.group_for(tensor)

    def _watched(self) -> contextlib.AbstractContextManager[None]:
        if torch.compiler.is_compiling():
            return contextlib.nullcontext()
        return self.comm.inside(f"a {self.name}-parallel collective")


class ParallelMesh:
    """The job's ranks as named dimensions. Coordinates are arithmetic, so they need no process group.

    Outermost first, they are `pipeline` x `gradient` x `tensor`. `gradient` spans the ranks that train the same
    parameters, and is factored in three ways: `data` x `sequence` for batches, `replicate` x `shard` for sharded
    tensors, and `expert_replicate` x `expert` for experts. They are separate because an HSDP shard group, or a group
    of experts, need not hold whole sequence groups. Building a mesh is collective.
    """

    def __init__(
        self,
        comm: Communicator,
        *,
        sequence_size: int = 1,
        shard_size: int | None = None,
        tensor_size: int = 1,
        expert_size: int = 1,
        pipeline_size: int = 1,
    ) -> None:
        sizes = ParallelSizes(sequence_size, tensor_size, expert_size, pipeline_size)
        sizes.check(comm.size)
        size = comm.size // (tensor_size * pipeline_size)
        shard_size = shard_size or size
        if size % shard_size:
            raise ConfigError(
                f"FSDP can't shard over groups of {shard_size} ranks: {size} hold the same parameters. For HSDP, "
                "choose a shard size that divides that."
            )
        self.comm = comm
        self.splits_models = sizes.splits_models
        self.pipeline = self._dim("pipeline", pipeline_size, stride=size * tensor_size)
        self.gradient = self._dim("gradient", size, stride=tensor_size)
        self.tensor = self._dim("tensor", tensor_size, stride=1)
        self.data, self.sequence = self._factor("data", "sequence", sequence_size)
        self.replicate, self.shard = self._factor("replicate", "shard", shard_size)
        self.expert_replicate, self.expert = self._factor("expert_replicate", "expert", expert_size)
        # True on one of the ranks that share a batch, and that has its loss.
        self.reports_loss = (
            not (self.sequence.rank or self.tensor.rank) and self.pipeline.rank == pipeline_size - 1
        )
        # Gradients have a process group of their own: NCCL would queue them behind activations, and deadlock.
        self.pipeline_backward = dataclasses.replace(self.pipeline, name="pipeline_backward")
        self.pipeline_ends = self._pipeline_ends()
        self._connect()

    @classmethod
    def from_config(cls, comm: Communicator, config: StrategyConfig) -> "ParallelMesh":
        sizes, shard_size = config.parallel_sizes, config.fsdp.shard_size
        if shard_size == "node":
            shard_size = max(min(comm.local_size, comm.size // sizes.pipeline) // sizes.tensor, 1)
        return cls(
            comm,
            sequence_size=sizes.sequence,
            shard_size=shard_size,
            tensor_size=sizes.tensor,
            expert_size=sizes.expert,
            pipeline_size=sizes.pipeline,
        )

    def _factor(self, outer: str, inner: str, inner_size: int) -> tuple[MeshDim, MeshDim]:
        stride = self.tensor.size
        return (
            self._dim(outer, self.gradient.size // inner_size, stride=inner_size * stride),
            self._dim(inner, inner_size, stride=stride),
        )

    def _dim(self, name: str, size: int, *, stride: int) -> MeshDim:
        coordinate = self.comm.rank // stride % size
        first = self.comm.rank - coordinate * stride
        ranks = range(first, first + size * stride, stride)
        return MeshDim(name, size, coordinate, ranks, LocalCommunicator(self.comm.device))

    def _pipeline_ends(self) -> MeshDim:
        """The `gradient` dimensions of the first and the last stage together, which share tied embeddings."""
        own = self.comm.rank
        ends = {self.pipeline.ranks[end] - own + rank for end in (0, -1) for rank in self.gradient.ranks}
        # The stages in between make as many process groups, since their names are counted.
        ranks = sorted(ends) if own in ends else [own]
        return MeshDim("pipeline_ends", len(ranks), ranks.index(own), ranks, self.pipeline.comm)

    def _connect(self) -> None:
        """Each rank creates only the process groups that it is in, and all do so in one order."""
        world = self.comm

        def connect(*dims: MeshDim, has_host_group: bool = True) -> None:
            for dim in dims:
                dim.comm = world.subset(dim.ranks, has_host_group=has_host_group)

        gradient = world if self.gradient.size == world.size else world.subset(self.gradient.ranks)
        for dim in (self.gradient, self.data, self.shard, self.expert_replicate, self.pipeline_ends):
            dim.comm = gradient
        if self.sequence.size > 1:
            connect(self.sequence)
            connect(self.data, has_host_group=False)
        if self.replicate.size > 1:
            connect(self.shard, self.replicate, has_host_group=False)
        if self.tensor.size > 1:
            connect(self.tensor)
        if self.expert.size > 1:
            connect(self.expert, self.expert_replicate)
        if self.pipeline.size > 1:
            connect(self.pipeline, self.pipeline_backward, self.pipeline_ends)
            if isinstance(world, ProcessGroupCommunicator) and world.transport == "nccl":
                self._connect_before_sending(world)

    def _connect_before_sending(self, world: ProcessGroupCommunicator) -> None:
        """NCCL connects at first use, which waits for the peer and for the device.

        In a pipeline, the device may then be inside a send that only ends once that peer has gone on.
        """
        world.start_nccl()
        forward, backward = self.pipeline_links()
        forward.connect_neighbours(+1)
        backward.connect_neighbours(-1)
        for dim in (self.sequence, self.expert):
            if isinstance(dim.comm, ProcessGroupCommunicator):
                dim.comm.connect_all_pairs()

    def pipeline_links(self) -> tuple[ProcessGroupCommunicator, ProcessGroupCommunicator]:
        """The communicators on which stages send activations and gradients."""
        forward, backward = self.pipeline.comm, self.pipeline_backward.comm
        assert isinstance(forward, ProcessGroupCommunicator)
        assert isinstance(backward, ProcessGroupCommunicator)
        return forward, backward

    def device_mesh(self, *dims: MeshDim) -> DeviceMesh:
        """torch's `DeviceMesh` over one factoring's dimensions, leaving out those with no process group."""
        used = [dim for dim in dims if dim.group is not None]
        grid = torch.tensor(self.gradient.ranks, device="cpu").view([dim.size for dim in used])
        groups, names = [dim.group for dim in used], tuple(dim.name for dim in used)
        return DeviceMesh.from_group(groups, self.comm.device.type, grid, mesh_dim_names=names)

    @property
    def batch_sharers(self) -> int:
        """How many ranks work on each batch."""
        return self.comm.size // self.data.size

    def ranks_by_batch(self) -> list[Sequence[int]]:
        """For each data-parallel rank, the global ranks that share its batch."""
        width = self.sequence.size * self.tensor.size
        stages = range(0, self.comm.size, self.data.size * width)
        return [
            [stage + rank for stage in stages for rank in range(first, first + width)]
            for first in range(0, self.data.size * width, width)
        ]

    @property
    def rng_rank(self) -> int:
        """What a rank's seed is derived from. Ranks that share a batch draw the same random numbers."""
        return self.data.rank

    def replicated(self, tensor: torch.Tensor, shape: tuple[int, ...] | None = None) -> Shard:
        """Describe a tensor that every rank along `gradient` holds in full."""
        shape = tuple(tensor.shape) if shape is None else shape
        return Shard(shape=shape, data=tensor, replica=self.gradient.rank, replicas=self.gradient.size)

    def sharded(self, data: torch.Tensor, shape: tuple[int, ...], start: int, chunk: int = 0) -> Shard:
        """Describe this rank's part of a tensor that is split along `shard`, and copied along `replicate`.

        `chunk` is the length of all parts but the last, where they are equal.
        """
        copies = self.replicate
        return Shard(
            shape=shape, data=data, start=start, chunk=chunk, replica=copies.rank, replicas=copies.size
        )
