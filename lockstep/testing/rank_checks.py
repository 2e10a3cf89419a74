"""Checks of a strategy's ranks and collectives."""

import torch

from lockstep.errors import LockstepError, RankMismatchError
from lockstep.strategies.registry import current_strategy
from lockstep.testing.expectations import Subject, expect_close, expect_equal, expect_error


def place(subject: Subject) -> None:
    """Ranks count from 0, each local rank fits its machine, and rank 0 alone coordinates."""
    with subject.create() as strategy:
        ranks = list(range(strategy.size()))
        expect_equal("allgather_object(rank())", strategy.allgather_object(strategy.rank()), ranks)
        expect_equal(
            "allgather_object(size())", set(strategy.allgather_object(strategy.size())), {len(ranks)}
        )
        expect_equal("is_coordinator()", strategy.is_coordinator(), strategy.rank() == 0)
        places = strategy.allgather_object((strategy.local_rank(), strategy.local_size()))
        for _, size in places:
            # Each machine with that many ranks has each local rank once.
            counts = [places.count((local_rank, size)) for local_rank in range(size)]
            machines = sum(other == size for _, other in places) / size
            expect_equal(f"How often each local rank of {size} occurs", counts, [machines] * size)


def collectives(subject: Subject) -> None:
    """Reductions, broadcasts and gathers of tensors and objects give what arithmetic does."""
    with subject.create() as strategy:
        rank, size, device = strategy.rank(), strategy.size(), strategy.device
        mine = torch.tensor([rank + 1.0, -rank], device=device)
        total = size * (size + 1) / 2
        results = {
            "sum": [total, size - total],
            "mean": [total / size, 1 - total / size],
            "min": [1, 1 - size],
            "max": [size, 0],
        }
        for op, expected in results.items():
            expect_close(f"allreduce({op!r})", strategy.allreduce(mine, op), expected)
        expect_close("allreduce's argument", mine, [rank + 1, -rank])
        large = strategy.allreduce(torch.tensor(2**53 + 1, device=device))
        expect_equal("allreduce of a large integer", large.item(), size * (2**53 + 1))

        # Transposed, as transports often assume contiguous memory.
        matrix = (torch.arange(6.0, device=device).view(2, 3) + rank).T
        expect_equal("broadcast(t) is t", strategy.broadcast(matrix, src=size - 1) is matrix, True)
        expect_close("broadcast's result", matrix, (torch.arange(6.0).view(2, 3) + size - 1).T)

        gathered = [t.tolist() for t in strategy.allgather(torch.full((rank, 2), rank, device=device))]
        expect_equal("allgather of unequal lengths", gathered, [[[r, r]] * r for r in range(size)])
        expect_equal("broadcast_object", strategy.broadcast_object({"from": rank}), {"from": 0})
        expect_equal("return_first", strategy.return_first(lambda: "done")(), None if rank else "done")

        with strategy.coordinator_first():
            if rank == 0:
                (subject.folder / "first").touch()
            expect_equal("The coordinator having gone first", (subject.folder / "first").exists(), True)
        (subject.folder / f"rank {rank}").touch()
        strategy.barrier()
        expect_equal("The count of ranks past the barrier", len([*subject.folder.glob("rank *")]), size)


def mismatches(subject: Subject) -> None:
    """Ranks in different calls all raise `RankMismatchError`, and don't hang."""
    with subject.create() as strategy:
        if strategy.size() > 1:
            with expect_error("A barrier that met a broadcast", RankMismatchError):
                strategy.barrier() if strategy.rank() else strategy.broadcast_object(0)


def shutdown(subject: Subject) -> None:
    """`shutdown` may be repeated, ends the strategy, and lets another one start."""
    for _ in range(2):
        with subject.create() as strategy:
            expect_equal("current_strategy()", current_strategy(), strategy)
            strategy.barrier()
        strategy.shutdown()
        with expect_error("A barrier after shutdown", LockstepError):
            strategy.barrier()
