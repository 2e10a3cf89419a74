"""A series of checkpoints: resuming, keeping, and stopping on a signal."""

import os
import shutil
import signal

import pytest
from torch.utils.data import DataLoader

import lockstep
from lockstep import CheckpointError, CheckpointManager, ConfigError, LockstepWarning
from tests.support.checkpoints import Counting, counted_step, files_in, flip_bit, names_in, rewrite_manifest
from tests.support.ranks import on_ranks


@pytest.fixture
def job(strategy, tmp_path):
    """Steps 1, 2 and 3 are saved under `tmp_path`."""
    job = Counting(strategy)
    checkpoints = CheckpointManager(job.handle, tmp_path)
    for _ in range(3):
        checkpoints.save(job.advance())
    checkpoints.wait()
    return job


def at(root, step):
    return root / f"step-{step:08d}"


def steps(root):
    return [int(name[5:]) for name in names_in(root)]


def damage(root, step):
    flip_bit(files_in(at(root, step))[0])


def test_a_new_run_resumes_at_zero_and_creates_nothing(strategy, tmp_path):
    checkpoints = CheckpointManager(Counting(strategy).handle, tmp_path / "new")
    assert (checkpoints.resume(), checkpoints.latest()) == (0, None)
    assert names_in(tmp_path) == []


def test_the_newest_checkpoint_is_the_one_with_the_highest_step(job, tmp_path):
    checkpoints = CheckpointManager(job.handle, tmp_path, keep=2)
    for step in [99_999_999, 100_000_000]:
        checkpoints.save(step)
    assert checkpoints.latest() == str(at(tmp_path, 100_000_000))
    assert checkpoints.resume() == 100_000_000
    assert sorted(steps(tmp_path)) == [99_999_999, 100_000_000]


def test_resume_passes_over_damaged_and_incomplete_checkpoints_with_a_warning(job, tmp_path):
    at(tmp_path, 4).mkdir()
    damage(tmp_path, 3)
    (at(tmp_path, 2) / "manifest.json").unlink()
    checkpoints = CheckpointManager(job.handle, tmp_path)
    with pytest.warns(LockstepWarning) as caught:
        assert checkpoints.resume() == 1
    assert [str(warning.message).split(".")[0] for warning in caught] == [
        "Passing over the incomplete checkpoint of step 4",
        "Passing over the DAMAGED checkpoint of step 3",
        "Passing over the DAMAGED checkpoint of step 2",
    ]
    job.assert_at(1)
    assert checkpoints.latest() == str(at(tmp_path, 1))


def test_resume_raises_when_no_checkpoint_is_good(job, tmp_path):
    for step in (1, 2, 3):
        damage(tmp_path, step)
    with pytest.warns(LockstepWarning), pytest.raises(CheckpointError, match="none is good"):
        CheckpointManager(job.handle, tmp_path).resume()


def test_resume_does_not_fall_back_from_a_newer_format_or_another_model(job, strategy, tmp_path):
    wider = Counting(strategy, width=6)
    wider.handle.save(at(tmp_path, 4), 4)
    with pytest.raises(CheckpointError, match="Misshapen keys: matrix"):
        CheckpointManager(job.handle, tmp_path).resume()
    rewrite_manifest(at(tmp_path, 4), lambda manifest: manifest.update(version=3))
    with pytest.raises(CheckpointError, match="Upgrade Lockstep"):
        CheckpointManager(job.handle, tmp_path).resume()
    job.assert_at(3)


def test_resume_raises_where_the_root_is_no_series(job, tmp_path):
    with pytest.raises(CheckpointError, match="Can't list"):
        CheckpointManager(job.handle, at(tmp_path, 3) / "manifest.json").resume()
    with pytest.raises(CheckpointError, match="is one checkpoint"):
        CheckpointManager(job.handle, at(tmp_path, 3)).resume()
    (tmp_path / "link").symlink_to(tmp_path / "disk that is not mounted")
    with pytest.raises(CheckpointError, match="link to nothing"):
        CheckpointManager(job.handle, tmp_path / "link" / "run").resume()


def test_a_damaged_checkpoint_does_not_count_towards_keep(job, tmp_path):
    damage(tmp_path, 3)
    checkpoints = CheckpointManager(job.handle, tmp_path, keep=2)
    checkpoints.save(job.advance(), wait=True)
    assert steps(tmp_path) == [2, 3, 4]
    damage(tmp_path, 4)
    checkpoints.save(job.advance(), wait=True)
    assert steps(tmp_path) == [2, 3, 4, 5]
    checkpoints.save(job.advance(), wait=True)
    assert steps(tmp_path) == [5, 6]


