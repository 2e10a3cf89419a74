"""No restart, rollback or other run loses a checkpoint."""

import collections
import os
import shutil
import stat
import traceback

import pytest
import torch

import lockstep
from lockstep import CheckpointError, CheckpointManager, CheckpointNotFoundError, ConfigError, LockstepWarning
from lockstep.checkpointing import clean_root, inspect_checkpoint
from lockstep.checkpointing.storage.local import LocalFolder
from tests.support.checkpoints import Counting, counted_step, counting, files_in, flip_bit, names_in
from tests.support.ranks import on_ranks
from tests.support.s3 import s3_server


def at(root, step):
    return f"{root}/step-{step:08d}"


def steps(root):
    return [int(name[5:]) for name in names_in(root)]


def resumed(root, step=None):
    with counting(root) as job:
        job.assert_at(found := job.checkpoints.resume(step))
        return found


@pytest.fixture
def root(tmp_path):
    with counting(tmp_path / "run") as job:
        job.save_each(10, 20, 30, 40)
    return tmp_path / "run"


def test_a_second_experiment_raises_at_its_first_update_or_save_and_changes_nothing(root):
    before = files_in(root)
    advice = r"up to step 40.*resume\(\).*another root.*resume\(step=0\)"
    with counting(root, keep=1) as job:
        for action in (lambda: job.checkpoints.save(50), lambda: job.checkpoints.snapshot(1), job.advance):
            with pytest.raises(CheckpointError, match=advice):
                action()
        job.assert_at(0)
    assert files_in(root) == before


def test_the_next_model_of_a_sweep_in_one_process_is_another_experiment(tmp_path):
    with counting(tmp_path) as first:
        first.save_each(1)
        second = Counting(first.strategy)
        with pytest.raises(CheckpointError, match="has not resumed"):
            CheckpointManager(second.handle, tmp_path).save(1)


def test_a_load_of_some_parts_or_from_another_root_is_no_going_back(root, tmp_path):
    copy = shutil.copytree(root, tmp_path / "copy")
    with counting(root) as job:
        job.handle.load(at(root, 10), only=["model"])
        job.handle.load(at(copy, 10))
        job.advance()
        with pytest.raises(CheckpointError, match="has not resumed"):
            job.checkpoints.save(11)
    with counting(copy) as job:
        job.checkpoints.resume()
        job.save_each(41)
    assert (resumed(root), resumed(copy)) == (40, 41)


@pytest.mark.parametrize("how", ["load", "link", "resume"])
def test_going_back_sets_the_later_checkpoints_aside_once_the_job_saves(root, how, tmp_path):
    (tmp_path / "good").symlink_to(at(root, 10))
    with counting(root, keep=3) as job:
        job.checkpoints.resume(step=10) if how == "resume" else job.handle.load(
            tmp_path / "good" if how == "link" else at(root, 10)
        )
        assert resumed(root) == 40
        job.save_each(11, 12, 13, 14)
        assert job.checkpoints.latest() == at(root, 14)
    assert (resumed(root), lockstep.read_state_dict(root, "counter")) == (14, 14)
    assert steps(root) == [12, 13, 14, 20, 30, 40]
    assert [counted_step(at(root, step)) for step in (20, 30, 40)] == [20, 30, 40]
    with pytest.raises(CheckpointError, match=r"set aside.*handle\.load"):
        resumed(root, 30)
    with pytest.raises(CheckpointNotFoundError, match=r"step 15.*14, 13, 12"):
        resumed(root, 15)
    assert len(clean_root(root)["set_aside"]) == 3
    assert steps(root) == [12, 13, 14]


@pytest.mark.parametrize("back", [0, 10])
def test_a_restarted_job_goes_back_only_once(root, back):
    for expected in (back, back + 2, back + 4):
        with counting(root, keep=1) as job:
            job.assert_at(step := job.checkpoints.resume(step=back))
            assert step == expected
            job.save_each(step + 1, step + 2)


