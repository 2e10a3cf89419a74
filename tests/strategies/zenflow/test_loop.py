"""What ZenFlow keeps of the ordinary loop. With a full update at each step it is AdamW."""

import copy
import math
import threading

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

import lockstep
from tests.support import models, parity
from tests.support import zenflow as jobs
from tests.support.zenflow import Case, Loop, file, strategy_for


def without_optimizer(stage=2, **zenflow):
    return {"zero_optimization": file(stage, **zenflow)["zero_optimization"]}


def convolutions():
    with models.seeded(0):
        return nn.Sequential(
            nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 4, 2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 1)
        )


def own_settings(model):
    optimizer = models.adamw(model)
    optimizer.param_groups[0].update(betas=(0.7, 0.9), eps=1e-4, lr=1e-2)
    return optimizer


ADAMW_JOBS = {
    "tied, frozen and scalar weights": parity.Job(optimizer=own_settings, scheduler=jobs.slowing),
    "a convolution": parity.regression_job(
        build=convolutions, rows=models.regression_rows(29, inputs=6, outputs=1), optimizer=own_settings
    ),
}
EVERY_STEP = {"update_interval": 1, "select_strategy": "step", "select_interval": 99}


def train_job(config, job, **options):
    with strategy_for(config, global_batch_size=job.global_batch_size, **options) as strategy:
        return parity.train(strategy, job)


@pytest.mark.parametrize("ranks", [3, pytest.param(2, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", ADAMW_JOBS)
def test_the_users_groups_and_scheduler_govern_both_optimizers(name, ranks):
    job = ADAMW_JOBS[name]
    parity.assert_matches(lockstep.launch(train_job, ranks, without_optimizer(**EVERY_STEP), job)[0], job)


@pytest.mark.full
@pytest.mark.parametrize(
    ("zero", "options"),
    [
        ({"round_robin_gradients": True}, {}),
        ({"parameter_alignment": True}, {}),
        ({"use_multi_rank_bucket_allreduce": False}, {}),
        ({"contiguous_gradients": False}, {}),
        ({}, {"activation_checkpointing": True}),
        ({}, {"sequence_parallel_size": 2}),
    ],
    ids=str,
)
def test_other_options_leave_the_numbers_alone(zero, options):
    job = parity.Job(build=models.tiny_llama, optimizer=own_settings)
    config = without_optimizer(zero=zero, **EVERY_STEP)
    parity.assert_matches(lockstep.launch(lambda: train_job(config, job, **options), 2)[0], job)


def test_a_warm_up_clips_like_plain_pytorch():
    job = parity.regression_job(optimizer=own_settings, max_grad_norm=0.05)
    config = without_optimizer(full_warm_up_rounds=99, **EVERY_STEP)
    parity.assert_matches(lockstep.launch(train_job, 2, config, job)[0], job)


def test_loss_norm_and_full_gradient_are_those_of_the_update_at_hand():
    rows = models.regression_rows(8)

    def compare():
        with strategy_for(file(steps_per_epoch=9)) as strategy:
            plain = models.mlp()
            model, optimizer = strategy.prepare(copy.deepcopy(plain))
            for _ in range(4):
                plain.load_state_dict(model.state_dict())
                plain.zero_grad()
                loss = models.regression_loss(plain, default_collate(rows))
                loss.backward()
                own = default_collate(rows[strategy.rank() :: 2])
                strategy.backward(models.regression_loss(model, own), model)
                assert parity.distance(model.state_dict(), plain.state_dict()) == 0
                gradient = strategy.full_gradient(model[0].weight)
                result = strategy.step(optimizer, max_grad_norm=0.01)
                strategy.zero_grad(optimizer)
                norm = torch.nn.utils.get_total_norm([p.grad for p in plain.parameters()])
                assert parity.distance(gradient, plain[0].weight.grad) <= parity.TOLERANCE
                found, expected = [result.loss, result.grad_norm], [loss.item(), norm.item()]
                assert parity.distance(found, expected) <= parity.TOLERANCE

    lockstep.launch(compare, 2)


def test_a_non_finite_gradient_on_one_rank_changes_nothing():
    def with_and_without():
        with strategy_for(file()) as strategy:
            clean, loop = Loop(strategy, Case({})).run(5), Loop(strategy, Case({}))
            loop.run(1)
            factor = math.nan if strategy.rank() else 1.0
            strategy.backward(loop.model(torch.ones(1, 5)).sum() * factor, loop.model)
            result = strategy.step(loop.optimizer)
            strategy.zero_grad(loop.optimizer)
            return result, loop.run(4), clean

    for result, run, clean in lockstep.launch(with_and_without, 2):
        assert result.skipped
        assert result.skip_reason == "The loss of micro-batch 0 on rank 1 is nan."
        assert not result.full_update
        assert jobs.distance(run, jobs.Run(clean.weights[1:])) == 0


def test_norms_are_those_of_the_reduced_gradients():
    def compare():
        with strategy_for(file()) as strategy:
            model = Loop(strategy, Case({})).model
            strategy.backward(model(torch.ones(1, 5) + strategy.rank()).sum(), model)
            norms = strategy.norms(model)
            for name, parameter in model.named_parameters():
                full = strategy.full_gradient(parameter)
                assert norms[name].gradient == (None if full is None else pytest.approx(full.norm().item()))
            return norms

    one, other = lockstep.launch(compare, 2)
    assert one == other
    assert any(each.gradient for each in one.values())


def moving_columns(config, batches):
    """Those of a weight that each step changes, where step n has its large inputs in column n."""
    with strategy_for(config) as strategy:
        model, optimizer = strategy.prepare(nn.Linear(8, 3, bias=False))
        moved = []
        for _ in range(2):
            for window in strategy.accumulate(batches(strategy)):
                before = model.weight.detach().clone()
                for ones in window:
                    strategy.backward(model(ones + 9 * torch.eye(8)[len(moved)]).sum(), model)
                result = strategy.step(optimizer)
                strategy.zero_grad(optimizer)
                columns = (model.weight != before).any(dim=0).nonzero().flatten().tolist()
                moved.append("all" if result.full_update and len(columns) == 8 else columns)
        return moved


def prepared(strategy):
    return strategy.prepare_loader(DataLoader(torch.ones(4, 8)))


def endless(_):
    return iter(torch.ones(4, 1, 8))


BY_EPOCH = {"topk_ratio": 0.125, "update_interval": 4, "select_strategy": "epoch", "select_interval": 1}


@pytest.mark.parametrize(("batches", "length"), [(prepared, {}), (endless, {"steps_per_epoch": 4})])
def test_each_epoch_selects_again(batches, length):
    assert moving_columns(file(**BY_EPOCH, **length), batches) == [[0]] * 3 + ["all"] + [[4]] * 3 + ["all"]


def test_selection_by_epoch_needs_a_length():
    with pytest.raises(lockstep.ConfigError, match="steps_per_epoch"):
        moving_columns(file(**BY_EPOCH), endless)


def test_automatic_selection_without_a_length_says_that_it_selects_once():
    with pytest.warns(lockstep.LockstepWarning, match="only once"):
        moved = moving_columns(file(topk_ratio=0.125, update_interval=4), endless)
    assert moved == ([[0]] * 3 + ["all"]) * 2


def test_an_epoch_shorter_than_the_interval_is_reported():
    with pytest.warns(lockstep.LockstepWarning, match="update_interval of 9 is never reached"):
        moved = moving_columns(file(topk_ratio=0.125, update_interval=9), prepared)
    assert moved[3] == moved[7] == "all"


def test_two_models_and_a_frozen_one_train_as_each_would_alone():
    def alone_and_together():
        with strategy_for(file(steps_per_epoch=9)) as strategy:
            teacher = strategy.prepare_eval(models.mlp(seed=3))
            pairs = [strategy.prepare(models.mlp(seed=seed)) for seed in (1, 2, 1, 2)]
            for x, _ in models.regression_rows(5, seed=strategy.rank()):
                losses = [(model(x) - teacher(x)).square().mean() for model, _ in pairs]
                strategy.backward(losses[0], pairs[0][0])
                strategy.backward(losses[1], pairs[1][0])
                strategy.backward(losses[2] + losses[3], [pairs[2][0], pairs[3][0]])
                for _, optimizer in pairs:
                    strategy.step(optimizer)
                    strategy.zero_grad(optimizer)
            return [strategy.full_state_dict(model) for model, _ in pairs]

    states = lockstep.launch(alone_and_together, 2)[0]
    assert parity.distance(states[0], states[2]) == parity.distance(states[1], states[3]) == 0
    assert parity.distance(states[0], dict(models.mlp(seed=1).state_dict())) > 1e-2


@pytest.mark.parametrize("unused", ["skip", "zero"])
def test_an_unused_parameter_raises_unless_it_counts_as_zero(unused):
    with strategy_for(file(steps_per_epoch=9), unused_parameters=unused) as strategy:
        model, optimizer = strategy.prepare(nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)]))
        before = model[1].bias.detach().clone()
        strategy.backward(model[0](torch.ones(2)).sum(), model)
        if unused == "skip":
            with pytest.raises(lockstep.LockstepError, match=r"1\.weight.*unused_parameters='zero'"):
                strategy.step(optimizer)
        else:
            strategy.step(optimizer)
        decay = 1 - 1e-2 * 0.1 if unused == "zero" else 1
        assert parity.distance(model[1].bias.detach(), before * decay) <= 1e-7


