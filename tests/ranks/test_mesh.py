"""The mesh's coordinates are arithmetic, and its process groups hold the ranks that they name."""

import pytest
import torch
import torch.distributed as dist

import lockstep
from lockstep.ranks.mesh import ParallelMesh
from tests.support.ranks import running


class Place(lockstep.Communicator):
    def __init__(self, rank, size):
        super().__init__(rank=rank, size=size, local_rank=0, local_size=1, device=torch.device("cpu"))

    def allgather_object(self, value):
        pytest.fail("Coordinates need no collective.")


@pytest.mark.parametrize("rank", range(12))
def test_each_dimension_is_a_row_or_a_column_of_its_grid(rank):
    mesh = ParallelMesh(Place(rank, 12), sequence_size=2, shard_size=3)
    for outer, inner, width in [(mesh.data, mesh.sequence, 2), (mesh.replicate, mesh.shard, 3)]:
        grid = torch.arange(12).view(-1, width)
        assert (outer.size, inner.size) == grid.shape
        assert grid[outer.rank, inner.rank] == rank
        assert list(inner.ranks) == grid[outer.rank].tolist()
        assert list(outer.ranks) == grid[:, inner.rank].tolist()
    assert mesh.rng_rank == rank // 2
    shard = mesh.sharded(torch.zeros(2), (6,), 0)
    assert (shard.replica, shard.replicas) == (rank // 3, 4)


@pytest.mark.parametrize("rank", range(0, 48, 5))
def test_stages_are_outermost_and_tensor_parallel_ranks_are_neighbours(rank):
    mesh = ParallelMesh(Place(rank, 48), pipeline_size=3, sequence_size=2, tensor_size=2, expert_size=4)
    grid = torch.arange(48).view(3, 4, 2, 2)
    stage, data, sequence, tensor = mesh.pipeline.rank, mesh.data.rank, mesh.sequence.rank, mesh.tensor.rank
    assert grid[stage, data, sequence, tensor] == rank
    assert list(mesh.pipeline.ranks) == grid[:, data, sequence, tensor].tolist()
    assert list(mesh.gradient.ranks) == grid[stage, :, :, tensor].flatten().tolist()
    assert list(mesh.expert.ranks) == grid[stage, :, :, tensor].reshape(2, 4)[data // 2].tolist()
    assert mesh.ranks_by_batch()[data] == grid[:, data].flatten().tolist()


@pytest.mark.parametrize("sizes", [{"sequence_size": 4}, {"shard_size": 4}])
def test_a_dimension_that_does_not_divide_the_world_size_is_refused(sizes):
    with pytest.raises(lockstep.ConfigError, match=r"which is 6|6 hold"):
        ParallelMesh(Place(0, 6), **sizes)


@pytest.mark.also_freed
@pytest.mark.parametrize("is_adopted", [False, True])
def test_one_strategy_after_another_gets_working_groups(is_adopted):
    def run():
        if is_adopted:
            dist.init_process_group("gloo")
        sums = []
        for _ in range(2):
            hsdp = {"sharding_strategy": "HYBRID_SHARD", "shard_size": 2}
            with running("fsdp", sequence_parallel_size=2, fsdp_config=hsdp) as strategy:
                mesh = strategy._parallel_mesh
                for dim in (mesh.data, mesh.sequence, mesh.replicate, mesh.shard, mesh.gradient):
                    bits = torch.tensor(2 ** strategy.rank())
                    dist.all_reduce(bits, group=dim.group)
                    sums.append(int(bits))
        return sums

    columns, rows = [0b0101, 0b1010], [0b0011, 0b1100]
    expected = [[columns[rank % 2], rows[rank // 2]] * 2 + [0b1111] for rank in range(4)]
    assert lockstep.launch(run, 4) == [sums * 2 for sums in expected]
