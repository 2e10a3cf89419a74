"""What a handle holds: several models, optimizers, schedulers, the loss scale, and what doesn't fit."""

import dataclasses
import functools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import default_collate

import lockstep
from lockstep import CheckpointError, ConfigError
from tests.support import models
from tests.support.checkpoints import ADAMW, Box, Counting, Trainee, identical, joined
from tests.support.parity import assert_matches, distance, train_plain
from tests.support.ranks import BACKENDS, on_ranks, running


def some(*usual):
    """Every backend, but only these outside the full run."""
    return [name if name in usual else pytest.param(name, marks=pytest.mark.full) for name in BACKENDS]


@pytest.mark.also_freed
@pytest.mark.parametrize("backend", some("local", "fsdp"))
def test_a_checkpoint_of_another_model_lists_the_keys_and_changes_nothing(backend, tmp_path):
    def run(strategy):
        def build():
            model = models.tiny_lm(layers=2)
            model.blocks[1].up, model.blocks[1].down = nn.Linear(7, 4), nn.Linear(4, 7)
            model.register_buffer("stranger", torch.zeros(1))
            return model

        other = Trainee.of(strategy, dataclasses.replace(ADAMW, build=build))
        other.train(1)
        other.handle.save(tmp_path, 1)
        trainee = Trainee.of(strategy)
        before = trainee.train(2)
        lists = (
            r"nothing was changed. Missing keys: blocks.2.norm.weight.* Unexpected keys: stranger. "
            r"Misshapen keys: blocks.1.up.weight \(\(4, 7\) given, \(11, 7\) in the model\)"
        )
        for only in [None, ["model"]]:
            with pytest.raises(CheckpointError, match=lists):
                trainee.handle.load(tmp_path, only=only)
        return joined(before, trainee.train())

    assert_matches(on_ranks(backend, 2, run, global_batch_size=12)[0], ADAMW)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (models.sgd, "saved from AdamW, and this is SGD"),
        (lambda model: torch.optim.AdamW(model.parameters()), "2 parameter groups, and this has 1"),
    ],
)
def test_another_optimizer_is_refused_but_the_weights_load_alone(trainee, tmp_path, optimizer, message):
    trainee.handle.save(tmp_path, 1)
    other = Trainee.of(trainee.strategy, dataclasses.replace(ADAMW, optimizer=optimizer))
    with pytest.raises(CheckpointError, match=message):
        other.handle.load(tmp_path)
    assert identical(other.weights(), models.tiny_lm().state_dict())
    torch.rand(1)
    generator = torch.get_rng_state()
    assert other.handle.load(tmp_path, only=["model"]) == 1
    assert identical(other.weights(), trainee.weights())
    assert (other.scheduler.last_epoch, dict(other.optimizer.state)) == (0, {})
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_part_that_the_checkpoint_or_the_handle_lacks_is_an_error(trainee, tmp_path):
    trainee.strategy.create_checkpoint_handle(trainee.model).save(tmp_path)
    for only in [None, ["optimizer"]]:
        with pytest.raises(CheckpointError, match="has no part 'optimizer'"):
            trainee.handle.load(tmp_path, only=only)
    with pytest.raises(CheckpointError, match="Did you mean 'model'"):
        trainee.handle.load(tmp_path, only=["modle"])
    with pytest.raises(ConfigError, match=r"only=\['model'\]"):
        trainee.handle.load(tmp_path, only="model")
    with pytest.raises(CheckpointError, match="Did you mean 'model'"):
        lockstep.read_state_dict(tmp_path, "modle")


def test_what_cannot_be_saved_whole_is_refused_as_a_part(trainee):
    for part, message in [
        (3, "is a int, which a checkpoint can't hold"),
        (trainee.model.blocks, "shares parameters with a prepared model"),
        (models.sgd(trainee.model), "is not prepared itself"),
        (lockstep.per_rank(trainee.optimizer), "Pass it alone, without per_rank"),
    ]:
        with pytest.raises(ConfigError, match=message):
            trainee.strategy.create_checkpoint_handle(trainee.model, extra=part)


