"""Collectives, seeds, `launch` and the life of a strategy."""

import os
import random
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

import lockstep
from tests.support import models
from tests.support.parity import assert_matches, regression_job, train
from tests.support.ranks import DISTRIBUTED, on_ranks, running


@pytest.mark.parametrize(("backend", "size"), [("local", 1), ("ddp", 3)])
def test_collectives_give_the_arithmetic_result(backend, size, tmp_path, capfd):
    def run(s):
        rank = s.rank()
        assert (s.size(), s.local_rank(), s.local_size(), s.is_coordinator()) == (size, rank, size, rank == 0)
        assert (s.data_parallel_rank(), s.data_parallel_size(), s.sequence_parallel_rank()) == (rank, size, 0)
        mine = torch.tensor([rank + 1, -rank])
        everyone = torch.tensor([[r + 1, -r] for r in range(size)])
        assert torch.equal(s.allreduce(mine), everyone.sum(0))
        assert torch.equal(s.allreduce(mine, "mean"), everyone.float().mean(0))
        assert torch.equal(s.allreduce(mine, "min"), everyone.amin(0))
        assert torch.equal(s.allreduce(mine, "max"), everyone.amax(0))
        assert mine.tolist() == [rank + 1, -rank]
        strided = torch.full((2, 3), float(rank)).t()
        assert s.broadcast(strided, src=size - 1) is strided
        assert strided.unique().tolist() == [size - 1]
        assert [t.tolist() for t in s.allgather(torch.full((rank,), rank))] == [[r] * r for r in range(size)]
        assert s.broadcast_object({"from": rank}, name="greeting") == {"from": 0}
        assert s.allgather_object(str(rank)) == [str(r) for r in range(size)]
        assert s.return_first(lambda x: x + rank)(5) == (5 if rank == 0 else None)
        with s.coordinator_first():
            if rank == 0:
                time.sleep(0.2)
                (tmp_path / "downloaded").touch()
            assert (tmp_path / "downloaded").exists()
        s.print("said by", rank)

    on_ranks(backend, size, run)
    assert capfd.readouterr().out.count("said by") == 1


def test_each_rank_has_its_own_random_stream_and_rank_0_has_the_seeds():
    def draw(_=None):
        return random.random(), float(np.random.rand()), float(torch.rand(()))

    def plain():
        random.seed(7), np.random.seed(7), torch.manual_seed(7)
        return draw()

    first, second = on_ranks("ddp", 2, draw, seed=7)
    assert first == lockstep.launch(plain, 1)[0]
    assert all(a != b for a, b in zip(first, second, strict=True))


@pytest.mark.also_freed
@pytest.mark.parametrize("adopts", [False, True], ids=["its own group", "the caller's group"])
def test_any_backend_can_follow_any_other_in_one_process(adopts):
    job = regression_job(epochs=1)

    def run():
        if adopts:
            dist.init_process_group("gloo")
        before, runs = dict(os.environ), []
        for backend in ["zero3", "ddp", "zero2", "fsdp", "zero1", "zero3"]:
            with running(backend, global_batch_size=12) as strategy:
                assert lockstep.current_strategy() is strategy
                runs.append(train(strategy, job))
            assert dist.is_initialized() == adopts
            with pytest.raises(lockstep.LockstepError, match="shut down"):
                strategy.barrier()
        with pytest.raises(lockstep.LockstepError, match="No strategy"):
            lockstep.current_strategy()
        assert dict(os.environ) == before
        return runs

    for run_ in lockstep.launch(run, 2)[0]:
        assert_matches(run_, job)


@pytest.mark.default_cases("ddp", "fsdp", "zero2", "zero3")
@pytest.mark.also_freed
@pytest.mark.parametrize("backend", DISTRIBUTED)
def test_after_shutdown_a_whole_model_is_plain_and_a_sharded_one_says_so(backend):
    def run():
        with running(backend) as strategy:
            model, _ = strategy.prepare(models.mlp(), models.sgd)
        if backend in ("fsdp", "zero3"):
            with pytest.raises(lockstep.LockstepError, match="shut down"):
                model(torch.ones(1, 5))
        else:
            model(torch.ones(1, 5)).sum().backward()
            assert model[3].bias.grad.tolist() == [1, 1, 1]

    lockstep.launch(run, 2)


def test_a_device_that_is_not_there_is_an_error_and_not_a_fallback():
    if torch.cuda.is_available():
        pytest.skip("This machine has a GPU.")
    with pytest.raises(lockstep.ConfigError, match="sees no CUDA device"):
        lockstep.create_strategy("fsdp", device="cuda")
    with pytest.raises(lockstep.ConfigError, match="needs CUDA devices"):
        lockstep.create_strategy("ddp", process_group_backend="nccl")


def test_launch_raises_the_error_of_the_rank_that_failed_first():
    def run(strategy):
        if strategy.rank() == 1:
            raise KeyError("the cause")
        strategy.barrier()

    with pytest.raises(KeyError, match="the cause"):
        on_ranks("ddp", 2, run)


def test_a_registered_strategy_gets_its_own_options():
    @lockstep.register_strategy("greeter")
    class Greeter(lockstep.LocalStrategy):
        def __init__(self, greeting="hello", **options):
            super().__init__(**options)
            self.greeting = greeting

    try:
        with lockstep.create_strategy({"type": "greeter", "greeting": "hi"}, seed=3) as strategy:
            assert (type(strategy), strategy.greeting, strategy.config.seed) == (Greeter, "hi", 3)
        with pytest.raises(lockstep.ConfigError, match="built-in"):
            lockstep.register_strategy("ddp", Greeter)
    finally:
        del lockstep.config.names.registered["greeter"]
