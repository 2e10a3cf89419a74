"""Ranks that drift apart, and losses that are weighed wrongly, are told."""

import dataclasses
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import lockstep
from tests.support import models
from tests.support.parity import Job, assert_all_match, assert_matches, distance, train
from tests.support.ranks import EVERY_WAY, every_way, on_ranks, running

X = torch.linspace(-1, 1, 10).view(2, 5)


def warnings_of(call, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*args)
    return [str(warning.message) for warning in caught if warning.category is lockstep.LockstepWarning]


def update(s, model, optimizer, **options):
    s.backward(model(X + s.rank()).sum(), model)
    s.step(optimizer, **options)
    s.zero_grad(optimizer)


@every_way("ddp", among=EVERY_WAY[1:])
def test_settings_that_differ_between_ranks_stop_the_update(backend):
    def run(s):
        for rate in (1e-3, torch.tensor(1e-3)):
            model, optimizer = s.prepare(
                models.mlp(), lambda m, rate=rate: torch.optim.Adam(m.parameters(), rate)
            )
            update(s, model, optimizer)
            before = s.full_state_dict(model)
            optimizer.param_groups[0]["lr"] *= 1 + s.rank() / 1000
            with pytest.raises(lockstep.RankMismatchError, match=r"lr of optimizer group 0.*sync_optimizer"):
                update(s, model, optimizer)
            s.sync_optimizer(optimizer)
            with pytest.raises(lockstep.RankMismatchError, match="max_grad_norm"):
                s.step(optimizer, max_grad_norm=1 + s.rank())
            after = s.full_state_dict(model)
            assert s.rank() or distance(before, after) == 0
            assert not s.step(optimizer).skipped

    on_ranks(backend, 2, run)


@every_way("ddp", among=EVERY_WAY[1:])
def test_weights_that_one_rank_changes_stop_the_update(backend):
    def run(s):
        model, optimizer = s.prepare(models.mlp(), models.sgd)
        for _ in range(4):
            update(s, model, optimizer)
        with pytest.raises(lockstep.LockstepError, match=r"3\.bias.*strategy\.edit"):  # noqa: PT012
            if s.rank() == 1:
                model[3].bias.detach().zero_()
            s.step(optimizer)

    on_ranks(backend, 2, run)


@every_way("ddp", among=EVERY_WAY[1:])
def test_a_split_that_differs_between_ranks_is_refused(backend):
    data = TensorDataset(torch.arange(100))

    def run(s):
        with pytest.raises(lockstep.RankMismatchError, match=r"random_split\(\.\.\., generator="):
            s.prepare_loader(DataLoader(random_split(data, [80, 20])[0]))
        shared = random_split(data, [80, 20], generator=torch.Generator().manual_seed(0))[0]
        assert warnings_of(s.prepare_loader, DataLoader(shared)) == []

    on_ranks(backend, 2, run, seed=0)


def tiny_t5():
    import transformers

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 20, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    config = transformers.T5Config(vocab_size=models.VOCABULARY, decoder_start_token_id=0, **sizes)
    with models.seeded(0):
        return transformers.T5ForConditionalGeneration(config)


@pytest.mark.parametrize("weight", [None, lockstep.count_tokens])
def test_an_encoder_decoder_s_own_loss_counts_all_its_labels_whatever_is_asked(weight):
    job = Job(build=tiny_t5, weight=weight, epochs=1)
    run = on_ranks("ddp", 2, train, job, global_batch_size=12)[0]
    assert_matches(run, dataclasses.replace(job, weight=lockstep.count_labels))


def test_a_loss_that_hides_its_divisor_warns_once_where_labels_are_ignored():
    def masked_mean(model, batch):
        losses = nn.functional.cross_entropy(model(batch["input_ids"]).mT, batch["labels"], reduction="none")
        return losses.sum() / (batch["labels"] >= 0).sum()

    with running("local") as s:
        (message,) = warnings_of(train, s, Job(loss=masked_mean, weight=None))
    assert "weight=lockstep.count_tokens" in message


@every_way("ddp")
def test_count_labels_gives_an_encoder_decoder_the_mean_over_the_whole_batch(backend):
    job = Job(build=tiny_t5, weight=lockstep.count_labels, epochs=1, max_grad_norm=1.0)
    assert_all_match({"t5": job}, backend)
    assert lockstep.count_labels(torch.utils.data.default_collate(job.rows[:3])) == sum(
        int((row["labels"] >= 0).sum()) for row in job.rows[:3]
    )
