"""Starting and ending a job on GPUs."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import lockstep
from lockstep.environment import changed_environment
from lockstep.shards import Shard
from tests.support import gpus, models
from tests.support.gpu_ranks import launch_on_gpus, on_gpus, place_of
from tests.support.parity import Job, assert_matches, train
from tests.support.ports import free_port
from tests.support.ranks import backend_of, running


class Failure(Exception):
    pass


def test_the_default_strategy_is_ddp_over_nccl_on_one_gpu():
    def run():
        with lockstep.create_strategy() as strategy:
            model, _ = strategy.prepare(models.mlp(), models.sgd)
            return backend_of(strategy, model), dist.get_backend(), str(next(model.parameters()).device)

    assert launch_on_gpus(run, 1) == [("ddp", "nccl", "cuda:0")]


@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero2", "zero3"])
def test_the_callers_nccl_group_is_adopted_and_outlives_a_failure(backend):
    job = Job(epochs=1)
    # As DeepSpeed and many scripts start NCCL. Later groups are then split from it, which gloo can't simulate.
    eager = None if gpus.IS_SIMULATED else torch.device("cuda:0")

    def run():
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=eager)
        with contextlib.suppress(Failure), running(backend, device="cuda", global_batch_size=12) as strategy:
            trained = train(strategy, job)
            raise Failure
        dist.all_reduce(torch.ones(1, device="cuda"))
        dist.destroy_process_group()
        return trained

    assert_matches(launch_on_gpus(run, 1)[0], job)


def test_a_device_that_is_not_there_is_refused():
    def run():
        with pytest.raises(lockstep.ConfigError, match=r"'cuda:99'.* sees \d+ CUDA devices"):
            lockstep.create_strategy(device="cuda:99")

    launch_on_gpus(run, 1)


def test_two_local_ranks_on_one_gpu_are_refused_before_nccl_starts():
    def run():
        with changed_environment({"NCCL_HOSTID": None}):
            with pytest.raises(lockstep.ConfigError, match=r"ranks 0, 1 would share GPU .*'gloo'"):
                lockstep.create_strategy(device="cuda:0")
            assert not dist.is_initialized()
            with lockstep.create_strategy(device="cuda:0", process_group_backend="gloo") as strategy:
                return strategy.allreduce(torch.ones((), device="cuda:0")).item()

    assert launch_on_gpus(run, 2) == [2, 2]


def start_ranks(script, *arguments, variables=lambda rank: {}):
    """With no launcher, which would end one rank when the other fails."""
    port = free_port()
    return [
        subprocess.Popen(
            [sys.executable, "-c", script, *arguments],
            env=gpus.environment() | place_of(rank, 2, port) | variables(rank),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]


def end(processes):
    for process in processes:
        process.kill()
        process.communicate()


SUM = """
import torch, lockstep
with lockstep.create_strategy(device="cuda:0", timeout=120) as strategy:
    print("sum", strategy.allreduce(torch.ones((), device=strategy.device)).item())
"""


def test_ranks_that_each_see_one_gpu_of_their_own_run():
    if gpus.count() < 2:
        pytest.skip("It needs two GPUs.")
    numbers = ["0", "1"] if os.environ[gpus.HIDDEN] in ("all", "") else os.environ[gpus.HIDDEN].split(",")
    ranks = start_ranks(
        SUM, variables=lambda rank: {"CUDA_VISIBLE_DEVICES": numbers[rank], "SIMULATED_CUDA_DEVICES": "1"}
    )
    try:
        assert all("sum 2.0" in rank.communicate(timeout=240)[0] for rank in ranks)
    finally:
        end(ranks)


FAILING = """
import sys, time, torch, lockstep
from tests.support import models

backend, transport = sys.argv[1:]
with lockstep.create_strategy(backend, process_group_backend=transport, timeout=1000) as strategy:
    model, optimizer = strategy.prepare(models.mlp(), models.sgd)
    strategy.backward(model(torch.ones(1, 5, device=strategy.device)).sum(), model)
    strategy.step(optimizer)
    if strategy.rank() == 0:
        time.sleep(1000)
    # A collective that the other rank never joins.
    pending = torch.distributed.all_reduce(torch.ones(1, device=strategy.device), async_op=True)
    raise KeyError("the loop's own bug")
"""


@pytest.mark.default_cases("zero3-nccl")
@pytest.mark.parametrize(("backend", "transport"), [("zero3", "nccl"), ("fsdp", "nccl"), ("ddp", "gloo")])
def test_an_exception_ends_its_process_without_waiting_for_the_other_ranks(backend, transport):
    ranks = start_ranks(FAILING, backend, transport)
    try:
        output, _ = ranks[1].communicate(timeout=120)
        assert ranks[1].returncode == 1
        assert 'KeyError: "the loop\'s own bug"' in output
        assert ranks[0].poll() is None
    finally:
        end(ranks)


@pytest.mark.parametrize("home", ["cuda", "cpu"])
def test_shards_on_the_device_or_offloaded_give_the_full_tensor(home):
    def run(strategy):
        comm, rank, full = strategy.training.comm, strategy.rank(), torch.arange(12.0, device=home).view(4, 3)
        flat, columns = full.view(-1), [(0, 1), (1, 2)][rank]
        for fields in [
            {"data": flat.chunk(2)[rank], "start": 6 * rank, "chunk": 6},
            {"data": flat.split([11, 1])[rank], "start": 11 * rank},
            {"data": full.narrow(1, *columns), "box": ((0, 4), columns)},
        ]:
            everywhere, on_last = (comm.gather_full(Shard(shape=(4, 3), **fields), dst) for dst in (None, 1))
            assert (everywhere.device, everywhere.tolist()) == (strategy.device, full.tolist())
            assert torch.equal(on_last, full.cpu()) if rank else on_last is None

    on_gpus("ddp", 2, run)
