"""Real ranks under a limit on open files that is as tight for them as 1,024 is for a job of hundreds."""

import resource
import subprocess
import sys

import psutil
import pytest
import torch.distributed as dist

import lockstep
from tests.support import models
from tests.support.ports import free_port


def lower_limit(room, *, is_hard):
    limit = psutil.Process().num_fds() + room
    hard = limit if is_hard else resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))


def start_and_save(folder, **options):
    with lockstep.create_strategy("ddp", device="cpu", timeout=30, **options) as strategy:
        model = strategy.prepare_eval(models.tiny_lm(layers=2))
        strategy.create_checkpoint_handle(model).save(folder, wait=False).result()
        return strategy.allgather_object(strategy.rank())


@pytest.mark.parametrize("options", [{}, {"pipeline_parallel_size": 2}], ids=["data", "pipeline"])
def test_a_job_starts_and_saves_under_a_low_soft_limit(options, tmp_path):
    def run():
        lower_limit(10, is_hard=False)
        return start_and_save(tmp_path, **options)

    assert lockstep.launch(run, 4) == [[0, 1, 2, 3]] * 4


def test_under_a_low_hard_limit_all_ranks_name_it_before_they_connect():
    def run():
        lower_limit(20, is_hard=True)
        with pytest.raises(lockstep.ConfigError, match=r"4 ranks needs .* open files .*`ulimit -n \d+`"):
            lockstep.create_strategy("ddp", device="cpu", timeout=30)
        assert not dist.is_initialized()

    lockstep.launch(run, 4)


def test_a_hard_limit_with_little_to_spare_is_accepted(tmp_path):
    def run():
        lower_limit(80, is_hard=True)
        return start_and_save(tmp_path)

    assert lockstep.launch(run, 4) == [[0, 1, 2, 3]] * 4


def test_one_of_4096_ranks_is_refused_at_once_under_a_hard_limit_of_4096(monkeypatch):
    def run():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 4096))
        monkeypatch.setenv("WORLD_SIZE", "4096")
        with pytest.raises(lockstep.ConfigError, match=r"4096 ranks needs at least 16\d\d\d open files"):
            lockstep.create_strategy("ddp", device="cpu", timeout=30)

    lockstep.launch(run, 1)


UNDER_TORCHRUN = """
import psutil, lockstep
with lockstep.create_strategy("ddp", device="cpu", timeout=60) as strategy:
    soft, hard = psutil.Process().parent().rlimit(psutil.RLIMIT_NOFILE)
    print("raised", soft == hard)
"""


@pytest.mark.full
def test_the_limit_of_the_torchrun_that_holds_the_store_is_raised_too():
    meeting = f"--master-addr=127.0.0.1 --master-port={free_port()} --nproc-per-node=2"
    line = f'ulimit -Sn 64; exec "$0" -m torch.distributed.run {meeting} --no-python "$0" -c "$1"'
    output = subprocess.check_output(["sh", "-c", line, sys.executable, UNDER_TORCHRUN], text=True)
    assert output.count("True") == 2
