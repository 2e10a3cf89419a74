"""A background save holds the state as of the call, and its errors are never lost."""

import subprocess
import sys
import threading

import pytest
import torch

from lockstep import CheckpointError
from lockstep.checkpointing.format.manifest import new_header
from lockstep.checkpointing.format.planning import Item
from lockstep.checkpointing.snapshot import Snapshot
from lockstep.checkpointing.staging import Staging
from lockstep.checkpointing.storage.local import LocalFolder
from lockstep.shards import Shard
from tests.support.checkpoints import Counting, counted_step, names_in
from tests.support.ranks import DISTRIBUTED, every_way, on_ranks


class SlowDisk(LocalFolder):
    """It writes nothing until it is told to."""

    def __init__(self, path):
        super().__init__(path)
        self.go = threading.Event()

    def write(self, name, chunks):
        assert self.go.wait(300)
        super().write(name, chunks)


@pytest.mark.also_freed
@pytest.mark.parametrize(
    "backend",
    ["local", "fsdp", "zero3", *(pytest.param(b, marks=pytest.mark.full) for b in ["ddp", "zero1", "zero2"])],
)
def test_training_goes_on_and_the_checkpoint_holds_the_state_as_of_the_call(backend, tmp_path):
    def run(strategy):
        job, disk = Counting(strategy), SlowDisk(tmp_path)
        committed = job.handle.save(disk, job.advance(), wait=False)
        for _ in range(3):
            job.advance()
        assert names_in(tmp_path) == []
        strategy.barrier()
        disk.go.set()
        # The commit needs no further call from the training thread.
        assert committed.result(300) == str(tmp_path)
        job.assert_at(4)

    on_ranks(backend, 2, run)
    assert counted_step(tmp_path) == 1


@pytest.mark.also_freed
@every_way("zero2", "zero3", among=DISTRIBUTED)
def test_a_script_may_end_with_destroy_process_group_while_its_save_is_written(backend, tmp_path):
    def run(strategy):
        job, disk = Counting(strategy), SlowDisk(tmp_path)
        job.handle.save(disk, job.advance(), wait=False)
        torch.distributed.destroy_process_group()
        disk.go.set()

    on_ranks(backend, 2, run)
    assert counted_step(tmp_path) == 1


@pytest.mark.parametrize("call", ["save", "wait", "load", "shutdown"])
def test_an_error_is_logged_at_once_and_raised_by_the_next_call(strategy, tmp_path, call, caplog):
    job = Counting(strategy)
    (tmp_path / "file").touch()
    job.handle.save(tmp_path / "file" / "run", wait=False)
    calls = {
        "save": lambda: job.handle.save(tmp_path),
        "wait": job.handle.wait,
        "load": lambda: job.handle.load(tmp_path),
        "shutdown": strategy.shutdown,
    }
    with pytest.raises(CheckpointError, match="Not a directory"):
        calls[call]()
    assert "A background save failed" in caplog.text


def test_shutdown_finishes_a_save_that_began_after_finish_background_work(strategy, tmp_path):
    job = Counting(strategy)
    strategy.finish_background_work()
    (tmp_path / "file").touch()
    job.handle.save(tmp_path / "file" / "run", wait=False)
    with pytest.raises(CheckpointError, match="Not a directory"):
        strategy.shutdown()


def test_saves_of_two_handles_take_turns(tmp_path):
    def run(strategy):
        jobs = {"a": Counting(strategy), "b": Counting(strategy)}
        for name in "ababa":
            jobs[name].handle.save(tmp_path / name, jobs[name].advance(), wait=False)

    on_ranks("ddp", 2, run)
    assert (counted_step(tmp_path / "a"), counted_step(tmp_path / "b")) == (3, 2)


def test_staging_takes_one_shard_of_memory_and_uses_it_again():
    data, staging = torch.zeros(2**20), Staging()
    half = Item("model", "weight", Shard(shape=(2**20,), data=data, replicas=2))

    def staged():
        header = new_header(0, "a test", world_size=2, data_parallel_size=2, seed=0)
        snapshot = Snapshot(header, {"model": "model"}, [half])
        snapshot.stage(staging.buffers_for(snapshot.files))
        return snapshot.files

    [[first]] = staged()
    data += 1
    assert first.data.untyped_storage().nbytes() == data.nbytes // 2
    assert not first.data.any()
    [[second]] = staged()
    assert second.data.data_ptr() == first.data.data_ptr()
    assert second.data.all()


EXITS_AT_ONCE = """
import sys, threading, torch, lockstep
from lockstep.checkpointing.storage.local import LocalFolder

class LateDisk(LocalFolder):
    def write(self, name, chunks):
        threading.Event().wait(0.3)
        super().write(name, chunks)

strategy = lockstep.create_strategy("local", device="cpu")
handle = strategy.create_checkpoint_handle(strategy.prepare_eval(torch.nn.Linear(2, 2)))
handle.save(LateDisk(sys.argv[1]), 5, wait=False)
"""


def exit_in_mid_save(path):
    return subprocess.run([sys.executable, "-c", EXITS_AT_ONCE, path], capture_output=True, text=True)


def test_a_process_that_exits_normally_finishes_its_save(tmp_path):
    ending = exit_in_mid_save(tmp_path)
    assert ending.returncode == 0, ending.stderr
    assert "manifest.json" in names_in(tmp_path)


@pytest.mark.full
def test_a_process_whose_last_save_fails_exits_with_an_error(tmp_path):
    (tmp_path / "file").touch()
    ending = exit_in_mid_save(tmp_path / "file" / "run")
    assert ending.returncode == 1
    assert "CheckpointError" in ending.stderr
