"""Ranks draw different numbers, and with a global batch size a run draws the same at any world size."""

import dataclasses
import random

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from tests.support import models
from tests.support.parity import TOLERANCE, Job, distance
from tests.support.random_numbers import (
    NOISY,
    Augmented,
    Tagger,
    assert_equal_runs,
    noisy_loss,
    seeded_train,
)
from tests.support.ranks import EVERY_WAY, every_way, on_ranks


def draw(device="cpu"):
    return random.random(), np.random.rand(), float(torch.rand((), device=device))


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def first_draw_after(seed):
    return random.Random(seed).random(), np.random.RandomState(seed).rand(), _torch_draw(seed)


def _torch_draw(seed):
    return float(torch.rand((), generator=torch.Generator().manual_seed(seed)))


STARTS = {
    "a loader": lambda strategy, model: next(iter(strategy.prepare_loader(DataLoader(range(4))))),
    "accumulate": lambda strategy, model: next(strategy.accumulate([torch.ones(1)])),
    "a call": lambda strategy, model: model(torch.ones(5)),
}


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("is_seeded_late", [False, True])
def test_set_up_is_left_alone_and_equal_ranks_diverge_when_training_starts(start, is_seeded_late):
    def run(strategy):
        seed_all(0)
        model, _ = strategy.prepare(models.mlp(), models.sgd)
        assert draw() == first_draw_after(0)
        seed_all(int(is_seeded_late))
        STARTS[start](strategy, model)
        return draw()

    found = on_ranks("ddp", 3, run)
    assert found[0] == first_draw_after(int(is_seeded_late))
    assert [len(set(column)) for column in zip(*found, strict=True)] == [3, 3, 3]


@pytest.mark.parametrize("start", STARTS)
def test_ranks_that_differ_already_keep_their_states_and_one_may_call_a_model_alone(start):
    def run(strategy):
        seed_all(strategy.rank())
        model, _ = strategy.prepare(models.mlp(), models.sgd)
        if start != "a call" or strategy.rank():
            STARTS[start](strategy, model)
        return draw()

    assert on_ranks("ddp", 2, run) == [first_draw_after(0), first_draw_after(1)]


def test_ranks_that_share_a_batch_get_one_state():
    def run(strategy):
        seed_all(strategy.rank() % 2)
        STARTS["accumulate"](strategy, None)
        return draw()

    found = on_ranks("ddp", 4, run, sequence_parallel_size=2)
    assert found[0] == found[1] == first_draw_after(0) != found[2] == found[3]


def test_windows_leave_a_rank_s_own_stream_alone_and_honour_manual_seed():
    def run(strategy):
        loader, inside = strategy.prepare_loader(DataLoader(range(8), batch_size=1)), {}
        for window in strategy.accumulate(loader):
            seed_all(strategy.rank())
            for sweep in range(2):
                for batch in window:
                    inside[sweep, int(batch)] = draw()
                    seed_all(9)
                    assert draw() == first_draw_after(9)
            # These end in the order in which they began.
            list(zip(window, window, strict=True))
            assert draw() == first_draw_after(strategy.rank())
        return inside

    (alone,), (first, second) = (on_ranks("ddp", size, run, global_batch_size=4, seed=0) for size in (1, 2))
    assert first | second == alone
    assert len({number for numbers in alone.values() for number in numbers}) == 3 * 16
    assert on_ranks("local", 1, run, global_batch_size=4, seed=1)[0][0, 0] != alone[0, 0]


def alone(job):
    return on_ranks("local", 1, seeded_train, job, global_batch_size=job.global_batch_size)[0]


@pytest.mark.also_freed
@every_way("zero2", "fsdp-tight")
def test_a_noisy_run_is_the_same_on_each_backend_with_activation_checkpointing(backend):
    found = on_ranks(backend, 2, seeded_train, NOISY, global_batch_size=12, activation_checkpointing=True)[0]
    assert_equal_runs(found, alone(NOISY))


@pytest.mark.parametrize(
    "build", [Tagger, lambda: models.tiny_gpt2(resid_pdrop=0.2, embd_pdrop=0.2, attn_pdrop=0.2)]
)
def test_pipeline_stages_draw_what_one_process_does(build):
    job = NOISY if build is Tagger else Job(build=build, weight=None)
    found = on_ranks("ddp", 4, seeded_train, job, global_batch_size=12, pipeline_parallel_size=2)[0]
    assert_equal_runs(found, alone(job))


def train_a_leg(strategy, path, stop):
    torch.manual_seed(stop)
    model, optimizer = strategy.prepare(Tagger(), models.sgd)
    loader = strategy.prepare_loader(DataLoader(Augmented(29), batch_size=2, shuffle=True))
    handle = strategy.create_checkpoint_handle(model, optimizer=optimizer, loader=loader)
    step = handle.load(path) if path.exists() else 0
    while step < stop:
        for batch in next(strategy.accumulate(loader)):
            strategy.backward(noisy_loss(model, batch), model)
        strategy.step(optimizer)
        strategy.zero_grad(optimizer)
        step += 1
    handle.save(path, step)
    return strategy.full_state_dict(model)


@pytest.mark.also_freed
def test_a_resume_draws_on_at_any_world_size_and_is_bit_exact_at_the_same(tmp_path):
    def leg(backend, size, name, stop, **options):
        return on_ranks(backend, size, train_a_leg, tmp_path / name, stop, global_batch_size=12, **options)[0]

    unbroken = leg("ddp", 2, "unbroken", 5, seed=3)
    leg("ddp", 2, "same", 2, seed=3)
    assert distance(leg("ddp", 2, "same", 5), unbroken) == 0
    leg("fsdp", 3, "other", 2, seed=3)
    assert distance(leg("local", 1, "other", 5), unbroken) <= TOLERANCE


def runs_are_equal_at_two_world_sizes(examples):
    @settings(derandomize=True, max_examples=examples, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.data())
    def check(data):
        shape = data.draw(st.tuples(st.sampled_from([0.1, 0.5]), st.integers(2, 3)))
        batch_size, window = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 5))
        sizes = {"batch_size": batch_size, "global_batch_size": batch_size * window, "epochs": 1}
        rows = Augmented(data.draw(st.integers(2, 4 * batch_size * window)))
        job = dataclasses.replace(NOISY, build=lambda: Tagger(*shape), rows=rows, **sizes)
        backend = data.draw(st.sampled_from(EVERY_WAY[1:]))
        ranks = data.draw(st.lists(st.integers(1, 4), min_size=2, max_size=2, unique=True))
        runs = [
            on_ranks(backend, n, seeded_train, job, global_batch_size=batch_size * window)[0] for n in ranks
        ]
        assert_equal_runs(*runs)

    check()


@pytest.mark.parametrize("examples", [4, pytest.param(40, marks=pytest.mark.full)])
def test_any_run_with_dropout_batch_norm_and_ragged_labels_is_the_same_at_two_world_sizes(examples):
    runs_are_equal_at_two_world_sizes(examples)
