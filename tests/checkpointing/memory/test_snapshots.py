"""Snapshots in shared memory. A folder of its own stands for each machine's."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

import lockstep
from lockstep import CheckpointError, CheckpointManager, LockstepWarning
from lockstep.checkpointing import clean_root
from lockstep.checkpointing.memory.writer import choose_peers
from tests.support import ROOT
from tests.support.checkpoints import ADAMW, Counting, Trainee, counting, files_in, flip_bit, joined, names_in
from tests.support.parity import assert_matches
from tests.support.ranks import every_way, on_ranks


class Crash(Exception):
    pass


@contextlib.contextmanager
def crashing(root, **options):
    with contextlib.suppress(Crash), counting(root, **options) as job:
        yield job
        raise Crash


def take(job, count):
    for _ in range(count):
        job.checkpoints.snapshot(job.advance())


def resumed(root, step=None):
    with counting(root) as job:
        job.assert_at(found := job.checkpoints.resume(step))
        return found


def place(strategy, memory, machines):
    os.environ["LOCKSTEP_SNAPSHOT_DIR"] = str(memory / machines[strategy.rank()])


@pytest.fixture
def root(tmp_path, memory):
    """A job has saved step 2, taken snapshots up to step 5, and failed."""
    with crashing(tmp_path / "run") as job:
        job.save_each(2)
        take(job, 3)
    return tmp_path / "run"


@pytest.mark.also_freed
@pytest.mark.parametrize(
    ("saver", "loader", "left"),
    [
        ("fsdp", "zero2", "b"),
        ("zero3", "ddp", "acd"),
        pytest.param("ddp", "zero3", "bbc", marks=pytest.mark.full),
        pytest.param("zero1", "local", "a", marks=pytest.mark.full),
        pytest.param("zero2", "fsdp", "ca", marks=pytest.mark.full),
    ],
)
def test_the_machines_that_are_left_go_on_as_an_unbroken_run(saver, loader, left, tmp_path, memory):
    def leg(strategy, machines, updates):
        place(strategy, memory, machines)
        trainee = Trainee.of(strategy)
        checkpoints = CheckpointManager(trainee.handle, tmp_path)
        step, run = checkpoints.resume(), trainee.train(updates)
        checkpoints.snapshot(step + len(run.losses))
        if updates:
            # The snapshot is of the state before this.
            trainee.train(1)
            checkpoints.request_stop()
            checkpoints.should_stop()
        return step, run

    machines = "abc" if "c" in left else "aba"
    _, before = on_ranks(saver, 3, leg, machines, 4, global_batch_size=12)[0]
    step, after = on_ranks(loader, len(left), leg, left, None, global_batch_size=12)[0]
    assert step == 4
    assert_matches(joined(before, after), ADAMW)
    assert not [file for machine in left for file in files_in(memory / machine)]
    assert names_in(tmp_path) == []


@pytest.mark.also_freed
@every_way("fsdp", among=["ddp", "fsdp", "zero3"])
def test_a_rank_killed_right_after_the_call_costs_at_most_that_update(backend, tmp_path, memory):
    def run(strategy, machines):
        place(strategy, memory, machines)
        job = Counting(strategy, width=700)
        job.checkpoints = CheckpointManager(job.handle, tmp_path)
        job.assert_at(step := job.checkpoints.resume())
        if not step:
            take(job, 4)
            os.kill(os.getpid(), signal.SIGKILL)
        return step

    with pytest.raises(lockstep.LockstepError):
        on_ranks(backend, 2, run, "ab")
    shard = 4 * (700 * 700 + 700)
    assert 4 * shard < sum(file.stat().st_size for file in files_in(memory / "a")) < 4.3 * shard
    assert on_ranks(backend, 2, run, "bc")[0] in (3, 4)


def test_each_shard_has_its_second_copy_on_another_machine():
    assert choose_peers([0, 0]) == {}
    assert choose_peers([0, 0, 2, 2, 4]) == {0: 2, 1: 3, 2: 4, 3: 4, 4: 0}


def test_a_damaged_copy_gives_way_to_the_other_machines(tmp_path, memory):
    def run(strategy):
        place(strategy, memory, "ab")
        job = Counting(strategy)
        job.checkpoints = CheckpointManager(job.handle, tmp_path)
        job.assert_at(step := job.checkpoints.resume())
        take(job, 0 if step else 1)
        job.checkpoints.request_stop()
        return step

    on_ranks("ddp", 2, run)
    flip_bit(next(memory.glob("a/*/slot-0/*/rank00000-*")), 0)
    assert on_ranks("ddp", 2, run) == [1, 1]


def test_a_resume_takes_the_newest_whole_snapshot_or_checkpoint(root, memory):
    assert resumed(root) == 5
    for slot, expected in [(0, 4), (1, 2)]:
        flip_bit(next(memory.glob(f"*/slot-{slot}/*/*.safetensors")), 0)
        with pytest.warns(LockstepWarning, match="incomplete snapshot"):
            assert resumed(root) == expected


def test_a_later_checkpoint_counts_before_a_snapshot(root):
    with crashing(root) as job:
        job.checkpoints.resume()
        take(job, 1)
        job.save_each(8)
    assert resumed(root) == 8


def test_a_snapshot_is_private_and_never_another_roots_or_runs(root, memory, tmp_path):
    assert not [path for path in memory.rglob("*") if path.stat().st_mode & 0o077]
    assert resumed(shutil.copytree(root, tmp_path / "copy")) == 2
    (store,) = memory.iterdir()
    store.chmod(0o777)
    assert resumed(root) == 2
    store.chmod(0o700)
    shutil.rmtree(root)
    assert resumed(root) == 0
    with crashing(root) as job:
        take(job, 1)
    assert (resumed(root), store.exists()) == (1, False)


@pytest.mark.parametrize("writes", ["snapshot", "save"])
@pytest.mark.parametrize("back", [0, 2])
def test_going_back_leaves_the_snapshots_behind_and_happens_once(root, back, writes):
    with crashing(root) as job:
        assert job.checkpoints.resume(step=back) == back
        getattr(job.checkpoints, writes)(job.advance())
    assert (resumed(root), resumed(root, back)) == (back + 1, back + 1)


def test_a_zombie_cannot_take_over_from_a_job_that_has_only_taken_snapshots(tmp_path, memory):
    with crashing(tmp_path) as zombie:
        take(zombie, 2)
        zombie.checkpoints.wait()
        with crashing(tmp_path) as requeued:
            requeued.checkpoints.resume()
            take(requeued, 3)
        for call in (zombie.checkpoints.snapshot, lambda step: zombie.checkpoints.save(step, wait=True)):
            with pytest.raises(CheckpointError, match="Another job has saved a snapshot"):
                call(3)
    assert resumed(tmp_path) == 5


def test_a_job_that_loses_its_memory_or_outgrows_it_goes_on_taking_snapshots(tmp_path, memory):
    with crashing(tmp_path) as job:
        log = {"text": b""}
        job.handle = job.strategy.create_checkpoint_handle(
            job.model, optimizer=job.optimizer, counter=job.counter, log=log
        )
        job.checkpoints = CheckpointManager(job.handle, tmp_path)
        for change in (lambda: clean_root(tmp_path), lambda: log.update(text=bytes(10**6))):
            take(job, 2)
            change()
        take(job, 1)
    assert (resumed(tmp_path), len(names_in(memory))) == (5, 1)


def test_a_new_manager_for_each_snapshot_uses_the_same_memory(tmp_path, memory):
    with crashing(None) as job:
        stores = set()
        for _ in range(3):
            CheckpointManager(job.handle, tmp_path).snapshot(job.advance())
            stores |= set(memory.iterdir())
    assert (len(stores), resumed(tmp_path)) == (1, 3)


def test_too_little_shared_memory_raises_with_the_need(tmp_path, memory, monkeypatch):
    usage = shutil.disk_usage(memory)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with (
        counting(tmp_path) as job,
        pytest.raises(CheckpointError, match=r"need \d+\.\d kB .* has 1\.0 kB.*shm-size"),
    ):
        take(job, 1)
    assert names_in(memory) == names_in(tmp_path) == []


def test_the_snapshots_of_deleted_and_long_dead_runs_go_when_another_job_takes_one(tmp_path, memory):
    stores = {}
    for name in ("deleted", "old", "recent"):
        with crashing(tmp_path / name) as job:
            take(job, 1)
        (stores[name],) = set(memory.iterdir()) - set(stores.values())
    shutil.rmtree(tmp_path / "deleted")
    for path in [stores["old"], *stores["old"].iterdir()]:
        os.utime(path, (time.time() - 2 * 86400,) * 2)
    with counting(tmp_path / "new") as job:
        take(job, 1)
    assert list(memory.iterdir()) == [stores["recent"]]
    assert clean_root(tmp_path / "recent")["snapshot_bytes"] > 0
    assert (names_in(memory), resumed(tmp_path / "recent")) == ([], 0)


def test_only_a_job_that_has_trained_to_its_end_removes_the_snapshots(root, memory):
    assert resumed(root) == 5
    with counting(root) as job:
        job.checkpoints.resume()
        take(job, 1)
        job.checkpoints.request_stop()
    with counting(root) as job:
        assert job.checkpoints.resume() == 6
        job.save_each(7)
    assert (names_in(memory), names_in(root)) == ([], ["step-00000002", "step-00000007"])


SCRIPT = """
import sys, torch, lockstep
strategy = lockstep.create_strategy("local", device="cpu")
handle = strategy.create_checkpoint_handle(strategy.prepare_eval(torch.nn.Linear(1, 1)))
checkpoints = lockstep.CheckpointManager(handle, sys.argv[1])
checkpoints.snapshot(1)
"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("ending", "stays"),
    [("pass", False), ("1 / 0", True), ("sys.exit(1)", True), ("checkpoints.save(1); sys.exit()", False)],
)
def test_a_script_that_never_shuts_down_keeps_its_snapshots_only_if_it_may_have_failed(
    ending, stays, tmp_path, memory
):
    (tmp_path / "script.py").write_text(SCRIPT + ending)
    subprocess.run([sys.executable, tmp_path / "script.py", tmp_path / "run"], cwd=ROOT, check=not stays)
    assert bool(names_in(memory)) == stays