def test_keep_removes_no_file_that_lockstep_did_not_write(job, tmp_path):
    job.handle.save(at(tmp_path, 2), 2, export=True)
    [data] = at(tmp_path, 1).glob("data-*")
    foreign = [
        tmp_path / "notes.txt",
        at(tmp_path, 0) / "manifest.json",
        at(tmp_path, 1) / "eval.json",
        data / "mine.safetensors",
        (at(tmp_path, 2) / "export").resolve() / "README.md",
        tmp_path / "step-1" / "weights.bin",
    ]
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")
    CheckpointManager(job.handle, tmp_path, keep=1).save(job.advance(), wait=True)
    assert set(files_in(tmp_path)) - set(files_in(at(tmp_path, 4))) == set(foreign)


def test_keep_spares_a_linked_checkpoint_and_one_of_a_newer_format(job, tmp_path, tmp_path_factory):
    best = shutil.move(at(tmp_path, 1), tmp_path_factory.mktemp("best"))
    at(tmp_path, 1).symlink_to(best)
    rewrite_manifest(at(tmp_path, 2), lambda manifest: manifest.update(version=3))
    CheckpointManager(job.handle, tmp_path, keep=1).save(job.advance(), wait=True)
    assert steps(tmp_path) == [1, 2, 4]
    assert counted_step(best) == 1


def test_a_save_never_replaces_the_manifest_of_another_program(job, tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my app"}')
    with pytest.raises(CheckpointError, match="is not Lockstep's"):
        job.handle.save(tmp_path)
    assert (tmp_path / "manifest.json").read_text() == '{"name": "my app"}'


def test_a_damaged_checkpoint_can_be_saved_over(job, tmp_path):
    flip_bit(at(tmp_path, 3) / "manifest.json", 200)
    CheckpointManager(job.handle, tmp_path).save(3, wait=True)
    assert counted_step(at(tmp_path, 3)) == 3
    assert len(names_in(at(tmp_path, 3))) == 2


def test_bad_arguments_show_the_right_call(job, tmp_path):
    for arguments, options, message in [
        ((tmp_path, job.handle), {}, "Expected a checkpoint handle"),
        ((job.handle, tmp_path, 0), {}, "keep is a number from 1 up"),
        ((job.handle, tmp_path), {"keep_best": 0}, "keep_best is a number from 1 up"),
        ((job.handle, tmp_path), {"keep_every": 1.5}, "keep_every is a number from 1 up"),
        ((job.handle, None), {}, "path or an fsspec URL"),
        ((job.handle, tmp_path), {"storage_options": {"anon": True}}, "is a local path"),
        ((job.handle, tmp_path), {"export": {"dtyp": "bf16"}}, "Did you mean 'dtype'"),
    ]:
        with pytest.raises(ConfigError, match=message):
            CheckpointManager(*arguments, **options)
    for step in [-1, 1.5, "out", True]:
        with pytest.raises(ConfigError, match="A step is a whole number"):
            CheckpointManager(job.handle, tmp_path).save(step)


@pytest.mark.parametrize(("number", "receiver"), [(signal.SIGTERM, 1), (signal.SIGUSR1, 0)])
def test_a_signal_to_one_rank_stops_all_at_the_same_step(tmp_path, number, receiver):
    def run(strategy):
        handler = signal.getsignal(number)
        job = Counting(strategy)
        checkpoints = lockstep.CheckpointManager(job.handle, tmp_path)
        assert signal.getsignal(number) is handler
        while not checkpoints.should_stop():
            step = job.advance()
            assert step <= 3
            if (step, strategy.rank()) == (3, receiver):
                os.kill(os.getpid(), number)
        checkpoints.save(step)
        strategy.shutdown()
        assert signal.getsignal(number) is handler
        return step

    assert on_ranks("ddp", 2, run) == [3, 3]
    assert counted_step(at(tmp_path, 3)) == 3


def test_loader_workers_outlive_a_sigusr1(job, tmp_path):
    def signal_self(batch):
        os.kill(os.getpid(), signal.SIGUSR1)
        return batch

    CheckpointManager(job.handle, tmp_path).should_stop()
    loader = DataLoader(range(2), num_workers=1, collate_fn=signal_self, multiprocessing_context="fork")
    assert list(loader) == [[0], [1]]


def test_a_stop_can_be_requested_without_a_signal(job, tmp_path):
    checkpoints = CheckpointManager(job.handle, tmp_path)
    assert not checkpoints.should_stop()
    checkpoints.request_stop()
    assert checkpoints.should_stop()
