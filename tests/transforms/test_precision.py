"""One meaning of precision on every backend."""

import dataclasses
import math
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.support import ROOT, models
from tests.support.parity import Job, distance, regression_job, train, train_plain
from tests.support.ranks import DISTRIBUTED, every_backend, on_ranks
from tests.support.unusual_models import Encoder, Recurrent, build, lora, unused_job, with_batch_norm

BATCH = torch.utils.data.default_collate(models.regression_rows(4))
JOBS = [
    Job(epochs=1),
    Job(build=lora, epochs=1),
    unused_job(models.sgd),
    *(regression_job(build=builder, epochs=1) for builder in (build(Recurrent), build(Encoder))),
]
FIRST_UPDATES = [dataclasses.replace(job, rows=job.rows[:12], epochs=1) for job in JOBS]


def train_all(strategy):
    return [train(strategy, job) for job in JOBS + FIRST_UPDATES]


@pytest.fixture(scope="module")
def local_runs():
    return on_ranks("local", 1, train_all, global_batch_size=12, mixed_precision="bf16")[0]


def test_bf16_is_near_fp32_and_not_equal_to_it(local_runs):
    for run, job in zip(local_runs, JOBS + FIRST_UPDATES, strict=True):
        assert 1e-6 < distance(run.losses, train_plain(job).losses) < 0.1
        assert {tensor.dtype for tensor in run.weights.values()} == {torch.float32}


@pytest.mark.default_cases("zero1", "fsdp-tight")
@pytest.mark.also_freed
@pytest.mark.parametrize("backend", [*DISTRIBUTED, "fsdp-tight", "zero3-tight"])
def test_the_first_bf16_update_is_that_of_one_process_up_to_fp32_rounding(backend, local_runs):
    """Later ones may round a weight to the other bf16 neighbour. Accumulating in bf16 would miss by 1e-3."""
    runs = on_ranks(backend, 3, train_all, global_batch_size=12, mixed_precision="bf16")[0]
    for run, local in zip(runs, local_runs, strict=True):
        assert run.losses[0] == pytest.approx(local.losses[0], rel=1e-6)
        assert run.norms[0] == pytest.approx(local.norms[0], rel=1e-6)
        assert distance(run.weights, local.weights) < (1e-6 if len(run.losses) == 1 else 2e-3)


