"""A kill at any moment of a save leaves the old checkpoint or the new one, and never a mixture."""

import itertools
import os
import random
import resource
import shutil
import signal
import sys
import warnings

import pytest
from safetensors.torch import load_file

import lockstep
from lockstep.checkpointing import inspect_checkpoint
from lockstep.checkpointing.storage.local import LocalFolder
from tests.support.checkpoints import Counting, counted_step, files_in, names_in
from tests.support.ranks import on_ranks

CHANGES = {"os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink"}


def before_each_change(root, callback):
    """Call back just before this process changes anything under `root`. It can't be taken back."""

    def hook(event, arguments):
        is_change = event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if is_change and str(arguments[event == "os.symlink"]).startswith(str(root)):
            callback()

    sys.addaudithook(hook)


def die_at(root, point, in_mid_write):
    changes = itertools.count(1)

    def count():
        if next(changes) != point:
            return
        if not in_mid_write:
            os.kill(os.getpid(), signal.SIGKILL)
        # The kernel ends the process once it has written 100 bytes of its next file.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    before_each_change(root, count)


def train_until_killed(strategy, root, promised, victim, point, in_mid_write, wait):
    """Saves into a series and over a single folder, and notes each step whose saves were reported done."""
    job = Counting(strategy)
    checkpoints = lockstep.CheckpointManager(job.handle, root / "series", keep=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Passing over the incomplete")
        job.assert_at(checkpoints.resume())
    if strategy.rank() == victim:
        die_at(root, point, in_mid_write)
    for _ in range(2 if victim is None else 100):
        step = job.advance()
        checkpoints.save(step, wait=wait)
        job.handle.save(root / "single", step, wait=wait, export=step % 2 == 0)
        job.handle.wait()
        (promised / str(step)).touch()
    return step


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("seed", "kills", "backends"),
    [
        (0, 10, ["ddp", "fsdp"]),
        pytest.param(1, 30, ["ddp", "fsdp"], marks=pytest.mark.full),
        pytest.param(2, 24, ["fsdp", "zero1", "zero2", "zero3"], marks=pytest.mark.full),
    ],
)
def test_ranks_killed_at_seeded_points_lose_and_mix_nothing(tmp_path, seed, kills, backends):
    root, promised, chance = tmp_path / "run", tmp_path / "promised", random.Random(seed)
    promised.mkdir()
    on_ranks("ddp", 2, train_until_killed, root, promised, None, 0, False, True)
    for _ in range(kills):
        # The coordinator makes about 40 changes a round, and the other rank 6.
        victim = int(chance.random() < 0.3)
        plan = victim, chance.randint(1, 12 if victim else 80), chance.random() < 0.3, chance.random() < 0.5
        with pytest.raises(lockstep.LockstepError, match=r"exit code -(9|25)|did not finish") as ending:
            on_ranks(chance.choice(backends), 2, train_until_killed, root, promised, *plan)
        newest = max(int(name) for name in names_in(promised))
        whole = [folder for folder in (root / "series").iterdir() if (folder / "manifest.json").exists()]
        assert max(map(counted_step, whole)) >= newest, (plan, ending.value)
        assert counted_step(root / "single") >= newest, (plan, ending.value)

    step, _ = on_ranks("ddp", 2, train_until_killed, root, promised, None, 0, False, True)
    assert names_in(root / "series") == [f"step-{step:08d}"]
    for folder in [root / "single", root / "series" / f"step-{step:08d}"]:
        assert len(files_in(folder)) == inspect_checkpoint(folder)["files"] + 1


def test_every_moment_of_a_save_shows_a_whole_checkpoint_that_the_next_save_tidies(tmp_path):
    def run(strategy):
        LocalFolder.concurrency = 1
        root, moments = tmp_path / "run", []
        job = Counting(strategy)

        def save_both(folder, step):
            lockstep.CheckpointManager(job.handle, folder / "series", keep=1).save(step, wait=True)
            job.handle.save(folder / "single", step, export=True)

        save_both(root, job.advance())
        before_each_change(
            root, lambda: moments.append(shutil.copytree(root, tmp_path / f"{len(moments)}", symlinks=True))
        )
        save_both(root, job.advance())
        warnings.filterwarnings("ignore", "Passing over the incomplete")
        seen = []
        for moment in moments:
            single = counted_step(moment / "single")
            exported = load_file(inspect_checkpoint(moment / "single")["export"] + "/model.safetensors")
            assert (exported["vector"] == -single * (single + 1) / 2).all()
            resumed = lockstep.CheckpointManager(job.handle, moment / "series").resume()
            job.assert_at(resumed)
            job.handle.load(moment / "single")
            assert (
                load_file(moment / "single/export/model.safetensors")["vector"] == exported["vector"]
            ).all()
            seen.append((resumed, single))
            job.handle.load(moment / "series" / f"step-{resumed:08d}")
            save_both(moment, 3)
            assert names_in(moment / "series") == ["step-00000003"]
            assert len(list(moment.rglob("*"))) == len(list(root.rglob("*")))
        return seen

    [seen] = on_ranks("local", 1, run)
    assert seen == sorted(seen)
    assert set(seen) == {(1, 1), (2, 1), (2, 2)}


@pytest.mark.skipif(sys.platform != "linux", reason="It reads descriptors' paths from /proc.")
def test_all_data_is_flushed_before_the_commit_and_the_commit_after_it(strategy, tmp_path, monkeypatch):
    job, events = Counting(strategy), []
    fsync, replace = os.fsync, os.replace
    monkeypatch.setattr(
        os, "fsync", lambda fd: (fsync(fd), events.append(os.readlink(f"/proc/self/fd/{fd}")))
    )
    monkeypatch.setattr(os, "replace", lambda old, new: (events.append("commit"), replace(old, new)))
    folder = tmp_path.resolve() / "new"
    job.handle.save(folder, job.advance(), export=True)
    commit = events.index("commit")
    data = [path for path in files_in(folder) if path.name != "manifest.json"]
    needed = {*data, *(path.parent for path in data), folder, folder.parent, data[0].with_name("claim")}
    assert set(map(str, needed)) <= set(events[:commit])
    assert events[commit + 1] == str(folder)