@pytest.mark.also_freed
def test_one_process_reads_the_plain_weights_and_optimizer_state_of_sharded_ranks(tmp_path):
    def run(strategy):
        trainee = Trainee.of(strategy)
        trainee.train()
        trainee.handle.save(tmp_path)

    on_ranks("fsdp", 3, run, global_batch_size=12)
    kept = []

    def remember(model):
        kept.extend([model, models.adamw(model)])
        return kept[1]

    plain = train_plain(dataclasses.replace(ADAMW, optimizer=remember))
    assert distance(lockstep.read_state_dict(tmp_path), plain.weights) <= 1e-5
    saved = lockstep.read_state_dict(tmp_path, "optimizer")
    expected = {name: kept[1].state[p] for name, p in kept[0].named_parameters() if p.requires_grad}
    assert saved["state"].keys() == expected.keys()
    for name, state in expected.items():
        assert distance(dict(sorted(saved["state"][name].items())), dict(sorted(state.items()))) <= 1e-5
    assert [group["lr"] for group in saved["param_groups"]] == [g["lr"] for g in kept[1].param_groups]


def distil(actor, critic, reference, batch):
    return (actor(batch[0]) - reference(batch[0]) - critic(batch[0]) - batch[1]).square().mean()


@pytest.mark.also_freed
@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        ("fsdp", "ddp"),
        *(pytest.param(*pair, marks=pytest.mark.full) for pair in zip(BACKENDS, BACKENDS[::-1], strict=True)),
    ],
)
def test_one_handle_holds_several_trained_and_frozen_models(saver, loader, tmp_path):
    batch = default_collate(models.regression_rows(4))

    def run(strategy, resumes):
        # Whatever is not restored then has the wrong values.
        seed = 10 * resumes
        reference = strategy.prepare_eval(models.mlp(seed + 2), offload=resumes)
        actor, first = strategy.prepare(models.mlp(seed), models.adamw)
        critic, second = strategy.prepare(models.mlp(seed + 1), models.sgd)
        handle = strategy.create_checkpoint_handle(
            actor, optimizer=first, critic=critic, critic_optimizer=second, reference=reference
        )
        if resumes:
            handle.load(tmp_path)
        for _ in range(2):
            strategy.backward(distil(actor, critic, reference, batch), [actor, critic])
            for optimizer in (first, second):
                strategy.step(optimizer)
                strategy.zero_grad(optimizer)
        handle.save(tmp_path)

    on_ranks(saver, 2, run, False)
    on_ranks(loader, 3, run, True)
    plain = [models.mlp(seed) for seed in range(3)]
    optimizers = [models.adamw(plain[0]), models.sgd(plain[1])]
    for _ in range(4):
        distil(*plain, batch).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for name, model in zip(["model", "critic", "reference"], plain, strict=True):
        assert distance(lockstep.read_state_dict(tmp_path, name), model.state_dict()) <= 1e-5


@pytest.mark.also_freed
@pytest.mark.parametrize("backend", some("local", "ddp"))
def test_the_fp16_loss_scale_survives(backend, tmp_path):
    def skipped_updates(strategy, resumes):
        model, optimizer = strategy.prepare(nn.Linear(1, 1), lambda m: torch.optim.SGD(m.parameters(), lr=0))
        handle = strategy.create_checkpoint_handle(model, optimizer=optimizer)
        if resumes:
            handle.load(tmp_path)
        skipped = 0
        for _ in range(12):
            # The gradient fits into fp16 only once the scale has come down to a thousand or so.
            strategy.backward(model(torch.full((1, 1), 50.0)).sum(), model)
            skipped += bool(strategy.step(optimizer).skipped)
            strategy.zero_grad(optimizer)
        handle.save(tmp_path)
        return skipped

    assert 0 < on_ranks(backend, 2, skipped_updates, False, mixed_precision="fp16")[0] < 12
    assert on_ranks(backend, 2, skipped_updates, True, mixed_precision="fp16")[0] == 0


def test_a_checkpoint_loads_under_another_precision_with_its_masters_unrounded(trainee, tmp_path):
    trainee.handle.save(tmp_path, 1)
    weights = trainee.weights()
    trainee.strategy.shutdown()
    for precision in ["fp16", "bf16"]:
        with running("local", global_batch_size=12, mixed_precision=precision) as strategy:
            other = Trainee.of(strategy)
            other.handle.load(tmp_path)
            assert distance(other.weights()["embed.weight"], weights["embed.weight"]) == 0
            other.handle.save(tmp_path, 1)


OPTIMIZERS = ["Adadelta", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]