def test_a_running_job_goes_back_as_often_as_it_asks(root):
    with counting(root) as job:
        for _ in range(2):
            assert job.checkpoints.resume(step=10) == 10
            job.save_each(11, 12)
    assert resumed(root) == 12


def test_a_save_at_the_step_of_one_that_is_set_aside_keeps_both(root):
    old = inspect_checkpoint(at(root, 20))["id"]
    with counting(root, keep=1) as job:
        job.checkpoints.resume(step=0)
        job.save_each(20)
        assert inspect_checkpoint(at(root, 20))["id"] != old
        job.save_each(21)
    assert resumed(root) == 21
    assert counted_step(f"{at(root, 20)}/data-{old}") == 20
    clean_root(root)
    assert steps(root) == [21]


def test_a_job_that_counts_its_steps_anew_is_resumed_at_its_last_save(root):
    with counting(root, keep=2) as job:
        job.checkpoints.resume()
        job.checkpoints.save(1, wait=True)
        assert job.checkpoints.latest() == at(root, 1)
    assert steps(root) == [1, 10, 20, 30, 40]


@pytest.mark.parametrize("pattern", ["data-*/*.safetensors", "manifest.json", "data-*"])
def test_a_checkpoint_whose_file_is_away_for_a_while_is_set_aside_and_never_deleted(root, pattern, tmp_path):
    away = next((root / "step-00000040").glob(pattern))
    away.rename(tmp_path / "away")
    with counting(root, keep=1) as job:
        with pytest.warns(LockstepWarning, match="DAMAGED checkpoint of step 40"):
            assert job.checkpoints.resume() == 30
        job.save_each(31, 41, 42)
    (tmp_path / "away").rename(away)
    assert (counted_step(at(root, 40)), steps(root)) == (40, [40, 42])


@pytest.mark.parametrize("step", [41, 100, 101])
def test_a_zombie_is_refused_by_a_series_at_any_step(root, step):
    with counting(root, keep=1) as zombie:
        zombie.checkpoints.resume()
        zombie.save_each(40)
        with counting(root) as requeued:
            requeued.checkpoints.resume()
            requeued.save_each(100)
            before = files_in(root)
            with pytest.raises(CheckpointError, match="Another job has saved step 100"):
                zombie.save_each(step)
            assert files_in(root) == before
            requeued.save_each(102)


def test_a_zombies_lower_step_stops_only_a_job_that_went_back(root):
    with counting(root) as zombie, counting(root) as requeued, counting(root) as rolled_back:
        zombie.checkpoints.resume()
        zombie.save_each(41)
        requeued.checkpoints.resume()
        rolled_back.checkpoints.resume(step=10)
        zombie.save_each(42)
        with pytest.raises(CheckpointError, match="Another job has saved step 42"):
            rolled_back.save_each(50)
        requeued.save_each(50)
    assert resumed(root) == 50


@pytest.mark.parametrize("has_saved", [True, False])
def test_a_zombie_is_refused_at_one_path_and_a_script_run_anew_is_not(tmp_path, has_saved):
    with counting() as zombie:
        if has_saved:
            zombie.handle.save(tmp_path, 50)
        with counting() as requeued:
            requeued.handle.save(tmp_path, 100)
        with pytest.raises(CheckpointError, match="Another job has saved step 100"):
            zombie.handle.save(tmp_path, 51)
    assert inspect_checkpoint(tmp_path)["step"] == 100
    with counting() as anew:
        anew.handle.save(tmp_path, anew.advance())
    assert counted_step(tmp_path) == 1


def test_an_evaluator_writes_nothing_and_the_trainer_goes_on(root):
    with counting(root) as trainer:
        trainer.checkpoints.resume()
        before = files_in(root)
        assert [resumed(root, step) for step in (None, 10, 0)] == [40, 10, 0]
        assert files_in(root) == before
        trainer.save_each(41)
    one, other = (inspect_checkpoint(at(root, step)) for step in (40, 41))
    assert (other["lineage"]["run"], other["lineage"]["parent"]) == (one["lineage"]["run"], one["id"])


