"""A reader beside a trainer, and two trainers on one path."""

import contextlib
import itertools
import os
import time
import warnings

import pytest
from safetensors.torch import load_file

import lockstep
from lockstep import CheckpointError, CheckpointManager
from lockstep.checkpointing import open_folder, verify_checkpoint
from lockstep.checkpointing.format import layout
from lockstep.checkpointing.format.reader import Reader
from lockstep.environment import changed_environment
from tests.support.checkpoints import Counting, counted_step, files_in, names_in
from tests.support.processes import beside, wait_until
from tests.support.ranks import on_ranks, running
from tests.support.s3 import s3_server


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.full)])
def root(request, tmp_path):
    with s3_server() if request.param == "s3" else contextlib.nullcontext() as server:
        yield f"{server.bucket()}/run" if server else str(tmp_path / "run")


@pytest.mark.parametrize(("backend", "size"), [("local", 1), pytest.param("fsdp", 2, marks=pytest.mark.full)])
def test_a_reader_always_gets_a_whole_checkpoint_while_the_trainer_prunes(root, backend, size, tmp_path):
    def train(is_wanted):
        with running("local") as strategy:
            job = Counting(strategy)
            checkpoints = CheckpointManager(job.handle, f"{root}/series", keep=1)
            while is_wanted():
                checkpoints.save(step := job.advance(), wait=True)
                job.handle.save(f"{root}/single", step)
                (tmp_path / "began").touch()

    def read(strategy):
        warnings.simplefilter("error", lockstep.LockstepWarning)
        warnings.filterwarnings("ignore", "Passing over the incomplete")
        job, steps = Counting(strategy), []
        checkpoints = CheckpointManager(job.handle, f"{root}/series")
        while len(set(steps)) < (40 if root.startswith("/") else 6):
            steps.append(checkpoints.resume())
            job.assert_at(steps[-1])
            job.assert_at(job.handle.load(f"{root}/single"))
            assert checkpoints.latest()
            assert lockstep.read_state_dict(f"{root}/single", "counter") >= steps[-1] - 1
        return steps

    with beside(train):
        wait_until((tmp_path / "began").exists)
        steps = on_ranks(backend, size, read)[0]
    assert 0 < steps[0] < steps[-1]
    assert steps == sorted(steps)


def test_a_reader_that_is_slower_than_the_trainer_holds_a_checkpoint(tmp_path, monkeypatch):
    with running("local") as strategy:
        trainer, reader, read = Counting(strategy), Counting(strategy), Reader.read
        checkpoints = CheckpointManager(trainer.handle, tmp_path, keep=1)
        checkpoints.save(trainer.advance(), wait=True)

        def overtaken(self, requests):
            checkpoints.save(trainer.advance(), wait=True)
            read(self, requests)

        with monkeypatch.context() as patch:
            patch.setattr(Reader, "read", overtaken)
            reader.assert_at(step := CheckpointManager(reader.handle, tmp_path).resume())
        assert 1 < step < trainer.counter.value
        checkpoints.save(step := trainer.advance(), wait=True)
        assert names_in(tmp_path) == [f"step-{step:08d}"]


def test_the_hold_of_a_killed_reader_blocks_no_save_and_ends_by_itself(tmp_path):
    with running("local") as strategy:
        job = Counting(strategy)
        job.handle.save(tmp_path, job.advance())
        (data,), count = tmp_path.glob("data-*"), len(files_in(tmp_path))
        hold = data / f"hold-{int(time.time()) + 600}-0123abcd"
        hold.touch()
        job.handle.save(tmp_path, job.advance())
        assert (counted_step(tmp_path), data.exists()) == (2, True)
        hold.rename(data / f"hold-{int(time.time()) - 1}-0123abcd")
        job.handle.save(tmp_path, job.advance())
        assert len(files_in(tmp_path)) == count