@pytest.mark.also_freed
@pytest.mark.parametrize(
    ("saver", "loader"), [("local", "local"), pytest.param("zero2", "fsdp", marks=pytest.mark.full)]
)
def test_every_element_wise_optimizer_resumes(saver, loader, tmp_path):
    def build(name, model):
        return getattr(torch.optim, name)(model.parameters(), lr=1e-3)

    jobs = {name: dataclasses.replace(ADAMW, optimizer=functools.partial(build, name)) for name in OPTIMIZERS}

    def leg(strategy, updates):
        runs = {}
        for name, job in jobs.items():
            trainee = Trainee.of(strategy, job)
            if updates is None:
                trainee.handle.load(tmp_path / name)
            runs[name] = trainee.train(updates)
            trainee.handle.save(tmp_path / name)
        return runs

    before = on_ranks(saver, 3, leg, 4, global_batch_size=12)[0]
    after = on_ranks(loader, 2, leg, None, global_batch_size=12)[0]
    for name, job in jobs.items():
        assert_matches(joined(before[name], after[name]), job)


SCHEDULERS = {
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "milestones": lambda o: lr_scheduler.MultiStepLR(o, [1, 5]),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 1e-2, total_steps=9),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 1e-4, 1e-2, 2, mode="triangular2"),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2, 2),
    "sequence": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=2), lr_scheduler.ExponentialLR(o, 0.5)], [2]
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_schedule_goes_on_where_it_was(strategy, tmp_path, name):
    job = dataclasses.replace(ADAMW, scheduler=SCHEDULERS[name])
    first, second = Trainee.of(strategy, job), Trainee.of(strategy, job)
    before = first.train(4)
    first.handle.save(tmp_path)
    second.handle.load(tmp_path)
    assert_matches(joined(before, second.train()), job)


def test_loading_an_earlier_checkpoint_rolls_back_state_and_gradients(strategy, tmp_path):
    job = Counting(strategy)
    job.handle.save(tmp_path)
    job.advance()
    strategy.backward(job.model(), job.model, share=1)
    job.handle.load(tmp_path)
    assert not job.optimizer.state
    job.assert_at(job.advance())


def test_buffers_are_the_coordinators_and_layouts_and_extra_state_survive(tmp_path):
    class Net(nn.Sequential):
        notes = None

        def get_extra_state(self):
            return self.notes

        def set_extra_state(self, state):
            self.notes = state

    def build(seed):
        with models.seeded(seed):
            return Net(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)).to(memory_format=torch.channels_last)

    def run(strategy):
        model, optimizer = strategy.prepare(build(0), models.adamw)
        model.notes = {1: "kept"}
        strategy.backward(model(torch.randn(2, 2, 3, 3)).square().mean(), model)
        strategy.step(optimizer)
        model[1].running_mean.fill_(5 + strategy.rank())
        strategy.create_checkpoint_handle(model, optimizer=optimizer).save(tmp_path)
        twin, fresh = strategy.prepare(build(1), models.adamw)
        strategy.create_checkpoint_handle(twin, optimizer=fresh).load(tmp_path)
        assert (twin.notes, twin[1].running_mean.tolist()) == ({1: "kept"}, [5, 5, 5])
        assert torch.equal(twin[0].weight, model[0].weight)
        assert identical(fresh.state[twin[0].weight], optimizer.state[model[0].weight])

    on_ranks("ddp", 2, run, seed=0)
    build(1).load_state_dict(lockstep.read_state_dict(tmp_path))


def test_generators_are_restored_or_derived_from_seed_step_and_rank(tmp_path):
    def draw():
        return random.random(), float(np.random.rand()), torch.rand(1).item()

    def save(strategy):
        handle = Counting(strategy).handle
        for step in (1, 2):
            handle.save(tmp_path / str(step), step)
        expected = draw()
        handle.load(tmp_path / "1")
        assert draw() == expected
        return expected

    def load(strategy):
        handle = Counting(strategy).handle
        return [(handle.load(tmp_path / step), draw())[1] for step in "112"]

    saved = on_ranks("ddp", 2, save, seed=4)
    loaded = on_ranks("ddp", 3, load, seed=4)
    assert all(first == again for first, again, _ in loaded)
    draws = [*saved, *(each for rank in loaded for each in rank[1:])]
    assert len({number for each in draws for number in each}) == 3 * len(draws)


def test_large_tensors_of_an_ordinary_object_are_saved_once_and_as_of_the_call(tmp_path):
    def run(strategy):
        average = Box({"weights": torch.arange(2.0**20)})
        handle = strategy.create_checkpoint_handle(Counting(strategy).model, average=average)
        handle.save(tmp_path, wait=False)
        average.value["weights"].zero_()

    on_ranks("ddp", 2, run)
    assert torch.equal(lockstep.read_state_dict(tmp_path, "average")["weights"], torch.arange(2.0**20))
    written = [sum(path.stat().st_size for path in tmp_path.glob(f"*/rank0000{rank}-*")) for rank in (0, 1)]
    assert all(2**21 < size < 2**21 + 50_000 for size in written)
