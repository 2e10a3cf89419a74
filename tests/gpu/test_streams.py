"""Work on other CUDA streams is ordered after what it reads."""

import pytest
import torch
from torch import nn

from lockstep.internals import fsdp
from lockstep.patches import patched
from tests.support import models
from tests.support.gpu_ranks import on_gpus


class Caller(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(()))

    def forward(self, x, other):
        return other(x) + self.offset


def update_and_call_from_another_model(strategy, before_optimizer):
    inner, optimizer = strategy.prepare(models.mlp(), models.sgd)
    outer, x = strategy.prepare_eval(Caller()), torch.ones(4, 5, device=strategy.device)
    optimizer.register_step_pre_hook(lambda *_: before_optimizer(inner))
    # The first round loads kernels, which waits for the device.
    for _ in range(2):
        strategy.backward(inner(x).square().mean(), inner)
        strategy.step(optimizer)
        strategy.zero_grad(optimizer)
        with torch.no_grad():
            at_once = outer(x, inner).cpu()
            later = outer(x, inner).cpu()
    return at_once, later


def test_a_model_that_another_calls_has_its_all_gather_streams_wait_for_its_optimizer():
    def run(strategy):
        behind, gathers = set(), []
        wait, start = fsdp.RootState.wait_for_new_weights, fsdp.ParamGroup.start_gather

        def waiting(state):
            behind.difference_update(state.groups.values())
            wait(state)

        def starting(group, **options):
            gathers.append(group in behind)
            start(group, **options)

        def note_write(model):
            behind.update(unit.group for unit in strategy.training.model(model, "").engine.units)

        with (
            patched(fsdp.RootState, "wait_for_new_weights", waiting),
            patched(fsdp.ParamGroup, "start_gather", starting),
        ):
            update_and_call_from_another_model(strategy, note_write)
        return set(gathers)

    assert on_gpus("fsdp", 2, run) == [{False}] * 2


@pytest.mark.real_gpu
@pytest.mark.parametrize("backend", ["fsdp", "zero3"])
def test_a_model_that_another_calls_has_the_weights_of_a_slow_optimizer(backend):
    def run(strategy):
        return torch.equal(*update_and_call_from_another_model(strategy, lambda _: torch.cuda._sleep(10**9)))

    assert on_gpus(backend, 2, run, process_group_backend="nccl") == [True] * 2
