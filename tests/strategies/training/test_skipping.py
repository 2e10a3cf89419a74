"""A skipped update says why, and a job that makes only such ends."""

import math
import pickle

import pytest
import torch
from torch import nn

import lockstep
from tests.support import models
from tests.support.monitoring import Watched, logged, padded_rows
from tests.support.ranks import every_way, on_ranks, running


@every_way("zero3-tight")
def test_a_bad_sample_or_gradient_is_named_and_too_many_in_a_row_end_the_job(backend):
    def run(strategy):
        model, optimizer = strategy.prepare(models.mlp(), models.sgd)
        is_last = strategy.rank() == strategy.size() - 1

        def update(spoil=lambda x, y: y, weight=1):
            for window in strategy.accumulate(torch.ones(3, 2, 5).unbind(), lambda _: weight, steps=3):
                for number, x in enumerate(window):
                    y = model(x)
                    strategy.backward((spoil(x, y) if is_last and number == 1 else y).mean(), model)
                try:
                    return strategy.step(optimizer).skip_reason
                finally:
                    strategy.zero_grad(optimizer)

        def bad_sample(x, y):
            return y * math.nan

        def bad_gradient(x, y):
            y.register_hook(lambda gradient: gradient.index_fill(1, torch.tensor([2]), math.inf))
            return y

        with logged() as messages:
            reasons = [update(bad_sample), update(bad_gradient), update(), update(bad_sample)]
            reasons += [update(weight=0), update(weight=0), update(lambda x, y: y * 1e30)]
        with pytest.raises(
            lockstep.LockstepError, match=r"Skipped 3 updates in a row.* micro-batch 1 on rank"
        ):
            update(bad_sample)
        assert update() is None
        return reasons, messages()

    found = on_ranks(backend, 2, run, max_skipped_updates=3)
    reasons, messages = found[0]
    assert all(theirs == (reasons, []) for theirs in found[1:])
    assert reasons[0] == reasons[3] == f"The loss of micro-batch 1 on rank {len(found) - 1} is nan."
    assert reasons[1] == "The gradient of 0.weight is not finite, though every loss is."
    assert reasons[2] is None
    assert "had any weight" in reasons[4]
    assert reasons[6].endswith("so that the norm is not finite.")
    assert messages == [f"Skipped an update. {reasons[n]}" for n in (0, 1, 3, 6)]


@pytest.mark.parametrize("kind", ["pipeline", pytest.param("tensor", marks=pytest.mark.full)])
def test_the_first_bad_gradient_is_named_wherever_its_parameter_lies(kind):
    def run(strategy):
        model = models.tiny_llama()
        for weight in (model.model.layers[1].mlp.up_proj.weight, model.lm_head.weight):
            weight.register_hook(lambda gradient: gradient * math.nan)
        return Watched(strategy, padded_rows([5, 6]), model).epoch()[0].skip_reason

    for reason in on_ranks("ddp", 2, run, **{f"{kind}_parallel_size": 2}):
        assert reason.startswith("The gradient of model.layers.1.mlp.up_proj.weight is not finite")


def skips_until_the_error(strategy, most):
    model, optimizer = strategy.prepare(nn.Linear(2, 1), models.sgd)
    other, other_optimizer = strategy.prepare(nn.Linear(2, 1), models.sgd)
    for count in range(1, most):
        strategy.backward(other(torch.ones(2)).sum() * 1e-6, other)
        assert not strategy.step(other_optimizer).skipped
        strategy.backward(model(torch.ones(2)).sum() * math.inf, model)
        try:
            strategy.step(optimizer)
        except lockstep.LockstepError:
            return count
        strategy.zero_grad(optimizer)
        strategy.zero_grad(other_optimizer)
    return None


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 100),
        ({"max_skipped_updates": None}, None),
        # The scale is halved 16 times on its way down to 1.
        ({"max_skipped_updates": 2, "mixed_precision": "fp16"}, 18),
    ],
)
def test_the_limit_is_for_each_optimizer_and_leaves_out_the_search_for_a_loss_scale(options, expected):
    with running("local", **options) as strategy:
        assert skips_until_the_error(strategy, 120) == expected


def test_no_limit_survives_every_way_of_passing_options(tmp_path):
    (file := tmp_path / "strategy.yaml").write_text("type: fsdp\nmax_skipped_updates: null\n")
    unlimited = lockstep.StrategyConfig(max_skipped_updates=None)
    for config in [
        lockstep.load_config(file),
        lockstep.load_config({"type": "ddp", "max_skipped_updates": 5}, max_skipped_updates=None),
        lockstep.load_config(pickle.loads(pickle.dumps(unlimited)), seed=1),
        lockstep.load_config(lockstep.StrategyConfig(), max_skipped_updates=None),
    ]:
        assert config.max_skipped_updates is None
    with pytest.raises(lockstep.ConfigError, match="at least 1"):
        lockstep.load_config("ddp", max_skipped_updates=0)
