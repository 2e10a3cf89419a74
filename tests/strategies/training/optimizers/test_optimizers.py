"""An optimizer keeps its algorithm on every backend, or is refused."""

import copy

import pytest
import torch
from torch import nn

import lockstep
from tests.support import models
from tests.support.parity import assert_all_match, assert_matches, distance, regression_job, train
from tests.support.ranks import BACKENDS, every_backend, on_ranks

BATCH = torch.utils.data.default_collate(models.regression_rows(4))


class SignMomentum(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def direction(self, momentum):
        return torch.tanh(10 * momentum)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
                parameter.sub_(self.direction(momentum.lerp_(parameter.grad, 0.1)), alpha=group["lr"])


def job_with(kind, **settings):
    return regression_job(
        optimizer=lambda m: kind(m.parameters(), **{"lr": 0.01} | settings), epochs=1, max_grad_norm=1.0
    )


NAMES = ["ASGD", "Adadelta", "Adagrad", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop"]
ELEMENTWISE = {name: job_with(getattr(torch.optim, name)) for name in NAMES} | {
    "AdamW with amsgrad": job_with(torch.optim.AdamW, amsgrad=True),
    "AdamW by foreach": job_with(torch.optim.AdamW, foreach=True),
    "SGD with dampening": job_with(torch.optim.SGD, momentum=0.9, dampening=0.5),
    "Nesterov": job_with(torch.optim.SGD, momentum=0.9, nesterov=True),
    "the user's own": job_with(SignMomentum),
}


@pytest.mark.default_cases("fsdp", "zero2")
@every_backend
def test_elementwise_optimizers_keep_their_algorithm(backend, subtests):
    runs = on_ranks(
        backend, 2, lambda s: [train(s, job) for job in ELEMENTWISE.values()], global_batch_size=12
    )[0]
    for (name, job), run in zip(ELEMENTWISE.items(), runs, strict=True):
        with subtests.test(name):
            assert_matches(run, job)


@pytest.mark.default_cases("ddp", "zero3")
@every_backend
def test_what_cannot_be_right_is_refused_and_leaves_the_model_usable(backend):
    def run(strategy):
        model, other = models.mlp(), models.mlp(1)
        with pytest.raises(lockstep.ConfigError, match="LBFGS evaluates the loss again"):
            strategy.prepare(model, torch.optim.LBFGS(model.parameters()))
        with pytest.raises(lockstep.ConfigError, match="not parameters of this model"):
            strategy.prepare(model, torch.optim.SGD([*model.parameters(), *other.parameters()]))

        second = torch.optim.SGD(model[3].parameters())
        model, optimizer = strategy.prepare(model, torch.optim.SGD(model[:3].parameters()))
        with pytest.raises(lockstep.ConfigError, match="already prepared"):
            strategy.prepare(model, second)
        with pytest.raises(lockstep.ConfigError, match="one optimizer"):
            strategy.step(second)
        with pytest.raises(lockstep.LockstepError, match="was not given to prepare"):
            second.step()
        with pytest.raises(lockstep.LockstepError, match=r"Call strategy\.step"):
            optimizer.step()
        assert distance(model(BATCH[0]).detach(), models.mlp()(BATCH[0]).detach()) == 0
        with pytest.raises(lockstep.LockstepError, match=r"strategy\.backward\(loss, model\)"):
            models.regression_loss(model, BATCH).backward()
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
        with pytest.raises(lockstep.ConfigError, match="not parameters of this model"):
            model(BATCH[0])
        optimizer.param_groups.pop()
        strategy.prepare(model, optimizer)
        strategy.backward(models.regression_loss(model, BATCH), model)
        optimizer.add_param_group({"params": model[3].parameters()})
        with pytest.raises(lockstep.LockstepError, match=r"in the middle of an update \(3\.bias"):
            strategy.step(optimizer)

    on_ranks(backend, 2, run)


@pytest.mark.default_cases("local", "zero1")
@every_backend
def test_an_optimizer_built_earlier_keeps_its_identity_state_and_scheduler(backend):
    def start():
        model = models.mlp()
        optimizer = models.adamw(model)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
        models.regression_loss(model, BATCH).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return model, optimizer, scheduler

    def run(strategy):
        model, given, scheduler = start()
        model, optimizer = strategy.prepare(model, given)
        assert optimizer is given
        assert all(group["fused"] for group in optimizer.param_groups)
        for _ in range(2):
            strategy.step(optimizer, lambda: strategy.backward(models.regression_loss(model, BATCH), model))
            optimizer.zero_grad()
            scheduler.step()
        return strategy.full_state_dict(model)

    model, optimizer, scheduler = start()
    for _ in range(2):
        models.regression_loss(model, BATCH).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    assert distance(on_ranks(backend, 2, run)[0], model.state_dict()) < 1e-5


def test_the_users_choice_of_kernel_stands():
    with lockstep.create_strategy("local") as strategy:
        _, optimizer = strategy.prepare(
            models.mlp(), lambda m: torch.optim.AdamW(m.parameters(), foreach=False)
        )
    assert not optimizer.param_groups[0]["fused"]


def with_gradient_penalty(model, batch):
    x = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return models.regression_loss(model, batch) + slope.square().mean()


def against_a_perturbed_input(model, batch):
    x = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x)
    return models.regression_loss(model, (batch[0] + 0.1 * slope, batch[1]))


@pytest.mark.default_cases("fsdp-tight", "zero3")
@pytest.mark.also_freed
@pytest.mark.parametrize("backend", [*BACKENDS, "fsdp-tight", "zero3-tight"])
def test_gradients_of_inputs_and_double_backward_match_plain_pytorch(backend):
    losses = (against_a_perturbed_input, with_gradient_penalty)
    assert_all_match({loss.__name__: regression_job(loss=loss, epochs=1) for loss in losses}, backend)


@pytest.mark.full
@every_backend
@pytest.mark.parametrize("name", ["DeepSpeedCPUAdam", "FusedAdam"])
def test_deepspeeds_own_adam_classes_compute_adamw(backend, name):
    from deepspeed.ops import adam

    reference = job_with(torch.optim.AdamW, weight_decay=0.1)
    job = copy.copy(reference)
    job.optimizer = lambda m: getattr(adam, name)(m.parameters(), lr=0.01, weight_decay=0.1)
    # One rank compiles the kernel first.
    lockstep.launch(lambda: bool(job.optimizer(models.mlp())), 1)
    assert_matches(on_ranks(backend, 3, train, job, global_batch_size=12)[0], reference)
