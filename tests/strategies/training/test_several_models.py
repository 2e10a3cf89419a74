"""Several trained and frozen models in one process.

Each scenario is written once, against a few verbs. `Plain` gives them their meaning in plain PyTorch.
"""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.support import models
from tests.support.parity import distance
from tests.support.ranks import BACKENDS, every_backend, on_ranks

ROWS = models.regression_rows(22)


class Plain:
    def prepare(self, model, optimizer):
        return model, optimizer(model)

    def prepare_eval(self, model, offload=False):
        return model.eval().requires_grad_(False)

    def windows(self):
        return ([batch] for batch in DataLoader(ROWS, batch_size=8))

    def backward(self, loss, model=None, retain_graph=False):
        targets = model if isinstance(model, list) else [model]
        inputs = model and [p for target in targets for p in target.parameters() if p.requires_grad]
        loss.backward(inputs=inputs, retain_graph=retain_graph)

    def step(self, optimizer):
        optimizer.step()

    def zero_grad(self, optimizer):
        optimizer.zero_grad()

    def full_state_dict(self, model):
        return model.state_dict()

    def load_full_state_dict(self, model, state):
        model.load_state_dict(state)


def update(s, *optimizers):
    for optimizer in optimizers:
        s.step(optimizer)
        s.zero_grad(optimizer)


def actor_critic_and_reference(s):
    reference = s.prepare_eval(models.mlp(0), offload=True)
    critic, critic_optimizer = s.prepare(models.mlp(1, outputs=1), models.sgd)
    actor, actor_optimizer = s.prepare(models.mlp(0), models.sgd)
    for window in s.windows():
        for x, y in window:
            action, value = actor(x), critic(x)
            # One loss reaches both.
            s.backward(F.mse_loss(action * value, y) + F.mse_loss(action, reference(x)))
        update(s, actor_optimizer, critic_optimizer)
        s.load_full_state_dict(reference, s.full_state_dict(actor))
    return actor, critic, reference


def separate_losses_with_no_model_named(s):
    first, first_optimizer = s.prepare(models.mlp(0), models.sgd)
    second, second_optimizer = s.prepare(models.mlp(1), models.sgd)
    for window in s.windows():
        for model, optimizer in [(second, second_optimizer), (first, first_optimizer)]:
            for batch in window:
                s.backward(models.regression_loss(model, batch))
            update(s, optimizer)
    return first, second


def student_and_averaged_teacher(s):
    student, optimizer = s.prepare(models.mlp(0), models.sgd)
    teacher = s.prepare_eval(models.mlp(2))
    judge = s.prepare_eval(models.mlp(3, inputs=3, outputs=1))
    for window in s.windows():
        for x, _ in window:
            # The gradient flows through the frozen judge.
            s.backward(F.mse_loss(student(x), teacher(x)) + judge(student(x)).square().mean(), student)
        update(s, optimizer)
        old, new = s.full_state_dict(teacher), s.full_state_dict(student)
        s.load_full_state_dict(teacher, {key: 0.5 * old[key] + 0.5 * new[key] for key in old})
    return student, teacher, judge


def gan(s, toggles=False):
    generator, generator_optimizer = s.prepare(models.mlp(0), models.sgd)
    critic, critic_optimizer = s.prepare(models.mlp(1, inputs=3, outputs=1), models.sgd)
    for window in s.windows():
        for noise, real in window:
            s.backward(F.softplus(-critic(real)).mean(), critic)
            s.backward(F.softplus(critic(generator(noise))).mean(), critic)
        update(s, critic_optimizer)
        critic.requires_grad_(not toggles)
        for noise, _ in window:
            s.backward(F.softplus(-critic(generator(noise))).mean(), generator)
        critic.requires_grad_(True)
        update(s, generator_optimizer)
    return generator, critic


def gan_that_freezes_its_critic(s):
    return gan(s, toggles=True)


def one_graph_differentiated_twice(s):
    encoder, encoder_optimizer = s.prepare(models.mlp(0), models.sgd)
    decoder, decoder_optimizer = s.prepare(models.mlp(1, inputs=3, outputs=5), models.sgd)
    for window in s.windows():
        for x, y in window:
            code = encoder(x)
            s.backward(F.mse_loss(decoder(code), x), [decoder, encoder], retain_graph=True)
            s.backward(F.mse_loss(code, y), encoder)
        update(s, encoder_optimizer, decoder_optimizer)
    return encoder, decoder


SCENARIOS = [
    actor_critic_and_reference,
    separate_losses_with_no_model_named,
    student_and_averaged_teacher,
    gan,
    gan_that_freezes_its_critic,
    one_graph_differentiated_twice,
]


def play_all(strategy):
    loader = strategy.prepare_loader(DataLoader(ROWS, batch_size=2))
    strategy.windows = lambda: strategy.accumulate(loader)
    results = []
    for scenario in SCENARIOS:
        prepared = scenario(strategy)
        results.append([strategy.full_state_dict(model) for model in prepared])
        for model in prepared:
            strategy.release(model)
    return results


@pytest.mark.default_cases("2-zero2", "2-fsdp-tight")
@pytest.mark.also_freed
@pytest.mark.parametrize("backend", [*BACKENDS, "fsdp-tight", "zero3-tight"])
@pytest.mark.parametrize("size", [2, 3])
def test_several_models_match_plain_pytorch(backend, size, subtests):
    results = on_ranks(backend, size, play_all, global_batch_size=8)[0]
    for scenario, states in zip(SCENARIOS, results, strict=True):
        with subtests.test(scenario.__name__):
            for state, plain in zip(states, scenario(Plain()), strict=True):
                assert distance(state, plain.state_dict()) < 1e-5


@pytest.mark.default_cases("ddp", "zero3")
@every_backend
def test_a_frozen_model_computes_exactly_as_a_trained_one_in_bf16(backend):
    def run(strategy):
        ids = torch.arange(8)[None]
        trained, _ = strategy.prepare(models.tiny_lm(), models.sgd)
        frozen = [
            strategy.prepare_eval(models.tiny_lm(dropout=0.5), offload=offload) for offload in (False, True)
        ]
        assert not any(p.requires_grad for model in frozen for p in model.parameters())
        return trained(ids).detach(), [model(ids) for model in frozen]

    for trained, frozen in on_ranks(backend, 2, run, mixed_precision="bf16"):
        assert all(torch.equal(output, trained) for output in frozen)
