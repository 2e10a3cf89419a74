"""Frozen and dead ranks are named in good time, and a scheduler's warning leaves room to save."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import lockstep
from lockstep.checkpointing.storage.local import LocalFolder
from tests.support.checkpoints import Counting, counted_step
from tests.support.data import Counting as Stream
from tests.support.processes import wait_until
from tests.support.ranks import DISTRIBUTED, every_way, on_ranks, running
from tests.support.zenflow import forget_adam_kernel

TIMEOUT = 4


@every_way("ddp", among=DISTRIBUTED)
@pytest.mark.parametrize("frozen", [0, pytest.param(1, marks=pytest.mark.full)])
def test_a_frozen_rank_is_named_and_the_others_end(backend, frozen):
    def run():
        try:
            with running(backend, timeout=TIMEOUT) as strategy:
                job = Counting(strategy)
                job.advance()
                strategy.barrier()
                if strategy.rank() == frozen:
                    time.sleep(0.2)
                    os.kill(os.getpid(), signal.SIGSTOP)
                began = time.monotonic()
                job.advance()
        except lockstep.RankMismatchError as error:
            # `launch` would wait for the frozen rank unless one fails.
            raise TimeoutError(time.monotonic() - began, str(error)) from None

    with pytest.raises(TimeoutError) as caught:
        lockstep.launch(run, 2)
    seconds, message = caught.value.args
    assert ["(rank 0, or the launcher", "rank 1: died or frozen"][frozen] in message
    assert seconds < 4 * TIMEOUT


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_in_a_background_save_is_named(victim, tmp_path, monkeypatch):
    class Deadly(LocalFolder):
        def write(self, name, chunks):
            if name.endswith(".index"):
                os.kill(os.getpid(), signal.SIGKILL)
            super().write(name, chunks)

    def run(strategy):
        job = Counting(strategy)
        job.handle.save(tmp_path / "run", job.advance())
        kind = Deadly if strategy.rank() == victim else LocalFolder
        committed = job.handle.save(kind(tmp_path / "run"), job.advance(), wait=False)
        (tmp_path / "error").write_text(str(committed.exception()))

    monkeypatch.setattr("lockstep.ranks.launch.GRACE_SECONDS", 60)
    with pytest.raises(lockstep.LockstepError, match="exit code -9"):
        on_ranks("ddp", 2, run, timeout=TIMEOUT)
    assert ["(rank 0, or the launcher", "rank 1: died or frozen"][victim] in (tmp_path / "error").read_text()
    assert counted_step(tmp_path / "run") == 1


@pytest.mark.parametrize(
    ("number", "dataset", "start"),
    [
        (signal.SIGTERM, range(1000), "fork"),
        (signal.SIGUSR1, Stream(1000), "fork"),
        pytest.param(signal.SIGTERM, range(1000), "spawn", marks=pytest.mark.full),
    ],
    ids=["SIGTERM", "SIGUSR1", "spawned"],
)
def test_a_signal_to_the_whole_process_group_leaves_the_workers_to_finish_the_save(
    number, dataset, start, tmp_path
):
    def run(strategy):
        os.setpgid(0, 0)
        job = Counting(strategy)
        plain = DataLoader(dataset, num_workers=1, multiprocessing_context=start)
        checkpoints = lockstep.CheckpointManager(job.handle, tmp_path)
        # The workers are older than the first call of should_stop, and are still read from after the signal.
        for _ in strategy.prepare_loader(plain, sharded=False):
            if (step := job.advance()) == 2:
                os.killpg(os.getpid(), number)
                time.sleep(0.3)
            if checkpoints.should_stop() and step == 8:
                checkpoints.save(step, wait=True)
                return step
        return None

    assert on_ranks("ddp", 2, run) == [8, 8]
    assert counted_step(tmp_path / "step-00000008") == 8


LEAVES_WORKERS = """
import os, sys, psutil, torch, lockstep
loader = torch.utils.data.DataLoader(range(100), num_workers=1, multiprocessing_context="fork")
batches = iter(lockstep.create_strategy("local", device="cpu").prepare_loader(loader))
next(batches)
print(psutil.Process().children()[0].pid, flush=True)
if sys.argv[1] == "SIGTERM":
    os.killpg(0, 15)
"""


@pytest.mark.parametrize("ending", ["exit", pytest.param("SIGTERM", marks=pytest.mark.full)])
def test_workers_still_end_with_their_rank(ending):
    def is_gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    words = [sys.executable, "-c", LEAVES_WORKERS, ending]
    result = subprocess.run(words, capture_output=True, text=True, start_new_session=True, timeout=120)
    assert (result.returncode, result.stderr) == (-signal.SIGTERM if ending == "SIGTERM" else 0, "")
    wait_until(lambda: is_gone(int(result.stdout)), 30)


def test_a_lock_that_a_killed_compiler_left_stops_nobody():
    from torch.utils import cpp_extension

    from lockstep.internals import deepspeed_adam

    def die_while_building():
        os.kill(os.getpid(), signal.SIGKILL)

    def build(dies):
        forget_adam_kernel()
        if dies:
            cpp_extension._write_ninja_file_and_build_library = lambda *_, **__: die_while_building()
            cpp_extension.JIT_EXTENSION_VERSIONER.entries.clear()
        return hasattr(deepspeed_adam.load_kernel(), "adam_update")

    with pytest.raises(lockstep.LockstepError, match="exit code -9"):
        lockstep.launch(build, 1, True)
    assert lockstep.launch(build, 2, False) == [True, True]


def test_ranks_compare_their_set_up_without_sending_it():
    class Counted(lockstep.Communicator):
        def allgather_object(self, value):
            sent.append(len(repr(value)))
            return [value] * self.size

    sent, place = [], {"rank": 0, "local_rank": 0, "local_size": 1, "device": torch.device("cpu")}
    Counted(size=64, **place).require_equal(
        "prepare", "models", {f"w{index}": "(4, 4)" for index in range(1000)}
    )
    assert sum(sent) < 100
