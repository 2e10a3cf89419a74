"""With no `weight`, an update is that of one process on the whole batch, whatever its loss is averaged over."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

import lockstep
from lockstep.patches import patched
from tests.support import models
from tests.support.parity import TOLERANCE, Job, Run, distance, named, regression_job, train, train_plain
from tests.support.ranks import every_way, on_ranks
from tests.support.weighting import (
    CLASS_WEIGHTS,
    JOBS,
    assert_as_on_whole_batches,
    classifying,
    entropy,
    gradients_before_each_step,
    labelled_rows,
    train_all,
)


@pytest.mark.also_freed
@pytest.mark.filterwarnings("error::lockstep.LockstepWarning")
@every_way("ddp", "zero3-tight")
def test_a_batch_counts_for_what_its_loss_was_averaged_over(backend):
    for name, run in on_ranks(backend, 2, train_all, global_batch_size=12)[0].items():
        with named(name):
            assert_as_on_whole_batches(run, JOBS[name])


@pytest.mark.also_freed
@pytest.mark.parametrize(
    "options",
    [
        {"fused_loss": True, "pipeline_parallel_size": 2},
        *(
            pytest.param(options, marks=pytest.mark.full)
            for options in [{"sequence_parallel_size": 2}, {"tensor_parallel_size": 2}, {"compile": True}]
        ),
    ],
    ids="-".join,
)
def test_a_transformers_model_s_own_loss_counts_its_tokens_under_other_options(options):
    job = JOBS["a Llama's own loss"]
    size = 2 if "compile" in options else 4
    assert_as_on_whole_batches(on_ranks("fsdp", size, train, job, global_batch_size=12, **options)[0], job)


class Flat(nn.Module):
    """It has no blocks, so `compile` and `activation_checkpointing` take its loss in too."""

    def __init__(self):
        super().__init__()
        with models.seeded(0):
            self.layer = nn.Linear(5, 3)

    def forward(self, x, y):
        return 2 * F.cross_entropy(self.layer(x).tanh(), y, ignore_index=-1)


@pytest.mark.parametrize(
    ("backend", "option"),
    [("fsdp-tight", "activation_checkpointing"), ("ddp", "compile")],
)
def test_a_loss_is_found_inside_what_is_compiled_or_computed_again(backend, option):
    job = Job(build=Flat, rows=labelled_rows(-1), loss=lambda model, batch: model(*batch), weight=None)

    def run(strategy):
        from torch._dynamo.utils import counters

        return train(strategy, job), counters["aot_autograd"]["total"]

    trained, graphs = on_ranks(backend, 2, run, global_batch_size=12, timeout=600, **{option: True})[0]
    assert_as_on_whole_batches(trained, job)
    assert bool(graphs) == (option == "compile")


def train_in_a_plain_loop(strategy, job):
    model, optimizer = strategy.prepare(job.build(), job.optimizer)
    loader, results = strategy.prepare_loader(DataLoader(job.rows, batch_size=job.batch_size)), []
    for _ in range(job.epochs):
        for number, batch in enumerate(loader, 1):
            strategy.backward(job.loss(model, batch), model)
            if number % strategy.gradient_accumulation_steps == 0 or number == len(loader):
                job.before_step(model, optimizer, strategy)
                results.append(strategy.step(optimizer, max_grad_norm=job.max_grad_norm))
                strategy.zero_grad(optimizer)
    losses, norms = [each.loss for each in results], [each.grad_norm for each in results]
    return Run(strategy.full_state_dict(model), losses, norms)


@pytest.mark.also_freed
@pytest.mark.parametrize("global_batch_size", [4, 8])
@every_way("ddp", "fsdp")
def test_a_plain_loop_weighs_short_batches_and_filler(backend, global_batch_size):
    sizes = {"global_batch_size": global_batch_size, "epochs": 1}
    jobs = [regression_job(rows=models.regression_rows(count), **sizes) for count in (9, 11, 13)]
    jobs += [
        dataclasses.replace(job, **sizes)
        for job in (JOBS["a Llama's own loss"], classifying(labelled_rows(), weight=CLASS_WEIGHTS + 0.1))
    ]

    def run(strategy):
        return [train_in_a_plain_loop(strategy, job) for job in jobs]

    for found, job in zip(
        on_ranks(backend, 2, run, global_batch_size=global_batch_size)[0], jobs, strict=True
    ):
        assert_as_on_whole_batches(found, job)


@pytest.mark.also_freed
@every_way("ddp", "zero2")
def test_gradients_that_are_read_before_the_step_have_their_final_scale(backend):
    late = [(x, y.clamp(min=0) if number < 24 else y) for number, (x, y) in enumerate(labelled_rows(-100))]
    jobs = [
        JOBS["class weights"],
        JOBS["another ignore_index"],
        JOBS["a Llama's own loss"],
        classifying(late),
    ]

    def run(strategy):
        return [gradients_before_each_step(strategy, job) for job in jobs]

    for found in on_ranks(backend, 2, run, global_batch_size=12):
        expected = [gradients_before_each_step(None, job) for job in jobs]
        torch.testing.assert_close(found, expected, rtol=0, atol=TOLERANCE)


def test_an_ordinary_update_is_bit_equal_to_one_with_a_weight_and_meets_the_other_ranks_as_often():
    def run(strategy, job):
        comm, calls = strategy.training.comm, []
        roll_call = comm.roll_call

        def counting(call, *values):
            calls.append(call)
            return roll_call(call, *values)

        job = dataclasses.replace(job, after_step=lambda *_: calls.append(None))
        with patched(comm, "roll_call", counting):
            weights = train(strategy, job).weights
        return weights, calls[calls.index(None) :]

    def compare(strategy):
        for job, weight in [
            (regression_job(), lockstep.count_samples),
            (classifying(labelled_rows()), lockstep.count_samples),
            (classifying(labelled_rows(positions=(4,)), ignore_index=-1), lockstep.count_samples),
            (JOBS["a sum of means over samples"], lockstep.count_samples),
            (JOBS["a Llama's own loss"], lockstep.count_tokens),
        ]:
            (found, calls), (given, usual) = (
                run(strategy, dataclasses.replace(job, weight=w)) for w in (None, weight)
            )
            torch.testing.assert_close(found, given, rtol=0, atol=0)
            assert calls == usual

    on_ranks("ddp", 2, compare, global_batch_size=12)


def test_where_no_one_weight_is_right_all_ranks_raise_and_a_given_weight_wins():
    rows = labelled_rows(-100, (4,))[2:]
    mixed = classifying(rows, lambda m, b: entropy(m, b) + m(b[0]).square().mean())
    compiled = classifying(
        rows, lambda m, b: torch.compile(F.cross_entropy, backend="aot_eager")(m(b[0]).mT, b[1])
    )

    def run(strategy):
        for job in (mixed, compiled):
            with pytest.raises(lockstep.ConfigError, match=r"nothing was updated.*weight="):
                train(strategy, job)
        model, optimizer = strategy.prepare(models.mlp(), models.sgd)
        loader = strategy.prepare_loader(DataLoader(rows, batch_size=2))
        for share in (None, 0.1):
            for batch in next(strategy.accumulate(loader)):
                strategy.backward(entropy(model, batch), model)
                strategy.backward(model(batch[0]).square().mean(), model, share=share)
            with pytest.raises(lockstep.ConfigError, match="weight="):
                strategy.step(optimizer)
            strategy.zero_grad(optimizer)
        return train(strategy, dataclasses.replace(mixed, weight=lockstep.count_samples))

    found = on_ranks("ddp", 2, run, global_batch_size=12)[0]
    assert distance(found.weights, train_plain(mixed).weights) <= TOLERANCE


def test_one_backward_pass_serves_models_whose_other_losses_have_other_divisors():
    rows = labelled_rows(-100, (4,), count=24)

    def updates(strategy):
        pair = [models.mlp(seed) for seed in range(2)]
        optimizers = [strategy.prepare(m, models.sgd)[1] if strategy else models.sgd(m) for m in pair]
        loader = DataLoader(rows, batch_size=2 if strategy else 12)
        for window in strategy.accumulate(strategy.prepare_loader(loader)) if strategy else zip(loader):
            for batch in window:
                for loss in (entropy(pair[0], batch), pair[1](batch[0]).square().mean()):
                    strategy.backward(loss) if strategy else loss.backward()
            for optimizer in optimizers:
                strategy.step(optimizer) if strategy else optimizer.step()
                optimizer.zero_grad()
        return [model.state_dict() for model in pair]

    found = on_ranks("ddp", 2, updates, global_batch_size=12)[0]
    torch.testing.assert_close(found, updates(None), rtol=0, atol=TOLERANCE)


@pytest.mark.also_freed
def test_the_result_has_the_weight_that_was_found_and_fp16_skips_no_more_updates():
    rows = [(x.repeat(64, 1), y.repeat(64)) for x, y in labelled_rows(-1, (4,), count=24)]

    def run(strategy):
        model, optimizer = strategy.prepare(models.mlp(), models.sgd)
        found = []
        for window in strategy.accumulate(strategy.prepare_loader(DataLoader(rows, batch_size=2))):
            strategy.forward_backward(window, lambda batch: entropy(model, batch, ignore_index=-1) / 16)
            result = strategy.step(optimizer)
            strategy.zero_grad(optimizer)
            found.append((result.weight, result.skipped))
        return found

    expected = [(int((default_collate(rows[n : n + 12])[1] >= 0).sum()), False) for n in (0, 12)]
    assert on_ranks("fsdp", 2, run, global_batch_size=12, mixed_precision="fp16") == [expected] * 2