@pytest.mark.default_cases("bf16")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_an_lstm_trains_on_a_cpu_without_half_precision_kernels(precision):
    script = f"""
import lockstep
from tests.support.parity import regression_job, train, train_plain
from tests.support.unusual_models import Recurrent, build

job = regression_job(build=build(Recurrent), epochs=1)
with lockstep.create_strategy("local", device="cpu", global_batch_size=12, mixed_precision="{precision}") as strategy:
    assert abs(train(strategy, job).losses[0] / train_plain(job).losses[0] - 1) < 2**-8
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, cwd=ROOT, check=True
    )


def tiny_steps(strategy):
    model = nn.Linear(5, 3, bias=False).to(torch.bfloat16)
    nn.init.ones_(model.weight)
    model, optimizer = strategy.prepare(model, lambda m: torch.optim.SGD(m.parameters(), lr=1e-6))
    kinds = set()
    for dtype in (torch.float32, torch.bfloat16, torch.float32, torch.bfloat16):
        output = model(torch.ones(1, 5, dtype=dtype))
        kinds.add(output.dtype)
        strategy.backward(output.sum(), model)
        strategy.step(optimizer)
        strategy.zero_grad(optimizer)
    norms, _ = strategy.prepare(with_batch_norm().to(torch.bfloat16), models.sgd)
    strategy.backward(models.regression_loss(norms, BATCH), norms)
    return strategy.full_state_dict(model), kinds


@pytest.mark.default_cases("bf16-ddp", "bf16-zero3", "no-fsdp")
@every_backend
@pytest.mark.parametrize("precision", ["bf16", "no"])
def test_a_model_that_arrives_in_bf16_gets_fp32_masters_and_any_float_input(backend, precision):
    state, output_types = on_ranks(backend, 2, tiny_steps, mixed_precision=precision)[0]
    assert output_types == {torch.float32}
    assert state["weight"].dtype == torch.float32
    assert distance(state["weight"], torch.full((3, 5), 1 - 4e-6, dtype=torch.float64)) < 2e-7


@pytest.mark.default_cases("fsdp", "zero1")
@every_backend
def test_masters_start_from_the_unrounded_weights_and_frozen_weights_keep_their_type(backend):
    def build_mixed():
        model = models.tiny_lm()
        model.position.data = model.position.data.bfloat16()
        return model

    def run(strategy):
        return strategy.full_state_dict(strategy.prepare(build_mixed(), models.sgd)[0])

    state = on_ranks(backend, 2, run, mixed_precision="bf16")[0]
    torch.testing.assert_close(state, dict(build_mixed().state_dict()), rtol=0, atol=0)


@pytest.mark.default_cases("local", "zero3")
@every_backend
def test_fp16_scales_the_loss_and_backs_off_after_an_overflow(backend):
    def run(strategy):
        model, optimizer = strategy.prepare(
            nn.Linear(1, 1, bias=False), lambda m: torch.optim.SGD(m.parameters(), 0.0)
        )
        results = []
        # The first would vanish in fp16 without a scale. The others overflow at scales 2**16 and 2**15.
        for factor in (2.0**-30, 2.0, 2.0, 2.0):
            share = strategy.size() if strategy.is_coordinator() else 0
            strategy.backward(model(torch.ones(1, 1)).sum() * factor, model, share=share)
            gradient = float(strategy.full_gradient(model.weight))
            results.append((gradient, strategy.step(optimizer)))
            strategy.zero_grad(optimizer)
        return results

    for results in on_ranks(backend, 2, run, mixed_precision="fp16"):
        assert [result.skipped for _, result in results] == [False, True, True, False]
        assert [result.grad_norm for _, result in results] == [2.0**-30, math.inf, math.inf, 2.0]
        assert (results[0][0], results[3][0]) == (2.0**-30, 2.0)


@pytest.mark.default_cases("ddp", "zero2")
@every_backend
def test_a_gradient_that_is_not_finite_on_one_rank_skips_the_update_on_all(backend):
    def run(strategy):
        model, optimizer = strategy.prepare(models.mlp(), models.adamw)
        results = []
        for poison in (math.nan, math.inf, 1.0):
            factor = poison if strategy.rank() == strategy.size() - 1 else 1.0
            strategy.backward(models.regression_loss(model, BATCH) * factor, model)
            results.append(strategy.step(optimizer, max_grad_norm=1.0).skipped)
            strategy.zero_grad(optimizer)
        return results, strategy.full_state_dict(model)

    everyone = on_ranks(backend, 2, run)
    plain = models.mlp()
    optimizer = models.adamw(plain)
    models.regression_loss(plain, BATCH).backward()
    nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
    optimizer.step()
    assert all(skipped == [True, True, False] for skipped, _ in everyone)
    assert distance(everyone[0][1], plain.state_dict()) < 1e-5


def test_compute_copies_are_refilled_in_place_after_an_update():
    def run(strategy):
        model, optimizer = strategy.prepare(models.mlp(), models.sgd)
        seen = []
        model[0].register_forward_pre_hook(lambda layer, _: seen.append(layer.weight))
        for _ in range(3):
            strategy.backward(models.regression_loss(model, BATCH), model)
            assert torch.equal(seen[-1], model[0].weight.bfloat16())
            strategy.step(optimizer)
            strategy.zero_grad(optimizer)
            with torch.inference_mode():
                model(BATCH[0])
        return len({weight.data_ptr() for weight in seen})

    assert on_ranks("ddp", 1, run, mixed_precision="bf16") == [1]
