"""`gather_full` rebuilds a tensor from every kind of shard, and sends each element once."""

import dataclasses

import pytest
import torch

import lockstep
from lockstep.ranks.process_group import ProcessGroupCommunicator
from lockstep.shards import Shard
from tests.support.traffic import Traffic

RANKS = 4
FULL = torch.arange(8 * 6, dtype=torch.bfloat16).view(8, 6)
# Its rows don't divide by the ranks, and the last rank gets none.
ODD = torch.arange(5 * 3).view(5, 3)


class PicklesOnly(lockstep.Communicator):
    """A third party's, with nothing but the one method that it must write."""

    def __init__(self, comm):
        super().__init__(rank=comm.rank, size=comm.size, local_rank=0, local_size=1, device=comm.device)
        self._comm = comm

    def allgather_object(self, value):
        return self._comm.allgather_object(value)


def run_of(part, start, stop, shape=FULL.shape, **fields):
    return Shard(shape=tuple(shape), data=part.flatten()[start:stop].clone(), start=start, **fields)


def rows(full, index, count, **fields):
    chunk = -(-len(full) // count) * full.shape[1]
    start = min(index * chunk, full.numel())
    return run_of(full, start, start + chunk, full.shape, chunk=chunk, **fields)


def columns(start, stop, **fields):
    box = ((0, len(FULL)), (start, stop - start))
    return Shard(shape=tuple(FULL.shape), data=FULL[:, start:stop], box=box, **fields)


def cases(rank):
    """By name: the tensor, this rank's shard, and the collectives with their bytes when all ranks get it."""
    outer, inner = divmod(rank, 2)
    absent = Shard(shape=tuple(FULL.shape), data=FULL.new_empty(0))
    half = columns(3 * inner, 3 * inner + 3)
    scalar = torch.tensor(True)
    one_allgather = [("allgather_base", FULL.nbytes)]

    def broadcasts(*lengths):
        return [("broadcast", length * FULL.itemsize) for length in lengths]

    return {
        "replicated": (FULL, Shard(shape=(8, 6), data=FULL, replica=rank, replicas=RANKS), []),
        "no elements": (FULL[:0], Shard(shape=(0, 6), data=FULL.new_empty(0)), []),
        "FSDP": (FULL, rows(FULL, rank, RANKS), one_allgather),
        "FSDP, padded": (ODD, rows(ODD, rank, RANKS), [("allgather_base", RANKS * ODD[:2].nbytes)]),
        "HSDP": (FULL, rows(FULL, inner, 2, replica=outer, replicas=2), one_allgather),
        "ZeRO-1": (FULL, run_of(FULL, *[0, 0, 41, 48, 48][rank : rank + 2]), broadcasts(41, 7)),
        "tensor parallel": (FULL, dataclasses.replace(half, replica=outer, replicas=2), one_allgather),
        "tensor parallel and ZeRO-1": (
            FULL,
            run_of(half.data, *[0, 5, 24][outer : outer + 2], box=half.box),
            broadcasts(5, 5, 19, 19),
        ),
        "pipeline and FSDP": (FULL, rows(FULL, inner, 2) if outer else absent, broadcasts(24, 24)),
        "pipeline and DDP": (
            FULL,
            run_of(FULL, 0, 48, replica=inner, replicas=2) if outer else absent,
            broadcasts(48),
        ),
        "pipeline and tensor parallel": (FULL, half if outer else half.like(absent.data), broadcasts(24, 24)),
        "a scalar on one rank": (
            scalar,
            Shard(shape=(), data=scalar if rank == 2 else scalar.new_empty(0)),
            [("broadcast", 1)],
        ),
    }


def check_values(comm):
    for name, (expected, shard, _) in cases(comm.rank).items():
        for dst in (None, 0, 3):
            full = comm.gather_full(shard, dst)
            if dst in (None, comm.rank):
                torch.testing.assert_close(full, expected, rtol=0, atol=0, msg=f"{name}, to {dst}")
                assert not full.numel() or full.data_ptr() != shard.data.data_ptr(), name
            else:
                assert full is None, name
    with pytest.raises(lockstep.LockstepError, match=r"shape \(8, 6\) have 40 elements"):
        comm.gather_full(run_of(FULL, 10 * comm.rank, 10 * comm.rank + 10))
    with pytest.raises(lockstep.RankMismatchError, match=r"rank 0: in gathering a tensor of shape \(5, 3\)"):
        comm.gather_full(rows(FULL if comm.rank else ODD, comm.rank, RANKS))


def check_traffic(comm):
    for name, (expected, shard, calls) in cases(comm.rank).items():
        with Traffic() as to_all:
            comm.gather_full(shard)
        assert to_all.calls == calls, name
        with Traffic() as to_one:
            comm.gather_full(shard, dst=0)
        own = shard.data.nbytes if calls and shard.replica == 0 else 0
        missing = expected.nbytes - own if calls else 0
        assert sum(size for _, size in to_one.calls) == (own if comm.rank else missing), name


def test_every_kind_of_shard_gives_the_full_tensor_and_each_element_is_sent_once():
    def run():
        comm = ProcessGroupCommunicator.connect(device="cpu", timeout=60)
        try:
            for each in (comm, comm.for_background(), PicklesOnly(comm)):
                check_values(each)
            check_traffic(comm)
        finally:
            comm.close()

    lockstep.launch(run, RANKS)
