"""A DeepSpeed file's scheduler block."""

import functools
import math
import warnings

import pytest
import torch

import lockstep
from lockstep import ConfigError, LockstepWarning, load_config
from lockstep.strategies.training.optimizers.schedules import create_scheduler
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


WARMUP = block("WarmupLR", {"warmup_max_lr": 0.08, "warmup_num_steps": 8, **LINEAR})
# DeepSpeed takes two updates at the lowest rate.
WARMUP_RATES = [0, 0, 0.01, 0.02, 0.03, 0.04]


def used_rates(optimizer):
    rates = []
    optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    return rates


@pytest.mark.filterwarnings("error::lockstep.LockstepWarning")
@pytest.mark.parametrize("is_built", [False, True])
def test_a_block_applies_once_with_or_without_create_scheduler(is_built):
    with lockstep.create_strategy(WARMUP, device="cpu") as strategy:
        model, optimizer = strategy.prepare(models.mlp(), models.sgd)
        rates, schedulers = used_rates(optimizer), [strategy.create_scheduler(optimizer)] if is_built else []
        for _ in WARMUP_RATES:
            update(strategy, model, optimizer)
            for scheduler in schedulers:
                scheduler.step()
    assert rates == pytest.approx(WARMUP_RATES)


def test_a_block_gives_the_rates_of_deepspeeds_own_engine_and_waits_for_a_skipped_update():
    spec = block("OneCycle", {"cycle_min_lr": 0.01, "cycle_max_lr": 0.1, "cycle_first_step_size": 2})
    spec |= {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 0}}

    def native():
        import deepspeed

        deepspeed.ops.__compatible_ops__ = {}
        model = models.mlp()
        rates = used_rates(optimizer := models.adamw(model))
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=spec)
        for _ in range(6):
            engine.backward(engine(torch.ones(2, 5)).sum())
            engine.step()
        return rates

    with lockstep.create_strategy(spec, device="cpu") as strategy:
        model, optimizer = strategy.prepare(models.mlp(), models.adamw)
        rates = used_rates(optimizer)
        for _ in range(6):
            update(strategy, model, optimizer)
            strategy.backward(model(torch.ones(2, 5)).sum() * torch.nan, model)
            assert strategy.step(optimizer).skipped
            strategy.zero_grad(optimizer)
    assert rates == pytest.approx(lockstep.launch(native, 1)[0])


@pytest.mark.parametrize(
    ("spec", "expected"),
    [(WARMUP, WARMUP_RATES), (block("ExponentialLR", {"gamma": 0.5}), [0.1 * 0.5**n for n in range(6)])],
    ids=["DeepSpeed's", "torch's"],
)
def test_a_block_resumes_and_rolls_back_with_its_optimizer(spec, expected, tmp_path):
    for start in (0, 3):
        with lockstep.create_strategy(spec, device="cpu") as strategy:
            model, optimizer = strategy.prepare(models.mlp(), lambda m: torch.optim.SGD(m.parameters(), 0.1))
            rates, handle = (
                used_rates(optimizer),
                strategy.create_checkpoint_handle(model, optimizer=optimizer),
            )
            if not start:
                handle.save(tmp_path / "0")
            for _ in range(2):
                handle.load(tmp_path / str(start))
                for _ in range(3):
                    update(strategy, model, optimizer)
            handle.save(tmp_path / str(start + 3))
        assert rates == pytest.approx(expected[start : start + 3] * 2)


def test_a_block_goes_on_from_adams_count_where_a_checkpoint_has_no_position(tmp_path):
    for spec in ("ddp", WARMUP):
        with lockstep.create_strategy(spec, device="cpu") as strategy:
            model, optimizer = strategy.prepare(models.mlp(), models.adamw)
            rates, handle = (
                used_rates(optimizer),
                strategy.create_checkpoint_handle(model, optimizer=optimizer),
            )
            if spec is WARMUP:
                handle.load(tmp_path)
            for _ in range(3):
                update(strategy, model, optimizer)
            handle.save(tmp_path)
    assert rates == pytest.approx(WARMUP_RATES[3:])


@pytest.mark.parametrize(("steps", "warnings_due"), [(10, 1), ("auto", 0)])
def test_a_scheduler_of_the_scripts_own_takes_precedence(steps, warnings_due):
    with lockstep.create_strategy(block("WarmupLR", {"warmup_num_steps": steps}), device="cpu") as strategy:
        model, optimizer = strategy.prepare(models.mlp(), lambda m: torch.optim.SGD(m.parameters(), 0.1))
        scheduler, rates = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), used_rates(optimizer)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(3):
                update(strategy, model, optimizer)
                scheduler.step()
    assert rates == pytest.approx([0.1, 0.05, 0.025])
    assert sum("scheduler of its own" in str(warning.message) for warning in caught) == warnings_due


@pytest.mark.parametrize("spec", [block("WarmupDecayLR", OPEN), block("ReduceLROnPlateau", {})])
def test_a_block_that_needs_more_from_the_script_names_the_call(spec):
    with lockstep.create_strategy(spec, device="cpu") as strategy:
        model, optimizer = strategy.prepare(models.mlp(), models.sgd)
        with pytest.raises(lockstep.ConfigError, match=r"create_scheduler\(optimizer"):
            update(strategy, model, optimizer)


@pytest.mark.parametrize("has_own", [False, True])
def test_under_the_accelerate_bridge_a_block_applies_unless_the_script_has_a_scheduler(has_own):
    def run():
        from lockstep.integrations.accelerate import Accelerator

        accelerator, model = (
            Accelerator(strategy=lockstep.create_strategy(WARMUP, device="cpu")),
            models.mlp(),
        )
        rates = used_rates(optimizer := torch.optim.SGD(model.parameters(), 0.1))
        model, optimizer = accelerator.prepare(model, optimizer)
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)] if has_own else []
        for _ in range(4):
            accelerator.backward(model(torch.ones(2, 5)).sum())
            for each in (optimizer, *schedulers):
                each.step()
            optimizer.zero_grad()
        return rates

    assert lockstep.launch(run, 1)[0] == pytest.approx(
        [0.1, 0.05, 0.025, 0.0125] if has_own else WARMUP_RATES[:4]
    )


@pytest.mark.parametrize("stage", [2, 3])
def test_a_block_with_no_create_scheduler_matches_plain_pytorch_on_two_ranks(stage):
    spec = WARMUP | {"zero_optimization": {"stage": stage}, "train_batch_size": 12}
    factors = [*WARMUP_RATES, 0.05]
    job = Job(
        optimizer=lambda m: torch.optim.SGD(m.parameters(), lr=1.0),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, factors.__getitem__),
    )

    def rank_main():
        with lockstep.create_strategy(spec, device="cpu", timeout=120) as strategy:
            return train(strategy, Job(optimizer=job.optimizer))

    assert_matches(lockstep.launch(rank_main, 2)[0], job)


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
