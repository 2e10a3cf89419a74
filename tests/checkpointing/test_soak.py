"""One job lives through seeded faults of every kind, and ends with the weights of an unbroken run."""

import collections
import contextlib
import dataclasses
import os
import random
import shutil
import signal
import threading
import time
import warnings

import pytest
import torch

import lockstep
from tests.support import models
from tests.support.checkpoints import Trainee, no_room
from tests.support.parity import TOLERANCE, distance, regression_job
from tests.support.processes import beside
from tests.support.ranks import DISTRIBUTED, on_ranks, running
from tests.support.s3 import s3_server

FAULTS = ["kill"] * 4 + ["freeze", "SIGTERM", "SIGTERM", "full disk", "outage", "reader", "writer", "writer"]
FAULTS += ["lost machine"] * 3 + ["rollback"] * 2


def with_dropout():
    return torch.nn.Sequential(torch.nn.Dropout(0.2), models.mlp())


# Three updates an epoch. The weight decay keeps rounding errors from adding up over so many.
JOB = regression_job(
    build=with_dropout, optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.02, 0.5, weight_decay=0.1)
)
OPTIONS = {"global_batch_size": 12, "seed": 0}
MOST_STEPS = 3000
# A launch ends by itself after this many.
STEPS = 5
TIMEOUT = 3
NO_RETRIES = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}


def unbroken_run(strategy, steps):
    """In one process, with no checkpoint. Plain PyTorch would draw other dropout masks."""
    trainee = Trainee.of(strategy, JOB)
    return [trainee.weights(), *(trainee.train(1).weights for _ in range(steps))]


@dataclasses.dataclass
class Soak:
    """The job takes a snapshot of each step, saves some to a disk and to S3, and resumes from either root.

    A note named `<place>.<step>` is a promise: that root, or that machine's memory, holds this step or a later one.
    """

    roots: list
    notes: object
    expected: list

    def resume(self, strategy, source, machines):
        for expected in ("Passing over the incomplete", "The checkpoint is saved, but"):
            warnings.filterwarnings("ignore", expected)
        warnings.filterwarnings("error", "Passing over the DAMAGED")
        os.environ["LOCKSTEP_SNAPSHOT_DIR"] = str(self.notes / machines[strategy.rank()])
        trainee = Trainee.of(strategy, JOB, counter=(counter := {"step": 0}))
        managers = [
            lockstep.CheckpointManager(
                trainee.handle, root, keep=3, storage_options=NO_RETRIES if index else None
            )
            for index, root in enumerate(self.roots)
        ]
        places = ["1"] if source else ["0", *machines]
        promised = max((step for place in places for step in self.promises(place)), default=0)
        other = managers[1 - source].resume()
        step = managers[source].resume()
        assert counter["step"] == (step or other)
        assert step >= promised
        self.check(trainee, counter["step"])
        return trainee, managers, counter, other

    def promises(self, place):
        return {int(note.suffix[1:]): note for note in self.notes.glob(f"{place}.*")}

    def withdraw(self, places, above=-1):
        for place in places:
            for step, note in self.promises(place).items():
                if step > above:
                    note.unlink(missing_ok=True)

    def check(self, trainee, step):
        if weights := trainee.weights():
            assert distance(weights, self.expected[step]) < TOLERANCE, step

    def train(
        self, strategy, source, wait, machines="aba", fault=lambda rank: contextlib.nullcontext(), back=None
    ):
        machines = machines[: strategy.size()]
        trainee, managers, counter, other = self.resume(strategy, source, machines)
        if back:
            assert managers[source].resume(step=back) == counter["step"] == back
        if back or other > counter["step"]:
            self.withdraw("01ab")
        # The snapshots of machines that are not in this job end with its first.
        self.withdraw(set("ab") - set(machines))
        if source:
            self.withdraw("ab")
        managers[0].should_stop()
        with fault(strategy.rank()):
            for number in range(STEPS):
                trainee.train(1)
                counter["step"] = step = counter["step"] + 1
                managers[0].snapshot(step)
                for machine in machines if number else "":
                    (self.notes / f"{machine}.{step - 1}").touch()
                must_stop = managers[0].should_stop()
                for index, manager in enumerate(managers if number in (0, STEPS - 1) or must_stop else []):
                    note = self.notes / f"{index}.{step}"
                    committed = manager.save(step, wait=wait)
                    committed.add_done_callback(lambda done, note=note: done.exception() or note.touch())
                if must_stop:
                    break
            managers[0].wait()
        self.check(trainee, counter["step"])
        return counter["step"]

    def oldest_step(self):
        """Of those on the disk that are not set aside."""
        folders = (manifest.parent for manifest in self.roots[0].glob("step-*/manifest.json"))
        return min(
            (int(each.name[5:]) for each in folders if not any(each.glob("set-aside-*"))), default=None
        )


