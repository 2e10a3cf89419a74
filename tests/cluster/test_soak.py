"""One job lives through seeded faults of every kind, and ends with the weights of an unbroken run."""

import collections
import contextlib
import dataclasses
import os
import random
import signal
import threading
import time
import warnings

import pytest
import torch

import lockstep
from tests.checkpoints.jobs import Trainee
from tests.checkpoints.test_rank_failures import no_room
from tests.cluster.processes import beside
from tests.support.parity import TOLERANCE, distance, regression_job, train_plain
from tests.support.ranks import DISTRIBUTED, on_ranks, running
from tests.support.s3 import s3_server

FAULTS = ["kill"] * 4 + ["freeze", "SIGTERM", "SIGTERM", "full disk", "outage", "reader", "writer", "writer"]
# Three updates an epoch. The weight decay keeps rounding errors from adding up over so many.
JOB = regression_job(optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.02, 0.5, weight_decay=0.1))
MOST_STEPS = 3000
# A launch ends by itself after this many.
STEPS = 3
TIMEOUT = 3
NO_RETRIES = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}


def unbroken_run(steps):
    weights = []

    def note(model, *_):
        weights.append({key: value.clone() for key, value in model.state_dict().items()})

    note(JOB.build())
    train_plain(dataclasses.replace(JOB, epochs=steps // 3, after_step=note))
    return weights


@dataclasses.dataclass
class Soak:
    """The job saves each step to a disk and to S3, and resumes from either."""

    roots: list
    notes: object
    expected: list

    def resume(self, strategy, source):
        for expected in (
            "Passing over the incomplete",
            "Step .* is saved, but",
            "The checkpoint is saved, but",
        ):
            warnings.filterwarnings("ignore", expected)
        warnings.filterwarnings("error", "Passing over the DAMAGED")
        trainee = Trainee.of(strategy, JOB, counter=(counter := Counter()))
        managers = [
            lockstep.CheckpointManager(
                trainee.handle, root, keep=1, storage_options=NO_RETRIES if index else None
            )
            for index, root in enumerate(self.roots)
        ]
        promised = max((int(note.suffix[1:]) for note in self.notes.glob(f"{source}.*")), default=0)
        assert managers[source].resume() == counter.step >= promised
        self.check(trainee, counter.step)
        return trainee, managers, counter

    def check(self, trainee, step):
        if weights := trainee.weights():
            assert distance(weights, self.expected[step]) < TOLERANCE, step

    def train(self, strategy, source, wait, fault=lambda rank: contextlib.nullcontext()):
        trainee, managers, counter = self.resume(strategy, source)
        managers[0].should_stop()
        with fault(strategy.rank()):
            for _ in range(STEPS):
                trainee.train(1)
                counter.step += 1
                for index, manager in enumerate(managers):
                    note = self.notes / f"{index}.{counter.step}"
                    committed = manager.save(counter.step, wait=wait)
                    committed.add_done_callback(lambda done, note=note: done.exception() or note.touch())
                if managers[0].should_stop():
                    break
            managers[0].wait()
        self.check(trainee, counter.step)
        return counter.step


class Counter:
    step = 0

    def state_dict(self):
        return self.step

    def load_state_dict(self, state):
        self.step = state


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
    size = max(size, 2) if kind == "freeze" else size

    def fault(rank):
        if rank == victim and kind in signals:
            return later(delay, lambda: os.kill(os.getpid(), signals[kind]))
        if rank == victim and kind == "outage":
            return later(delay, lambda: server.set_faults(writes_before_outage=-1))
        return no_room() if rank == victim and kind == "full disk" else contextlib.nullcontext()

    def run(strategy):
        soak.train(strategy, source, wait, fault)
        # A rank that froze after the last save must still be missed.
        strategy.barrier()

    def second_job(is_wanted):
        while kind in ("reader", "writer") and is_wanted():
            with running("local", global_batch_size=12) as strategy:
                try:
                    soak.resume(strategy, source) if kind == "reader" else soak.train(strategy, source, True)
                except lockstep.CheckpointError as error:
                    assert "Another job began to save" in str(error)  # noqa: PT017
            time.sleep(0.05)

    causes = {"full disk": "File too large", "outage": "Can't ", "writer": "Another job began to save"}
    wait, backend = chance.random() < 0.5, chance.choice(DISTRIBUTED)
    with beside(second_job):
        try:
            on_ranks(backend, size, run, global_batch_size=12, timeout=TIMEOUT if kind == "freeze" else 60)
            ending = None
        except lockstep.LockstepError as error:
            ending = str(error)
    server.set_faults()
    if kind in ("kill", "freeze", "full disk"):
        assert ending, kind
    if ending and kind not in ("kill", "freeze"):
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
        soak = Soak([tmp_path / "run", f"{server.bucket()}/run"], tmp_path, unbroken_run(MOST_STEPS))
        seen = collections.Counter(one_fault(soak, server, chance) for _ in range(faults))
        steps = [on_ranks("fsdp", 2, soak.train, source, True, global_batch_size=12)[0] for source in (0, 1)]
    print(dict(seen), steps)
    assert min(steps) > faults / 4
    assert set(seen) == set(FAULTS)
