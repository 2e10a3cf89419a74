"""What goes wrong on one rank is raised on all, and the last checkpoint stays."""

import contextlib
import errno
import os
import tempfile
from pathlib import Path

import pytest

import lockstep
from lockstep import CheckpointError, RankMismatchError
from tests.support.checkpoints import Box, Counting, counted_step, files_in, no_room
from tests.support.ranks import on_ranks


def save_and_wait(handle, path, **options):
    handle.save(path, 2, **options)
    handle.wait()


@pytest.mark.also_freed
@pytest.mark.parametrize("backend", ["fsdp", pytest.param("zero2", marks=pytest.mark.full)])
def test_a_write_error_on_one_rank_raises_on_all_and_keeps_the_last_checkpoint(backend, tmp_path):
    def run(strategy):
        job = Counting(strategy)
        job.handle.save(tmp_path, job.advance())
        before = files_in(tmp_path)
        job.advance()
        for victim, options in [(1, {}), (0, {}), (1, {"wait": False}), (0, {"export": True})]:
            # Each rank has listed the files before any begins the next save.
            strategy.barrier()
            disk = no_room() if strategy.rank() == victim else contextlib.nullcontext()
            with disk, pytest.raises(CheckpointError, match=rf"Errno {errno.EFBIG}.*on rank {victim}"):
                save_and_wait(job.handle, tmp_path, **options)
            assert (counted_step(tmp_path), {*files_in(tmp_path)} ^ {*before}) == (1, set()), (
                victim,
                options,
            )
        strategy.barrier()
        job.handle.save(tmp_path, 2)

    on_ranks(backend, 2, run)
    assert counted_step(tmp_path) == 2


def test_a_folder_without_permission_fails_both_save_and_resume():
    def run(strategy, root):
        job = Counting(strategy)
        checkpoints = lockstep.CheckpointManager(job.handle, root, keep=1)
        checkpoints.save(job.advance(), wait=True)
        root.chmod(0)
        if os.geteuid() == 0:
            # Permissions don't bind root.
            os.seteuid(65534)
        with pytest.raises(CheckpointError, match="Permission denied"):
            checkpoints.save(2, wait=True)
        with pytest.raises(CheckpointError, match="Permission denied"):
            checkpoints.resume()

    with tempfile.TemporaryDirectory() as root:
        on_ranks("ddp", 2, run, Path(root))
        os.chmod(root, 0o700)
        assert counted_step(f"{root}/step-00000001") == 1


@pytest.mark.also_freed
def test_ranks_without_a_shared_disk_are_told_so(tmp_path):
    def run(strategy):
        job = Counting(strategy)
        job.handle.save(tmp_path / "disk0" / "step-00000001", job.advance())
        checkpoints = lockstep.CheckpointManager(job.handle, tmp_path / f"disk{strategy.rank()}", keep=1)
        with pytest.raises(CheckpointError, match=r"coordinator can't see every file.*disk that they share"):
            checkpoints.save(job.advance(), wait=True)
        with pytest.raises(CheckpointError, match=r"^Can't find .*disk that they share.*on rank 1"):
            checkpoints.resume()
        job.assert_at(2)

    on_ranks("fsdp", 2, run)
    assert files_in(tmp_path) == files_in(tmp_path / "disk0" / "step-00000001")


@pytest.mark.also_freed
@pytest.mark.parametrize("backend", ["ddp", pytest.param("zero3", marks=pytest.mark.full)])
def test_a_save_on_rank_0_alone_raises_a_rank_mismatch(backend, tmp_path):
    def run(strategy):
        handle = Counting(strategy).handle
        with pytest.raises(RankMismatchError, match="rank 0: in save; rank 1: in barrier"):
            handle.save(tmp_path) if strategy.is_coordinator() else strategy.barrier()
        if strategy.is_coordinator():
            with pytest.raises(RankMismatchError, match=r"rank 0: in save; rank 1: left the job"):
                lockstep.CheckpointManager(handle, tmp_path).save(1)

    on_ranks(backend, 2, run)
    assert files_in(tmp_path) == []


def test_ranks_that_disagree_save_nothing(tmp_path):
    def run(strategy):
        job, rank = Counting(strategy), strategy.rank()
        with pytest.raises(RankMismatchError, match=r"step \(rank 0: 0; rank 1: 1\)"):
            job.handle.save(tmp_path, rank)
        job.counter.value = {"seen": rank}
        with pytest.raises(CheckpointError, match=r"'counter' on rank 1 differs.*counter=lockstep.per_rank"):
            job.handle.save(tmp_path)
        own = lockstep.per_rank(Box({"tool": print if rank else None}))
        with pytest.raises(CheckpointError, match=r"Can't store own\['tool'\].*on rank 1"):
            strategy.create_checkpoint_handle(job.model, own=own).save(tmp_path)
        job.counter.value = 0
        strategy.backward(job.model(), job.model)
        with pytest.raises(CheckpointError, match="between backward and step"):
            job.handle.save(tmp_path)

    on_ranks("ddp", 2, run)
    assert files_in(tmp_path) == []


def test_a_per_rank_object_comes_back_to_its_rank_and_only_at_that_world_size(tmp_path):
    def run(strategy, saves):
        own = Box(f"of rank {strategy.rank()}")
        handle = strategy.create_checkpoint_handle(Counting(strategy).model, own=lockstep.per_rank(own))
        if saves:
            handle.save(tmp_path, 7)
            own.value = None
            handle.load(tmp_path)
            return own.value
        with pytest.raises(CheckpointError, match="each of 2 ranks, and there are now 1"):
            handle.load(tmp_path)
        return handle.load(tmp_path, only=["model"])

    assert on_ranks("ddp", 2, run, True) == ["of rank 0", "of rank 1"]
    assert lockstep.read_state_dict(tmp_path, "own") == ["of rank 0", "of rank 1"]
    assert on_ranks("local", 1, run, False) == [7]
