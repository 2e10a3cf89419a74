"""Unusual but legal modules, and things done to a model after `prepare`."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from tests.support import models
from tests.support.parity import (
    Job,
    assert_all_match,
    assert_matches,
    distance,
    regression_job,
    train,
    train_plain,
)
from tests.support.ranks import every_way, on_ranks
from tests.support.unusual_models import build


def spectrally_normed(wrap):
    with models.seeded(0):
        model = models.mlp()
        for layer in (model[0], model[1].up):
            wrap(layer)
        return model


@every_way("fsdp-tight")
def test_spectral_norm_matches_in_fp32_and_follows_it_in_bf16(backend):
    # A power iteration runs once for each call, so each rank gets the one batch that plain PyTorch does.
    batch = torch.utils.data.default_collate(models.regression_rows(4))
    wrappers = [nn.utils.spectral_norm, parametrizations.spectral_norm]

    def run(s):
        states = []
        for wrap in wrappers:
            model, optimizer = s.prepare(spectrally_normed(wrap), models.sgd)
            for _ in range(3):
                s.backward(models.regression_loss(model, batch), model)
                s.step(optimizer)
                s.zero_grad(optimizer)
            states.append(s.full_state_dict(model))
        return states

    exact, rounded = (on_ranks(backend, 2, run, mixed_precision=precision)[0] for precision in ("no", "bf16"))
    for index, wrap in enumerate(wrappers):
        model = spectrally_normed(wrap)
        optimizer = models.sgd(model)
        for _ in range(3):
            models.regression_loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        moved = distance(spectrally_normed(wrap)[3].state_dict(), model[3].state_dict())
        assert distance(exact[index], model.state_dict()) < 1e-5
        assert distance(rounded[index], model.state_dict()) < moved / 10


class Convolutions(nn.Sequential):
    def __init__(self):
        blocks = [nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.Tanh()) for _ in range(2)]
        super().__init__(nn.Conv2d(5, 3, 3, padding=1), *blocks)

    def forward(self, x):
        self.seen = []
        image = x[..., None, None] * torch.linspace(0, 1, 9, device=x.device).view(3, 3)
        for layer in self:
            image = layer(image.contiguous())
            self.seen.append(image.is_contiguous(memory_format=torch.channels_last))
        return image.mean((2, 3))


@every_way("zero2", "fsdp-tight")
@pytest.mark.parametrize("precision", ["no", pytest.param("bf16", marks=pytest.mark.full)])
def test_channels_last_is_kept_whether_it_is_set_before_or_after_prepare(backend, precision):
    def convert(model, *_):
        return model.to(memory_format=torch.channels_last)

    def checked_loss(model, batch):
        loss = models.regression_loss(model, batch)
        assert model.seen == [True] * 3
        return loss

    before = regression_job(build=lambda: convert(build(Convolutions)()), loss=checked_loss, epochs=1)
    after = regression_job(build=build(Convolutions), loss=lambda m, b: checked_loss(convert(m), b), epochs=1)
    if precision == "no":
        assert_all_match({"before": before, "after": after}, backend)
    else:
        runs = on_ranks(backend, 2, lambda s: [train(s, before), train(s, after)], mixed_precision=precision)[
            0
        ]
        assert distance(runs[0].weights, runs[1].weights) < 1e-6


@every_way("fsdp-tight")
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_a_model_may_be_compiled_after_prepare(backend, compiler):
    job = Job(epochs=1, rows=models.token_rows(24))

    def run(strategy):
        graphs, compiled = [], {}

        def counting(graph, inputs):
            graphs.append(graph)
            return torch._dynamo.lookup_backend(compiler)(graph, inputs)

        def loss(model, batch):
            return job.loss(compiled.setdefault(model, torch.compile(model, backend=counting)), batch)

        trained = train(strategy, dataclasses.replace(job, loss=loss))
        return trained, sum("tanh" in graph.code for graph in graphs)

    trained, graphs_with_a_block = on_ranks(backend, 2, run, global_batch_size=12)[0]
    assert_matches(trained, job)
    assert 1 <= graphs_with_a_block <= 4


class Halves(models.TinyLM):
    def forward_features(self, input_ids):
        return self.blocks[1](self.blocks[0](self.embed(input_ids) * self.temperature))


@every_way("zero3-tight")
def test_a_method_named_like_timms_forward_features_needs_no_marking(backend):
    job = Job(
        build=build(Halves), loss=lambda m, b: m.forward_features(b["input_ids"]).square().mean(), epochs=1
    )
    assert_all_match({"forward_features": dataclasses.replace(job, weight=None)}, backend)


def four_bit_with_an_adapter():
    import bitsandbytes

    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = bitsandbytes.nn.Linear4bit(
                64, 64, bias=False, quant_type="nf4", compute_dtype=torch.float32
            )
            self.adapter = nn.Sequential(nn.Linear(64, 2), nn.Linear(2, 64))

        def forward(self, x):
            return torch.tanh(self.base(x) + self.adapter(x))

    with models.seeded(0):
        return nn.Sequential(nn.Linear(5, 64), Adapted(), Adapted(), nn.Linear(64, 3)).to("cpu")


@every_way("fsdp-tight")
def test_evaluating_a_4_bit_model_leaves_its_training_as_it_was(backend):
    pytest.importorskip("bitsandbytes")

    def evaluate(model, *_):
        with torch.no_grad():
            model.eval()(torch.ones(2, 5))
        model.train()

    job = regression_job(build=four_bit_with_an_adapter, epochs=1)
    trained = on_ranks(
        backend, 2, train, dataclasses.replace(job, after_step=evaluate), global_batch_size=12
    )[0]
    plain = train_plain(job)
    assert distance(trained.losses, plain.losses) < 1e-5
    assert distance(trained.weights, {key: plain.weights[key] for key in trained.weights}) < 1e-5