def test_shutdown_leaves_a_plain_model_no_thread_and_no_output(capsys):
    with strategy_for(file(overlap_step=True, top={"bf16": {"enabled": True}})) as strategy:
        loop = Loop(strategy, Case({}))
        last = loop.run(3).weights[-1]
    assert "lockstep-zenflow" not in [thread.name for thread in threading.enumerate()]
    assert all(p.is_contiguous() and p.dtype == torch.float32 for p in loop.model.parameters())
    assert parity.distance(dict(loop.model.state_dict()), last) == 0
    assert "zenflow" not in capsys.readouterr().out.lower()


@pytest.mark.skipif(not jobs.SHARED_FILE.exists(), reason="needs ../shared/configs")
def test_a_published_file_trains():
    def train():
        with lockstep.create_strategy(jobs.SHARED_FILE, device="cpu", timeout=240) as strategy:
            loop = Loop(strategy, Case({}, batch=16))
            loop.optimizer.param_groups[0]["lr"] = 1e-2
            return loop.run(3 * jobs.EPOCH), type(strategy.engine(loop.model).optimizer).__name__

    run, kind = lockstep.launch(train, 2)[0]
    losses = [result.loss for result in run.results]
    assert kind == "ZenFlowZeroOptimizerParallel"
    assert sum(losses[-jobs.EPOCH :]) < sum(losses[: jobs.EPOCH])