@contextlib.contextmanager
def later(seconds, action):
    """The rank stays until it has happened."""
    timer = threading.Timer(seconds, action)
    timer.start()
    try:
        yield
    finally:
        timer.join()


def one_fault(soak, server, chance):
    kind, size = chance.choice(FAULTS), chance.choice([1, 2, 2, 3])
    victim, delay, source = chance.randrange(size), chance.uniform(0, 0.6), chance.randrange(2)
    signals = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "SIGTERM": signal.SIGTERM}
    signals["lost machine"] = signal.SIGKILL
    size = max(size, 2) if kind == "freeze" else size
    machines, back = chance.choice(["aba", "bab", "abb"]), None
    if kind == "rollback":
        source, back = 0, soak.oldest_step()

    def fault(rank):
        if rank == victim and kind in signals:
            return later(delay, lambda: os.kill(os.getpid(), signals[kind]))
        if rank == victim and kind == "outage":
            return later(delay, lambda: server.set_faults(writes_before_outage=-1))
        return no_room() if rank == victim and kind == "full disk" else contextlib.nullcontext()

    def run(strategy):
        soak.train(strategy, source, wait, machines, fault, back)
        # A rank that froze after the last save must still be missed.
        strategy.barrier()

    def second_job(is_wanted):
        while kind in ("reader", "writer") and is_wanted():
            with running("local", **OPTIONS) as strategy:
                try:
                    soak.resume(strategy, source, "a") if kind == "reader" else soak.train(
                        strategy, source, True
                    )
                except lockstep.CheckpointError as error:
                    assert "Another job" in str(error)  # noqa: PT017
            time.sleep(0.05)

    causes = {"full disk": "File too large", "outage": "Can't ", "writer": "Another job"}
    wait, backend = chance.random() < 0.5, chance.choice(DISTRIBUTED)
    with beside(second_job):
        try:
            on_ranks(backend, size, run, **OPTIONS, timeout=TIMEOUT if kind == "freeze" else 60)
            ending = None
        except lockstep.LockstepError as error:
            ending = str(error)
    server.set_faults()
    if kind == "lost machine":
        shutil.rmtree(soak.notes / machines[victim], ignore_errors=True)
        soak.withdraw(machines[victim])
    if back:
        resumed = on_ranks("local", 1, lambda each: soak.resume(each, 0, "a")[2], **OPTIONS)
        assert resumed == [{"step": back + STEPS}]
    if kind in ("kill", "lost machine", "freeze", "full disk"):
        assert ending, kind
    if ending and kind not in ("kill", "lost machine", "freeze"):
        assert kind in causes, ending
        assert causes[kind] in ending
    return kind


@pytest.mark.timeout(3600)
@pytest.mark.full
@pytest.mark.parametrize("faults", [int(os.environ.get("SOAK_FAULTS", "200"))])
def test_a_job_ends_with_the_weights_of_an_unbroken_run(faults, tmp_path, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    monkeypatch.setattr("lockstep.checkpointing.storage.remote.RETRY_PAUSES", (0.05,))
    monkeypatch.setattr("lockstep.ranks.launch.GRACE_SECONDS", 0.3)
    chance = random.Random(0)
    with s3_server() as server:
        soak = Soak(
            [tmp_path / "run", f"{server.bucket()}/run"],
            tmp_path,
            on_ranks("local", 1, unbroken_run, MOST_STEPS, **OPTIONS)[0],
        )
        seen = collections.Counter()
        for number in range(faults):
            seen[kind := one_fault(soak, server, chance)] += 1
            print(f"Fault {number + 1}: {kind}", flush=True)
        steps = [on_ranks("fsdp", 2, soak.train, source, True, **OPTIONS)[0] for source in (0, 1)]
    print(dict(seen), steps)
    assert min(steps) > faults / 4
    assert set(seen) == set(FAULTS)
