"""`lockstep.sequence` in a model of one's own."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lockstep import ConfigError, RankMismatchError, sequence
from tests.support import models
from tests.support import sequence as jobs
from tests.support.parity import assert_matches, distance, train


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.into, self.out = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        query, key, value = self.into(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return x + self.out(self.attend(query, key, value, is_causal=True).transpose(1, 2).flatten(2))


class Decoder(nn.Module):
    supports_sequence_parallel = True

    def __init__(self, attend):
        super().__init__()
        with models.seeded(0):
            self.tokens, self.places = nn.Embedding(models.VOCABULARY, 8), nn.Embedding(9, 8)
            self.blocks = nn.Sequential(Attention(attend), Attention(attend))
            self.head = nn.Linear(8, models.VOCABULARY)

    def forward(self, input_ids, position_ids):
        return self.head(self.blocks(self.tokens(input_ids) + self.places(position_ids)))


def plain_loss(model, batch):
    logits = model(batch["input_ids"], torch.arange(9))
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


def shared_loss(model, batch):
    logits = model(batch["input_ids"], sequence.position_ids(batch))
    return sequence.cross_entropy(logits, sequence.shift_labels(batch))


@pytest.mark.also_freed
@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("ddp", {}),
        ("ddp", {"sharing": 1}),
        ("fsdp", {"activation_checkpointing": True}),
        pytest.param("zero3", {"activation_checkpointing": True}, marks=pytest.mark.full),
        pytest.param("ddp", {"compile": True, "timeout": 500}, marks=pytest.mark.full),
    ],
)
def test_a_model_of_one_s_own_matches_plain_pytorch(backend, options):
    rows = models.token_rows(8)
    shared = jobs.job(build=lambda: Decoder(sequence.attention), loss=shared_loss, rows=rows)
    plain = jobs.job(build=lambda: Decoder(F.scaled_dot_product_attention), loss=plain_loss, rows=rows)

    def run(strategy):
        with torch.compiler.set_stance(force_backend="aot_eager"):
            return train(strategy, shared)

    assert_matches(jobs.on_shared(backend, 2, run, **options)[0], plain)


@pytest.mark.parametrize("size", [1, 3])
def test_attention_equals_sdpa_with_masks_and_grouped_heads(size):
    with models.seeded(0):
        tensors = [torch.randn(2, heads, 7, 4, requires_grad=True) for heads in (6, 2, 2)]
        masks = [None, torch.randn(2, 6, 7, 7), (torch.arange(7) < 5).view(1, 1, 1, 7)]

    def check(_):
        for mask in masks:
            expected = F.scaled_dot_product_attention(*tensors, mask, scale=0.3, enable_gqa=True)
            slices = [sequence.split(tensor, dim=2) for tensor in tensors]
            found = sequence.gather(sequence.attention(*slices, mask, scale=0.3), dim=-2)
            assert distance(found.detach(), expected.detach()) < 1e-5
            mine, theirs = (torch.autograd.grad(out.square().sum(), tensors) for out in (found, expected))
            for gradient, exact in zip(mine, theirs, strict=True):
                assert distance(sequence.total(gradient) / size, exact) < 1e-5

    jobs.on_shared("ddp", size, check, sharing=size)


def test_wrong_shapes_are_refused_and_a_slice_is_not_cut_again():
    def check(strategy):
        ids = sequence.split(torch.arange(5)[None])
        assert sequence.split(ids).tolist() == [[[0, 1, 2]], [[3, 4]]][strategy.rank()]
        x = torch.ones(1, 2, 3, 4)
        for call, cause in [
            (lambda: sequence.attention(x, x, x, torch.ones(3, 3)), "whole sequence has 6"),
            (lambda: sequence.attention(x[0], x[0], x[0]), "batch, heads, slice, width"),
            (lambda: sequence.attention(x[:, :1], x[:, :1], x[:, :1]), "1 attention heads"),
            (lambda: sequence.position_ids({"input_ids": torch.ones(1, 4)}), "not cut"),
            (lambda: sequence.split(torch.ones(1, 1)), "Pad it"),
            (lambda: sequence.cross_entropy(x[0], ids), "one target for each position"),
        ]:
            with pytest.raises(ConfigError, match=cause):
                call()
        with pytest.raises(RankMismatchError, match="different sizes"):
            sequence.total(ids)
        with pytest.raises(RankMismatchError, match="different calls"):
            [sequence.total, sequence.gather][strategy.rank()](x)

    jobs.on_shared("ddp", 2, check)
