"""Snapshots, going back and loading into a changed job, on CUDA."""

import os

import pytest

import lockstep
from tests.support.changed_jobs import Loop, halving, keeping_state, layers
from tests.support.checkpoints import ADAMW, Trainee, joined
from tests.support.gpu_ranks import on_gpus
from tests.support.parity import TOLERANCE, assert_matches, distance


def leg(strategy, folder, machines, updates):
    os.environ["LOCKSTEP_SNAPSHOT_DIR"] = str(folder / machines[strategy.rank()])
    trainee = Trainee.of(strategy)
    checkpoints = lockstep.CheckpointManager(trainee.handle, folder / "run")
    step, run = checkpoints.resume(), trainee.train(updates)
    checkpoints.snapshot(step + len(run.losses))
    # The snapshot is of the state before this.
    trainee.train(1)
    checkpoints.request_stop()
    return run


@pytest.mark.parametrize(
    ("saver", "loader"), [("fsdp", "zero2"), pytest.param("zero3", "ddp", marks=pytest.mark.full)]
)
def test_a_snapshot_resumes_after_a_machine_is_replaced(saver, loader, tmp_path):
    before = on_gpus(saver, 2, leg, tmp_path, "ab", 4, global_batch_size=12)[0]
    after = on_gpus(loader, 2, leg, tmp_path, "cb", None, global_batch_size=12)[0]
    assert len(after.losses) == 2
    assert_matches(joined(before, after), ADAMW)


def go_back_with_changes(strategy, root):
    before = Loop(strategy, layers(0, trunk=6, head=3))
    checkpoints = lockstep.CheckpointManager(before.handle, root)
    for step in (2, 4):
        before.train(2)
        checkpoints.save(step, wait=True)
    after = Loop(strategy, layers(1, trunk=6, head=4), halving, 0.05)
    after.handle.load(root / "step-00000002", strict=False, hyperparameters="current")
    weights, checkpoints = after.train(1), lockstep.CheckpointManager(after.handle, root)
    checkpoints.save(3)
    assert checkpoints.resume() == 3

    hooked = Loop(strategy, keeping_state())
    hooked.model[0].seen = 7
    hooked.handle.save(root.with_name("hooked"))
    hooked.model[0].seen = 0
    hooked.handle.load(root.with_name("hooked"))
    assert hooked.model[0].seen == 7
    return weights


def test_a_job_goes_back_with_another_head_and_schedule(tmp_path):
    found = on_gpus("fsdp", 2, go_back_with_changes, tmp_path / "run")[0]
    (before := Loop(None, layers(0, trunk=6, head=3))).train(2)
    expected = Loop(None, layers(1, trunk=6, head=4), halving, 0.05).take_over(before, 2).train(1)
    assert distance(found, expected) < TOLERANCE