def test_of_two_jobs_on_one_path_one_whole_save_wins(root):
    def save_often():
        outcomes = []
        with running("local") as strategy:
            job = Counting(strategy)
            for _ in range(60 if root.startswith("/") else 15):
                try:
                    job.handle.save(root, job.advance(), export=True)
                    outcomes.append("saved")
                except CheckpointError as error:
                    outcomes.append("refused" if "Another job" in str(error) else str(error))
                with contextlib.suppress(lockstep.CheckpointNotFoundError):
                    job.assert_at(job.handle.load(root))
                    assert verify_checkpoint(root)
        return outcomes

    def as_a_job():
        with changed_environment({"RANK": None, "WORLD_SIZE": None}):
            return save_often()

    outcomes = {outcome for job in lockstep.launch(as_a_job, 2) for outcome in job}
    assert {"saved"} <= outcomes <= {"saved", "refused"}

    def check():
        step = counted_step(root)
        assert not root.startswith("/") or load_file(f"{root}/export/model.safetensors")["vector"][0] == -sum(
            range(step + 1)
        )

    lockstep.launch(check, 1)


@pytest.mark.filterwarnings("error:.*is not Lockstep's link")
@pytest.mark.parametrize("other_exports", [True, False])
def test_another_job_may_change_the_export_link_at_any_moment(other_exports, tmp_path, monkeypatch):
    with running("local") as strategy:
        first, second = Counting(strategy), Counting(strategy)
        first.advance(), second.advance(), second.advance()
        countdown = 0

        def interrupted(function):
            def call(*args, **kwargs):
                nonlocal countdown
                if str(root / "export") in args:
                    countdown -= 1
                    if countdown == 0:
                        second.handle.save(root, 2, export=other_exports)
                return function(*args, **kwargs)

            return call

        for name in ("lstat", "readlink", "symlink", "remove"):
            monkeypatch.setattr(os, name, interrupted(getattr(os, name)))
        for moment in itertools.count(1):
            root = tmp_path / str(moment)
            second.handle.save(root, 2, export=True)
            countdown = moment
            try:
                first.handle.save(root, 1, export=True)
            except CheckpointError as error:
                if "Another job began to save" not in str(error):
                    raise
            if countdown > 0:
                break
            folder = open_folder(root)
            has_export = other_exports or counted_step(root) == 1
            expected = layout.export_folder(layout.current_id(folder)) if has_export else None
            assert folder.link_target("export") == expected
    assert moment > 4


@pytest.mark.parametrize("scheme", ["file", "memory"])
def test_another_job_may_begin_and_finish_at_any_moment_of_a_save(scheme, tmp_path, monkeypatch):
    """On a disk the commit is a rename, and on an object store an upload."""
    with running("local") as strategy:
        first, second = Counting(strategy), Counting(strategy)
        first.advance(), second.advance(), second.advance()
        kind, outcomes = type(open_folder(f"{scheme}://{tmp_path}")), []
        monkeypatch.setattr(kind, "concurrency", 1)
        state = {"countdown": 0, "path": ""}

        def interrupted(method):
            def call(*args):
                state["countdown"] -= 1
                if state["countdown"] == 0:
                    second.handle.save(state["path"], 2, export=True)
                return method(*args)

            return call

        for name in ("write", "move", "remove", "entries", "stat", "read", "flush"):
            monkeypatch.setattr(kind, name, interrupted(getattr(kind, name)))
        while state["countdown"] <= 0:
            state.update(countdown=0, path=f"{scheme}://{tmp_path}/{len(outcomes)}")
            second.handle.save(state["path"], 2)
            state["countdown"] = len(outcomes) + 1
            try:
                first.handle.save(state["path"], 1, export=True)
                outcomes.append("saved")
            except CheckpointError as error:
                outcomes.append("refused" if "Another job began to save" in str(error) else str(error))
            left, state["countdown"] = state["countdown"], 0
            assert counted_step(state["path"]) in ((1, 2) if outcomes[-1] == "saved" else (2,))
            second.handle.save(state["path"], 2)
            folder = open_folder(state["path"])
            assert set(folder.entries()) == {"manifest.json", layout.data_folder(layout.current_id(folder))}
            state["countdown"] = left
    assert set(outcomes) == {"saved", "refused"}
