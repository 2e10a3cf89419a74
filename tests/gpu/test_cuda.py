"""Parity, precision, offload and checkpoints on CUDA. Two ranks share one GPU over gloo; one rank uses NCCL."""

import pytest
import torch

import lockstep
from tests.support import models
from tests.support.parity import Job, assert_matches, distance, regression_job, train
from tests.support.ranks import BACKENDS, DISTRIBUTED, on_ranks
from tests.training.test_models import Recurrent, build, unused_job

pytestmark = pytest.mark.gpu

CUDA = {"device": "cuda", "global_batch_size": 12, "timeout": 600}
SHARED_GPU = CUDA | {"process_group_backend": "gloo"}
JOBS = [
    Job(max_grad_norm=0.5),
    Job(optimizer=models.adamw),
    Job(build=models.tiny_llama),
    unused_job(models.sgd),
    regression_job(build=build(Recurrent), epochs=1),
]


def train_all(strategy):
    assert strategy.device.type == "cuda"
    return [train(strategy, job) for job in JOBS]


def assert_all_match(runs):
    for job, run in zip(JOBS, runs, strict=True):
        assert_matches(run, job)


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_rank_matches_plain_pytorch(backend):
    assert_all_match(on_ranks(backend, 1, train_all, **CUDA)[0])


@pytest.mark.parametrize("backend", [*DISTRIBUTED, "fsdp-tight", "zero3-tight"])
def test_two_ranks_match_plain_pytorch(backend):
    options = CUDA if torch.cuda.device_count() > 1 else SHARED_GPU
    assert_all_match(on_ranks(backend, 2, train_all, **options)[0])


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("zero2", {"offload_optimizer": True}),
        ("zero3", {"offload_optimizer": True, "offload_parameters": True, "activation_checkpointing": True}),
        ("fsdp", {"offload_parameters": True}),
        ("fsdp", {"compile": True}),
        ("ddp", {"compile": True}),
    ],
    ids=str,
)
def test_options_match_plain_pytorch(backend, options):
    assert_all_match(on_ranks(backend, 1, train_all, **CUDA | options)[0])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("backend", DISTRIBUTED)
def test_half_precision_starts_as_in_one_process(backend, precision):
    local, sharded = (
        on_ranks(name, 2, train, Job(epochs=1), mixed_precision=precision, **SHARED_GPU)[0]
        for name in ("local", backend)
    )
    assert sharded.losses[0] == pytest.approx(local.losses[0], rel=1e-6)
    assert sharded.norms[0] == pytest.approx(local.norms[0], rel=1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_offloaded_frozen_model_rests_on_the_host(backend):
    def run(strategy):
        model = strategy.prepare_eval(models.tiny_lm(), offload=True)
        output = model(torch.arange(5, device="cuda")[None])
        shard = strategy._roster.models[0].shards()["blocks.1.up.weight"]
        return output.cpu(), shard.data.device.type

    output, home = on_ranks(backend, 1, run, **CUDA)[0]
    assert home == "cpu"
    assert distance(output, models.tiny_lm()(torch.arange(5)[None]).detach()) < 1e-5


def advance(strategy, root, updates):
    model, optimizer = strategy.prepare(models.tiny_lm(), models.adamw)
    checkpoints = lockstep.CheckpointManager(
        strategy.create_checkpoint_handle(model, optimizer=optimizer), root
    )
    batch = strategy.to_device(torch.utils.data.default_collate(models.token_rows(4)))
    start = checkpoints.resume()
    for _ in range(updates):
        strategy.backward(model(**batch), model)
        strategy.step(optimizer)
        strategy.zero_grad(optimizer)
    checkpoints.save(start + updates)
    checkpoints.wait()
    return strategy.full_state_dict(model)


def test_a_background_save_moves_through_every_backend(tmp_path):
    options = {"device": "cuda", "process_group_backend": "gloo"}
    for backend in BACKENDS:
        state = on_ranks(backend, 2, advance, tmp_path / "relay", 1, **options)[0]
    assert distance(state, on_ranks("local", 1, advance, tmp_path / "unbroken", len(BACKENDS))[0]) < 1e-5
