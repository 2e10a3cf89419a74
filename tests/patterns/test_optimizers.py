"""Optimizers that look at whole tensors, or that wrap another, are right or refused."""

import collections

import pytest
import torch

import lockstep
from tests.patterns.outcomes import assert_right_or_refused
from tests.support import models
from tests.support.parity import assert_all_match, distance, regression_job
from tests.support.ranks import every_way, on_ranks
from tests.training.test_optimizers import BATCH


class TrustRatio(torch.optim.Optimizer):
    """As in LARS, only groups with weight decay are scaled layer by layer, and by a small coefficient."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                ratio = 1e-3 * p.norm() / (p.grad.norm() + 1e-8) if group["weight_decay"] else 1.0
                p.sub_(p.grad * ratio, alpha=group["lr"])


class SlowWeights(torch.optim.Optimizer):
    """As Lookahead: it shares the inner optimizer's groups, has its own state, and never calls `super().__init__`."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
        self.state = collections.defaultdict(dict)
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = {}, {}
        for group in self.param_groups:
            group["count"] = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        for group in self.param_groups:
            group["count"] += 1
            for p in group["params"] if group["count"] % 2 else ():
                p.copy_(self.state[p].setdefault("slow", p.clone()).lerp_(p, 0.5))


def in_two_groups(model):
    return [
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.1},
    ]


def looking_ahead(model):
    return SlowWeights(models.adamw(model))


@every_way("fsdp")
def test_an_optimizer_is_refused_where_one_of_its_groups_needs_whole_tensors(backend):
    jobs = {
        "alone": regression_job(optimizer=lambda model: TrustRatio(in_two_groups(model)), epochs=1),
        "wrapped": regression_job(
            optimizer=lambda model: SlowWeights(TrustRatio(in_two_groups(model))), epochs=1
        ),
    }
    refused = assert_right_or_refused(jobs, backend, "Use ddp, or an element-wise optimizer")
    assert refused == (set() if backend in ("local", "ddp") else set(jobs))


@every_way("zero2")
def test_an_optimizer_may_wrap_another(backend):
    assert_all_match({"lookahead": regression_job(optimizer=looking_ahead, max_grad_norm=0.5)}, backend)


@every_way("zero1")
def test_a_wrappers_state_and_the_inner_one_resume_on_another_backend(backend, tmp_path):
    def three_updates(s, resumes):
        model, optimizer = s.prepare(models.mlp(), looking_ahead)
        handle = s.create_checkpoint_handle(model, optimizer=optimizer)
        if resumes:
            handle.load(tmp_path)
        for _ in range(3):
            s.backward(models.regression_loss(model, BATCH), model)
            s.step(optimizer)
            s.zero_grad(optimizer)
        handle.save(tmp_path)
        return s.full_state_dict(model)

    on_ranks(backend, 2, three_updates, False)
    resumed = on_ranks("fsdp" if backend != "fsdp" else "ddp", 3, three_updates, True)[0]
    model = models.mlp()
    optimizer = looking_ahead(model)
    for _ in range(6):
        models.regression_loss(model, BATCH).backward()
        optimizer.step()
        model.zero_grad()
    assert distance(resumed, model.state_dict()) < 1e-5


@pytest.mark.parametrize("as_function", [False, True])
def test_a_list_of_optimizers_is_refused_with_the_ways_out(as_function):
    model = models.mlp()
    several = [models.sgd(model[0]), models.sgd(model[3])]
    with (
        lockstep.create_strategy("local") as s,
        pytest.raises(lockstep.ConfigError, match="parameter groups"),
    ):
        s.prepare(model, (lambda _: several) if as_function else several)
