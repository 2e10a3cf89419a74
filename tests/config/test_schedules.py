"""A DeepSpeed file's scheduler block."""

import functools
import math
import warnings

import pytest
import torch

import lockstep
from lockstep import ConfigError, LockstepWarning, load_config
from lockstep.strategies.optimizers.schedules import create_scheduler
from tests.support import models
from tests.support.parity import Job, assert_matches, train

LINEAR = {"warmup_type": "linear"}
OPEN = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")


def block(kind, params):
    return {"zero_optimization": {"stage": 1}, "scheduler": {"type": kind, "params": params}}


def rates(kind, params, count=1, **settings):
    optimizer = torch.optim.AdamW([torch.zeros(1, requires_grad=True)], lr=8.0)
    scheduler = create_scheduler(load_config(block(kind, params)), optimizer, **settings)
    used = []
    for _ in range(count):
        used.append(optimizer.param_groups[0]["lr"])
        assert scheduler.get_last_lr() == used[-1:]
        optimizer.step()
        scheduler.step()
    return used


# DeepSpeed's warm-ups count from -1, so their first rate is used twice.
@pytest.mark.parametrize(
    ("kind", "params", "settings", "expected"),
    [
        ("WarmupLR", {"warmup_max_lr": 2, "warmup_num_steps": 4e0}, {}, [0, 0, 1, math.log2(3), 2, 2]),
        ("WarmupLR", {"warmup_max_lr": "auto", **LINEAR}, {"num_warmup_steps": 2}, [0, 0, 4, 8, 8]),
        (
            "WarmupDecayLR",
            OPEN | LINEAR,
            {"num_warmup_steps": 2, "num_training_steps": 6},
            [0, 0, 4, 8, 6, 4, 2, 0],
        ),
        (
            "WarmupCosineLR",
            {"warmup_num_steps": 2, "total_num_steps": "auto", "cos_min_ratio": 0, **LINEAR},
            {"total_num_steps": 4},
            [0, 0, 4, 4, 0],
        ),
        ("OneCycle", {"cycle_min_lr": 1, "cycle_max_lr": 3, "cycle_first_step_size": 2}, {}, [1, 2, 3, 2, 1]),
        ("LRRangeTest", {"lr_range_test_min_lr": 1, "lr_range_test_step_size": 2}, {}, [1, 1.5, 2]),
        ("StepLR", {"step_size": 2, "gamma": 0.5}, {"num_training_steps": 9}, [8, 8, 4, 4, 2]),
        ("CosineAnnealingLR", {}, {"num_training_steps": 2}, [8, 4, 0]),
    ],
)
def test_the_schedule_follows_the_block(kind, params, settings, expected):
    assert rates(kind, params, len(expected), **settings) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("kind", "params", "settings", "message"),
    [
        ("WarmupDecayLR", OPEN, {"num_warmup_steps": 2}, "leaves WarmupDecayLR's total_num_steps open"),
        ("WarmupLR", {"warmup_num_steps": 5}, {"num_warmup_steps": 2}, "num_warmup_steps=2.*steps=5"),
        ("WarmupLR", {}, {"warmup_stesp": 2}, "Did you mean 'warmup_steps'"),
        ("StepLR", {"step_size": 1, "gama": 0.5}, {}, "Did you mean 'gamma'"),
        ("WarmupLR", {"warmup_num_steps": -1}, {}, "WarmupLR can't be built"),
    ],
)
def test_an_open_conflicting_or_misspelled_setting_is_an_error(kind, params, settings, message):
    with pytest.raises(ConfigError, match=message):
        rates(kind, params, **settings)


def test_a_warm_up_that_the_schedule_lacks_is_reported():
    with pytest.warns(LockstepWarning, match="num_warmup_steps=5 has no effect"):
        rates("StepLR", {"step_size": 1}, num_warmup_steps=5)


def test_create_scheduler_without_a_block_says_what_to_do():
    with pytest.raises(ConfigError, match=r"there is none.*LambdaLR"):
        create_scheduler(load_config("ddp"), models.sgd(models.mlp()))


def update(strategy, model, optimizer):
    strategy.backward(model(torch.ones(2, 5)).sum(), model)
    strategy.step(optimizer)
    strategy.zero_grad(optimizer)


@pytest.mark.parametrize(
    ("steps", "is_built", "expected"), [(10, False, 1), (10, True, 0), ("auto", False, 0)]
)
def test_a_concrete_block_that_is_never_used_is_warned_about_once(steps, is_built, expected):
    with lockstep.create_strategy(block("WarmupLR", {"warmup_num_steps": steps}), device="cpu") as strategy:
        model, optimizer = strategy.prepare(models.mlp(), models.sgd)
        if is_built:
            strategy.create_scheduler(optimizer)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                update(strategy, model, optimizer)
    assert sum("create_scheduler" in str(warning.message) for warning in caught) == expected


def test_the_schedule_resumes_from_a_checkpoint(tmp_path):
    spec = block("WarmupLR", {"warmup_max_lr": 0.08, "warmup_num_steps": 8, **LINEAR})
    for expected in (0.02, 0.05):
        with lockstep.create_strategy(spec, device="cpu") as strategy:
            model, optimizer = strategy.prepare(models.mlp(), models.sgd)
            scheduler = strategy.create_scheduler(optimizer)
            handle = strategy.create_checkpoint_handle(model, optimizer=optimizer, scheduler=scheduler)
            checkpoints = lockstep.CheckpointManager(handle, tmp_path)
            step = checkpoints.resume()
            for _ in range(3):
                update(strategy, model, optimizer)
                scheduler.step()
            checkpoints.save(step + 3, wait=True)
            assert scheduler.get_last_lr() == pytest.approx([expected])


@pytest.mark.parametrize("stage", [1, 3])
def test_a_files_optimizer_schedule_batch_and_clipping_match_plain_pytorch(stage):
    spec = block("WarmupDecayLR", OPEN | LINEAR) | {
        "zero_optimization": {"stage": stage},
        "optimizer": {"type": "Adam", "params": {"lr": "auto", "betas": [0.8, 0.9], "weight_decay": 0.5}},
        "train_batch_size": 12,
        "gradient_clipping": 0.5,
    }
    factors = [0, 0, 0.5, 1, 0.75, 0.5, 0.25]
    job = Job(
        optimizer=lambda m: torch.optim.AdamW(m.parameters(), lr=2e-3, betas=(0.8, 0.9), weight_decay=0.5),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, factors.__getitem__),
        max_grad_norm=0.5,
    )

    def rank_main():
        with lockstep.create_strategy(spec, device="cpu", timeout=120) as strategy:
            strategy.prepare = functools.partial(strategy.prepare, base_learning_rate=2e-3)
            schedule = functools.partial(strategy.create_scheduler, num_warmup_steps=2, num_training_steps=6)
            return train(strategy, Job(optimizer=None, scheduler=schedule))

    assert_matches(lockstep.launch(rank_main, 2)[0], job)
