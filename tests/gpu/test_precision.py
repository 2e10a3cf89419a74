"""Mixed precision on CUDA means the same on every backend."""

import functools
import math

import pytest
import torch

from tests.gpu.layouts import LAYOUTS, every_layout, every_offload
from tests.support import gpus, models
from tests.support.gpu_ranks import on_gpus
from tests.support.parity import Job, regression_job, train, train_plain
from tests.support.unusual_models import Encoder, Recurrent, build, lora

# With two ranks too, it keeps the first update's gradients inside fp16's range at the first loss scale.
SMALL = 2**-7


def scaled_down(loss):
    return lambda model, batch: loss(model, batch) * SMALL


ONE_UPDATE = {"epochs": 1, "rows": models.token_rows(12), "loss": scaled_down(models.lm_loss)}
REGRESSION = {"epochs": 1, "rows": models.regression_rows(12), "loss": scaled_down(models.regression_loss)}
JOBS = [Job(**ONE_UPDATE), Job(build=lora, **ONE_UPDATE), regression_job(build=build(Encoder), **REGRESSION)]
JOBS += [] if gpus.IS_SIMULATED else [regression_job(build=build(Recurrent), **REGRESSION)]

each_precision = pytest.mark.parametrize("precision", ["bf16", "fp16"])


def first_updates(backend, size, precision, **options):
    def train_all(strategy):
        return [train(strategy, job) for job in JOBS]

    return on_gpus(backend, size, train_all, global_batch_size=12, mixed_precision=precision, **options)[0]


in_one_process = functools.cache(functools.partial(first_updates, "local", 1))


def assert_as_in_one_process(runs, precision):
    for run, local in zip(runs, in_one_process(precision), strict=True):
        assert math.isfinite(run.norms[0])
        assert run.losses == pytest.approx(local.losses, rel=1e-6)
        assert run.norms == pytest.approx(local.norms, rel=1e-6)
        torch.testing.assert_close(run.weights, local.weights, rtol=0, atol=1e-6)


@each_precision
def test_half_precision_is_near_fp32_and_not_equal_to_it(precision):
    for run, job in zip(in_one_process(precision), JOBS, strict=True):
        plain = train_plain(job)
        assert 0 < abs(run.norms[0] / plain.norms[0] - 1) < 0.02
        assert run.losses == pytest.approx(plain.losses, rel=0.02)
        assert {tensor.dtype for tensor in run.weights.values()} == {torch.float32}


@pytest.mark.default_cases("ddp-2-fp16", "fsdp-2-bf16", "zero1-1-fp16", "zero2-1-bf16", "zero3-tight-1-bf16")
@each_precision
@pytest.mark.parametrize(("backend", "size"), LAYOUTS[1:])
def test_the_first_update_is_that_of_one_process_up_to_fp32_rounding(backend, size, precision):
    assert_as_in_one_process(first_updates(backend, size, precision), precision)


@pytest.mark.default_cases("zero2-1-bf16", "zero3-both-1-bf16", "fsdp-1-bf16")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@every_offload
def test_offload_changes_no_rounding(backend, options, size, precision):
    assert_as_in_one_process(first_updates(backend, size, precision, **options), precision)


@pytest.mark.default_cases("ddp-1", "fsdp-2", "zero2-1", "zero3-2")
@every_layout
def test_fp16_scales_the_loss_and_backs_off_after_an_overflow(backend, size):
    def run(strategy):
        model, optimizer = strategy.prepare(
            torch.nn.Linear(1, 1, bias=False), lambda m: torch.optim.SGD(m.parameters(), 0.0)
        )
        results = []
        # The first would vanish in fp16 without a scale. The others overflow at scales 2**16 and 2**15.
        for factor in (2.0**-30, 2.0, 2.0, 2.0):
            loss = model(torch.ones(1, 1, device=strategy.device)).sum() * factor
            strategy.backward(loss, model, share=strategy.size() if strategy.is_coordinator() else 0)
            results.append(strategy.step(optimizer))
            strategy.zero_grad(optimizer)
        return [(result.skipped, result.grad_norm) for result in results]

    expected = [(False, 2.0**-30), (True, math.inf), (True, math.inf), (False, 2.0)]
    assert all(results == expected for results in on_gpus(backend, size, run, mixed_precision="fp16"))