def test_the_best_and_every_nth_are_kept_across_a_restart(tmp_path):
    scores = [5, 1, float("nan"), 7, torch.tensor(2.0), 9, None, 3, 0.5, 8, 8]
    for first, last in [(1, 6), (7, 11)]:
        with counting(tmp_path, keep=2, keep_every=4, keep_best=2) as job:
            job.checkpoints.resume()
            assert job.checkpoints.best() == (at(tmp_path, 2) if first > 1 else None)
            for step in range(first, last + 1):
                job.checkpoints.save(job.advance(), score=scores[step - 1])
    assert steps(tmp_path) == [2, 4, 8, 9, 10, 11]
    flip_bit(files_in(tmp_path / "step-00000009")[0])
    with counting(tmp_path, keep=1, keep_best=1) as job:
        job.checkpoints.resume()
        job.save_each(12)
        assert job.checkpoints.best() == at(tmp_path, 2)
        with pytest.raises(ConfigError, match="score is a number"):
            job.checkpoints.save(13, score="low")


def test_a_saves_requests_do_not_grow_with_the_folder(tmp_path, monkeypatch):
    calls = collections.Counter()

    def counted(method):
        return lambda *args: calls.update([method.__name__]) or method(*args)

    for name in ("entries", "subfolders", "stat", "read", "read_into", "link_target"):
        monkeypatch.setattr(LocalFolder, name, counted(getattr(LocalFolder, name)))

    def requests(keep):
        with counting(tmp_path / str(keep), keep=keep, keep_best=1) as job:
            job.save_each(*range(1, keep + 3))
            calls.clear()
            job.save_each(keep + 3)
        assert len(steps(tmp_path / str(keep))) == keep
        return dict(calls)

    assert requests(30) == requests(6)


@pytest.mark.also_freed
@pytest.mark.parametrize("store", ["disk", pytest.param("s3", marks=pytest.mark.full)])
def test_sharded_ranks_go_back_and_save_in_the_background(store, tmp_path):
    def run(strategy, root, back, count):
        job = Counting(strategy)
        checkpoints = CheckpointManager(job.handle, root, keep=3)
        job.assert_at(step := checkpoints.resume(back))
        for _ in range(count):
            checkpoints.save(job.advance())
        return step

    def scenario(root):
        legs = [("fsdp", 2, None, 5), ("zero2", 2, 3, 1), ("ddp", 2, 3, 0)]
        assert [on_ranks(backend, size, run, root, *rest)[0] for backend, size, *rest in legs] == [0, 3, 4]
        assert lockstep.launch(
            lambda: (counted_step(at(root, 5)), len(clean_root(root)["set_aside"])), 1
        ) == [(5, 2)]

    if store == "disk":
        return scenario(tmp_path)
    with s3_server() as server:
        return scenario(f"{server.bucket()}/run")


def test_private_files_stay_private_when_they_are_replaced(tmp_path):
    def modes(folder):
        return {stat.S_IMODE(path.stat().st_mode) for path in files_in(folder)}

    with counting() as job:
        for shard_size in ("1GB", 50, 50, "1GB"):
            job.strategy.export(job.model, tmp_path / "out", max_shard_size=shard_size)
            job.handle.save(tmp_path / "last", export=True)
            if (tmp_path / "seen").exists():
                assert modes(tmp_path) == {0o600}
            (tmp_path / "seen").touch()
            for path in files_in(tmp_path):
                os.chmod(path, 0o600)


@pytest.mark.parametrize(
    "url",
    [
        "memory://me:hunter2@host/run",
        "nowhere://me:hun/t@er2@host/run",
        "memory://host/run?X-Amz-Signature=hunter2",
    ],
)
def test_no_message_shows_a_urls_secret(url):
    with counting() as job:
        for call in (job.handle.load, job.handle.load_foreign, lockstep.read_state_dict):
            with pytest.raises(CheckpointError, match="host/run") as caught:
                call(url)
            assert "er2" not in "".join([repr(caught.value), *traceback.format_exception(caught.value)])
