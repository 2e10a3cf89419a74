"""The mesh: which ranks share a batch, hold copies of a parameter, reduce a gradient, and share an RNG stream."""

import dataclasses
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from lockstep.config import StrategyConfig
from lockstep.errors import ConfigError
from lockstep.ranks.communicator import Communicator
from lockstep.ranks.process_group import ProcessGroupCommunicator
from lockstep.shards import Shard


@dataclasses.dataclass
class MeshDim:
    """One named dimension, as this rank sees it."""

    name: str
    size: int
    # This rank's coordinate, and the global ranks that differ from it in this dimension only.
    rank: int
    ranks: range
    # None without torch.distributed, and where nothing communicates along this dimension.
    group: Any = None


class ParallelMesh:
    """The job's ranks as named dimensions. Coordinates are arithmetic, so they need no process group.

    `gradient` spans the ranks that train the same parameters. It is factored in two ways, outermost first:
    `data` x `sequence` for batches, and `replicate` x `shard` for sharded tensors. They are separate because
    an HSDP shard group need not hold whole sequence groups. Building a mesh is collective.
    """

    def __init__(self, comm: Communicator, *, sequence_size: int = 1, shard_size: int | None = None) -> None:
        shard_size = shard_size or comm.size
        if comm.size % sequence_size:
            raise ConfigError(
                f"sequence_parallel_size={sequence_size} must divide the number of ranks, which is "
                f"{comm.size}. Launch a multiple of {sequence_size} ranks, or choose another size."
            )
        if comm.size % shard_size:
            raise ConfigError(
                f"FSDP can't shard over groups of {shard_size} ranks: there are {comm.size} in all. For HSDP, "
                "choose a shard size that divides the world size."
            )
        self.comm = comm
        self.gradient = self._dim("gradient", comm.size, stride=1)
        self.data = self._dim("data", comm.size // sequence_size, stride=sequence_size)
        self.sequence = self._dim("sequence", sequence_size, stride=1)
        self.replicate = self._dim("replicate", comm.size // shard_size, stride=shard_size)
        self.shard = self._dim("shard", shard_size, stride=1)
        self.gradient_comm = comm
        self.sequence_comm: ProcessGroupCommunicator | None = None
        if isinstance(comm, ProcessGroupCommunicator):
            self._create_groups(comm)

    @classmethod
    def from_config(cls, comm: Communicator, config: StrategyConfig) -> "ParallelMesh":
        wanted = config.fsdp.shard_size
        shard_size = comm.local_size if wanted == "node" else wanted
        return cls(comm, sequence_size=config.sequence_parallel_size, shard_size=shard_size)

    def _dim(self, name: str, size: int, *, stride: int) -> MeshDim:
        coordinate = self.comm.rank // stride % size
        first = self.comm.rank - coordinate * stride
        return MeshDim(name, size, coordinate, range(first, first + size * stride, stride))

    def _create_groups(self, comm: ProcessGroupCommunicator) -> None:
        """Each rank creates only the groups that it is in, and all do so in one order."""
        self.gradient.group = self.data.group = self.shard.group = comm.group
        if self.sequence.size > 1:
            self.sequence_comm = comm.subset(self.sequence.ranks)
            self.sequence.group = self.sequence_comm.group
            self.data.group = comm.new_group(self.data.ranks)
        if self.replicate.size > 1:
            self.shard.group = comm.new_group(self.shard.ranks)
            self.replicate.group = comm.new_group(self.replicate.ranks)

    def device_mesh(self, *dims: MeshDim) -> DeviceMesh:
        """torch's `DeviceMesh` over one factoring's dimensions, leaving out those with no process group."""
        used = [dim for dim in dims if dim.group is not None]
        grid = torch.tensor(self.gradient.ranks, device="cpu").view([dim.size for dim in used])
        groups, names = [dim.group for dim in used], tuple(dim.name for dim in used)
        return DeviceMesh.from_group(groups, self.comm.device.type, grid, mesh_dim_names=names)

    def ranks_by_batch(self) -> list[range]:
        """For each data-parallel rank, the global ranks that share its batch."""
        sharing = self.sequence.size
        return [range(first, first + sharing) for first in range(0, self.comm.size, sharing)]

    @property
    def rng_stream(self) -> int:
        """Ranks that share a batch draw the same random numbers."""
        return self.data.rank

    def replicated(self, tensor: torch.Tensor, shape: tuple[int, ...] | None = None) -> Shard:
        """Describe a tensor that every rank holds whole."""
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
