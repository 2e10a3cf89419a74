"""Promise 2: a checkpoint of any backend at any world size resumes on any other."""

import dataclasses
import functools
import itertools

import pytest

import lockstep
from tests.support import models
from tests.support.checkpoints import ADAMW, SGD, Trainee, identical, joined
from tests.support.parity import assert_matches
from tests.support.ranks import BACKENDS, every_backend, on_ranks

JOBS = {"adamw": ADAMW, "sgd": SGD}
RING = list(itertools.pairwise([*BACKENDS, BACKENDS[0]]))
EVERY_LAYOUT = [*BACKENDS, "zero0", "fsdp-tight"]


def leg(strategy, root, updates):
    runs = {}
    for name, job in JOBS.items():
        trainee = Trainee.of(strategy, job)
        checkpoints = lockstep.CheckpointManager(trainee.handle, root / name, keep=2)
        step = checkpoints.resume()
        runs[name] = trainee.train(updates)
        if updates:
            checkpoints.save(step + updates)
            checkpoints.wait()
    return runs


@pytest.mark.also_freed
@pytest.mark.parametrize(("saver", "loader"), RING)
def test_another_backend_and_world_size_go_on_to_match_an_unbroken_run(saver, loader, tmp_path):
    sizes = (2, 3) if len(saver + loader) % 2 else (3, 2)
    # The fourth update is in the middle of the second epoch.
    before = on_ranks(saver, sizes[0], leg, tmp_path, 4, global_batch_size=12)[0]
    after = on_ranks(loader, sizes[1], leg, tmp_path, None, global_batch_size=12)[0]
    for name, job in JOBS.items():
        assert len(after[name].losses) == 2
        assert_matches(joined(before[name], after[name]), job)


@pytest.fixture(scope="module")
def saved_by_all(tmp_path_factory):
    root = tmp_path_factory.mktemp("savers")
    return root, {
        saver: on_ranks(saver, 3, leg, root / saver, 4, global_batch_size=12)[0] for saver in EVERY_LAYOUT
    }


@pytest.mark.also_freed
@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("loader", EVERY_LAYOUT)
def test_every_backend_on_two_ranks_resumes_every_backend_on_three(loader, saved_by_all):
    root, before = saved_by_all

    def resume_all(strategy):
        return {saver: leg(strategy, root / saver, None) for saver in EVERY_LAYOUT}

    after = on_ranks(loader, 2, resume_all, global_batch_size=12)[0]
    for saver, (name, job) in itertools.product(EVERY_LAYOUT, JOBS.items()):
        assert len(after[saver][name].losses) == 2, saver
        assert_matches(joined(before[saver][name], after[saver][name]), job)


@pytest.mark.default_cases("ddp-bf16", "fsdp-bf16", "zero2-bf16", "zero3-bf16")
@pytest.mark.parametrize("precision", ["bf16", "no"])
@every_backend
def test_a_resume_with_the_same_configuration_is_bit_exact_with_dropout(backend, precision, tmp_path):
    def run(strategy):
        job = dataclasses.replace(ADAMW, build=functools.partial(models.tiny_lm, dropout=0.3), epochs=3)
        first = Trainee.of(strategy, job, shuffle=True)
        first.train(4)
        first.handle.save(tmp_path, 4, wait=False)
        unbroken = first.train()

        other_start = dataclasses.replace(job, build=functools.partial(job.build, seed=5))
        second = Trainee.of(strategy, other_start, shuffle=True)
        first.handle.wait()
        assert second.handle.load(tmp_path) == 4
        resumed = second.train()
        assert len(resumed.losses) == 5
        assert (resumed.losses, resumed.norms) == (unbroken.losses, unbroken.norms)
        assert identical(resumed.weights, unbroken.weights)

    on_ranks(backend, 2, run, global_batch_size=12, mixed_precision=precision, seed=3)


@pytest.mark.also_freed
@pytest.mark.full
@pytest.mark.parametrize("backend", ["fsdp", "zero2", "zero3"])
def test_offloading_can_be_turned_on_and_off_at_a_resume(backend, tmp_path):
    legs = [
        on_ranks(backend, 2, leg, tmp_path, 2, global_batch_size=12, offload_optimizer=offload)[0]
        for offload in (False, True, False)
    ]
    for name, job in JOBS.items():
        assert_matches(functools.reduce(joined, [runs[name] for runs in legs]), job)
