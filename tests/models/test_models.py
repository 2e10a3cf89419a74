"""Models that are not one plain stack: unused parameters, batch statistics, adapters, repeated calls."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.support import models
from tests.support.parity import Job, assert_matches, distance, regression_job, train, train_plain
from tests.support.ranks import EVERY_WAY, every_backend, on_ranks
from tests.support.unusual_models import (
    Encoder,
    Recurrent,
    build,
    lora,
    unused_job,
    with_batch_norm,
)


def twice(model, batch):
    return F.mse_loss(model(batch[0]) - model(batch[0] * 0.5), batch[1])


def in_parts(model, batch):
    return F.mse_loss(model[3](model[2](model[1](model[0](batch[0])))), batch[1])


class SharedAcrossBlocks(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 7), *(models.Block(7, 0.0) for _ in range(3)), nn.Linear(7, 3))
        self[2].up.weight = self[1].up.weight

    def forward(self, x):
        for index in (0, 1, 2, 3, 3, 4):
            x = self[index](x)
        return x


class SelfCheckpointing(nn.Sequential):
    def __init__(self, reentrant):
        super().__init__(*models.mlp())
        self.reentrant = reentrant

    def forward(self, x):
        x = self[0](x)
        for block in (self[1], self[2]):
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return self[3](x)


def only_the_head(model):
    for parameter in model[0].parameters():
        parameter.requires_grad_(False)
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)


def with_a_gradient_mask():
    model = models.mlp()
    model[1].up.weight.register_hook(lambda gradient: gradient * (torch.arange(7) < 3).to(gradient))
    return model


JOBS = {
    "a gradient hook": regression_job(build=with_a_gradient_mask, epochs=1),
    "unused in some steps and on some ranks, SGD": unused_job(models.sgd),
    "unused in some steps and on some ranks, AdamW": unused_job(models.adamw),
    "called twice before one backward": regression_job(loss=twice),
    "called through its parts": regression_job(loss=in_parts),
    "LoRA": Job(build=lora, epochs=1),
    "LSTM": regression_job(build=build(Recurrent), epochs=1),
    "torch's transformer": regression_job(build=build(Encoder), epochs=1),
    "weights shared across blocks, a block called twice": regression_job(
        build=build(SharedAcrossBlocks), epochs=1
    ),
    "its own checkpointing": regression_job(build=build(SelfCheckpointing, False), epochs=1),
    "its own reentrant checkpointing": regression_job(build=build(SelfCheckpointing, True), epochs=1),
    "an optimizer over some parameters": regression_job(optimizer=only_the_head, epochs=1),
    "a single layer": regression_job(build=build(nn.Linear, 5, 3), epochs=1),
}


@pytest.mark.default_cases("2-ddp", "2-fsdp-tight", "2-zero3")
@pytest.mark.also_freed
@pytest.mark.parametrize("backend", EVERY_WAY)
@pytest.mark.parametrize("size", [2, 3])
def test_unusual_models_match_plain_pytorch(backend, size, subtests):
    runs = on_ranks(backend, size, lambda s: [train(s, job) for job in JOBS.values()], global_batch_size=12)[
        0
    ]
    for (name, job), run in zip(JOBS.items(), runs, strict=True):
        with subtests.test(name):
            assert_matches(run, job)


@pytest.mark.default_cases("fsdp", "zero2")
@every_backend
def test_unused_parameters_zero_steps_them_on_a_zero_gradient(backend):
    job = unused_job(models.sgd)
    run = on_ranks(backend, 2, train, job, global_batch_size=12, unused_parameters="zero")[0]

    reference = copy.copy(job)
    reference.loss = lambda model, batch: (
        job.loss(model, batch) + 0 * sum(p.sum() for p in model.parameters())
    )
    assert_matches(run, reference)
    assert distance(run.weights, train_plain(job).weights) > 1e-3


@pytest.mark.default_cases("ddp", "zero3")
@every_backend
def test_batch_norm_trains_as_plain_and_all_ranks_evaluate_with_the_statistics_of_one_process(backend):
    batches = [torch.utils.data.default_collate(models.regression_rows(4, seed)) for seed in range(4)]
    probe = torch.ones(2, 5)

    def run(strategy):
        model, optimizer = strategy.prepare(with_batch_norm(), models.sgd)
        for window in strategy.accumulate(
            batches[strategy.rank() :: strategy.size()], steps=2 // strategy.size()
        ):
            for batch in window:
                strategy.backward(models.regression_loss(model, batch), model)
            strategy.step(optimizer)
            strategy.zero_grad(optimizer)
        return strategy.full_state_dict(model), model.eval()(probe).detach()

    results = on_ranks(backend, 2, run, activation_checkpointing=True)

    plain = with_batch_norm()
    optimizer = models.sgd(plain)
    for index, batch in enumerate(batches):
        (models.regression_loss(plain, batch) / 2).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    assert distance(results[0][0], plain.state_dict()) < 1e-5
    for _, output in results:
        assert distance(output, plain.eval()(probe).detach()) < 1e-5


@pytest.mark.default_cases("fsdp", "zero1")
@every_backend
def test_a_prepared_model_is_the_same_object_and_starts_from_the_coordinators_weights(backend):
    def run(strategy):
        original = models.tiny_lm(seed=strategy.rank())
        model, _ = strategy.prepare(original, models.sgd)
        assert model is original
        assert isinstance(model.blocks[0], models.Block)
        assert strategy.is_model_parallel() == (backend in ("fsdp", "zero3"))
        with torch.no_grad():
            output = model(torch.arange(6)[None])
        assert [p.shape for p in model.parameters()] == [p.shape for p in models.tiny_lm().parameters()]
        held = sum(min(p.numel(), p.untyped_storage().nbytes() // 4) for p in model.parameters())
        if strategy.is_model_parallel():
            held += sum(shard.data.numel() for shard in strategy.training.models[0].engine.masters.values())
        return output, held

    plain = models.tiny_lm(seed=0)
    whole = sum(parameter.numel() for parameter in plain.parameters())
    for output, held in on_ranks(backend, 2, run):
        assert torch.equal(output, plain(torch.arange(6)[None]))
        assert held < 0.6 * whole if backend in ("fsdp", "zero3") else held == whole


class Codebook(nn.Module):
    """Buffers that change without a trace, and a method that reads a parameter itself."""

    def __init__(self):
        super().__init__()
        self.layer, self.projection = nn.Linear(5, 4), nn.Parameter(torch.randn(4, 3))
        self.register_buffer("total", torch.zeros(()))
        self.layer.register_buffer("first", None)

    def encode(self, x):
        return self.layer(x) @ self.projection

    def forward(self, x):
        self.total.data.add_(x.sum())
        self.layer.first = x[0].clone()
        return self.encode(x)


@pytest.mark.default_cases("zero2", "zero3")
@every_backend
def test_hidden_changes_to_buffers_marked_methods_and_a_checkpoint_around_the_model(backend):
    def run(strategy):
        model, optimizer = strategy.prepare(
            build(Codebook)(), lambda m: torch.optim.SGD(m.parameters(), lr=0.0)
        )
        strategy.mark_forward_method(model, "encode")
        x = torch.full((2, 5), 1.0 + strategy.rank())
        strategy.backward(model(x).sum(), model)
        strategy.merge_buffers(model, "coordinator")
        direct = strategy.full_gradient(model.projection)
        strategy.step(optimizer)
        strategy.zero_grad(optimizer)
        assert (float(model.total), model.layer.first.tolist()) == (10, [1] * 5)
        assert "layer.first" in strategy.full_state_dict(model) or strategy.rank() > 0
        strategy.backward(checkpoint(model.encode, x, use_reentrant=False).sum(), model)
        assert torch.equal(strategy.full_gradient(model.projection), direct)

    on_ranks(backend, 2, run, mixed_precision="bf16")
