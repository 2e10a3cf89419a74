"""Weights, random numbers and buffers on CUDA, where their numbers lie on the device."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support import buffers, models, random_numbers, weighting
from tests.support.gpu_activity import counting_waits
from tests.support.gpu_ranks import on_gpus
from tests.support.parity import TOLERANCE, assert_matches, named, train
from tests.support.ranks import every_way


@every_way("ddp", among=["local", "ddp", "fsdp-tight", "zero2", "zero3"])
def test_a_batch_counts_for_what_its_loss_was_averaged_over(backend):
    options = {"global_batch_size": 12} | ({} if backend == "local" else {"process_group_backend": "nccl"})
    job = weighting.JOBS["class weights"]

    def run(strategy):
        return weighting.train_all(strategy), weighting.gradients_before_each_step(strategy, job)

    runs, gradients = on_gpus(backend, 2, run, **options)[0]
    for name, run in runs.items():
        with named(name):
            weighting.assert_as_on_whole_batches(run, weighting.JOBS[name])
    expected = weighting.gradients_before_each_step(None, job)
    torch.testing.assert_close(gradients, expected, rtol=0, atol=TOLERANCE)


@every_way("fsdp-tight", among=["ddp", "fsdp-tight", "zero3"])
def test_a_noisy_run_is_that_of_one_rank_and_so_are_its_buffers(backend):
    def run(strategy):
        noisy = random_numbers.seeded_train(strategy, random_numbers.NOISY)
        normed = {name: train(strategy, job) for name, job in buffers.NORMS.items()}
        return noisy, normed, buffers.train_with_rules(strategy, buffers.WATCHING)[0]

    noisy, normed, ruled = on_gpus(backend, 2, run, global_batch_size=12, activation_checkpointing=True)[0]
    random_numbers.assert_equal_runs(noisy, on_gpus("local", 1, run, global_batch_size=12)[0][0])
    assert_matches(ruled, buffers.WATCHING)
    for name, run in normed.items():
        assert_matches(run, buffers.NORMS[name], resplit=False)


@pytest.mark.parametrize("backend", ["ddp", "fsdp"])
def test_they_add_no_wait(backend):
    def run(strategy):
        model, optimizer = strategy.prepare(random_numbers.Tagger(), models.sgd)
        windows = strategy.accumulate(strategy.prepare_loader(DataLoader(random_numbers.Augmented(36), 2)))
        for _ in range(3):
            with counting_waits() as waits:
                strategy.forward_backward(
                    next(windows), lambda batch: random_numbers.noisy_loss(model, batch)
                )
                strategy.step(optimizer)
                strategy.zero_grad(optimizer)
        return waits.count

    assert on_gpus(backend, 2, run, global_batch_size=12, process_group_backend="nccl") == [1, 1]
