"""How rows are shared out, and which batches are refused."""

import itertools

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import default_collate

import lockstep
from lockstep.data import balance
from tests.support import models
from tests.support.less_work import job, ragged
from tests.support.parity import assert_all_match, assert_matches, train
from tests.support.ranks import on_ranks


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.integers(1, 90), min_size=1, max_size=40),
    st.integers(1, 5),
    st.integers(1, 200),
    st.booleans(),
)
def test_each_row_goes_to_one_micro_batch_within_the_limit(lengths, ranks, limit, pads):
    levelled = balance.balance_loads(lengths, ranks, limit, overhead=8, pads=pads)
    packed = balance.balance_loads(lengths, ranks, limit, overhead=8, extras=lengths, is_padding_free=True)
    for plan, positions in [
        (levelled, lambda x: len(x) * max(x)),
        (packed, lambda x: len(x) * max(x)),
    ]:
        groups = list(itertools.chain(*plan))
        assert len(plan) == ranks
        assert sorted(itertools.chain(*groups)) == list(range(len(lengths)))
        assert all(len(group) == 1 or positions([lengths[row] for row in group]) <= limit for group in groups)
    assert pads or all(len({lengths[row] for row in group}) == 1 for group in itertools.chain(*levelled))


def test_the_busiest_rank_does_little_more_than_its_share():
    lengths = (
        torch.empty(256).log_normal_(4.4, 0.8, generator=torch.Generator().manual_seed(0)).int().tolist()
    )
    plan = balance.balance_loads(lengths, 4, 1024, overhead=64)
    busiest = max(sum(len(group) * max(lengths[row] for row in group) for group in groups) for groups in plan)
    assert busiest <= 1.15 * sum(lengths) / 4


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.integers(0, 1000), min_size=1, max_size=70))
def test_peers_agree_on_their_group_and_are_few(loads):
    groups = [balance.peer_group(np.array(loads), rank).tolist() for rank in range(len(loads))]
    for rank, group in enumerate(groups):
        assert rank in group
        assert len(group) <= balance.PEERS
        assert all(groups[peer] == group for peer in group)


@pytest.mark.default_cases("fsdp-3")
@pytest.mark.parametrize(("backend", "size"), [("fsdp", 3), ("zero3-tight", 5)])
def test_several_groups_of_peers_make_the_update_of_one(backend, size, monkeypatch):
    monkeypatch.setattr(balance, "PEERS", 2)
    assert_all_match({"regrouped": job(max_tokens=20)}, backend, size)


def test_with_a_fused_loss_the_ranks_get_equally_many_labels_too():
    def run(strategy):
        strategy.prepare(models.tiny_llama(), models.sgd)
        ids = torch.ones(4, 24, dtype=torch.int64)
        # Dealt by length alone, both rows with labels would go to one rank.
        labels = ids * torch.tensor([[1], [-100], [1], [-100]])
        batch = {"input_ids": ids, "attention_mask": ids, "labels": labels}
        (window,) = strategy.accumulate(
            [] if strategy.rank() else [batch], lockstep.count_tokens, max_tokens=24
        )
        return sum(map(lockstep.count_tokens, window))

    assert on_ranks("fsdp", 2, run, fused_loss=True) == [23, 23]


def test_a_rank_with_no_data_gets_its_share_with_each_rows_text():
    def run(strategy):
        named = [row | {"name": f"row {number}"} for number, row in enumerate(ragged(12))]
        batches = [] if strategy.rank() else [default_collate(named)]
        (window,) = strategy.accumulate(batches, lockstep.count_tokens, max_tokens=30)
        for batch in window:
            with pytest.raises(lockstep.ConfigError, match="max_tokens"):
                strategy.gather_for_loss(batch["input_ids"].float())
        return [(b["name"], b["input_ids"].numel()) for b in window if not strategy.is_filler()]

    first, second = on_ranks("ddp", 2, run)
    assert sorted(name for names, _ in first + second for name in names) == sorted(
        f"row {n}" for n in range(12)
    )
    assert abs(sum(size for _, size in first) - sum(size for _, size in second)) <= 10


def test_what_cannot_be_regrouped_raises_on_every_rank():
    good = default_collate(ragged(2))
    cases = {
        "attention_mask": ({"input_ids": good["input_ids"], "labels": good["labels"]}, lockstep.count_tokens),
        "'pixel_values'": (good | {"pixel_values": torch.ones(3, 24)}, lockstep.count_tokens),
        "the padding has labels": (good | {"labels": good["input_ids"]}, lockstep.count_tokens),
        "predicted from left padding": (default_collate(ragged(2, "left", 0)), lockstep.count_tokens),
        "different fields": (good | {"source": torch.ones(2)}, lockstep.count_tokens),
        "not the sum of its rows": (good, lambda batch: batch["input_ids"].numel()),
    }

    def run(strategy):
        strategy.prepare(models.tiny_lm(), models.sgd)
        for message, (batch, weight) in cases.items():
            with pytest.raises(lockstep.ConfigError, match=message):
                next(strategy.accumulate([batch if strategy.rank() else good], weight, max_tokens=30))
        with pytest.raises(lockstep.ConfigError, match="max_tokens"):
            strategy.accumulate([good], max_tokens=0)

    on_ranks("ddp", 2, run)


def test_a_frozen_model_that_takes_other_batches_is_no_obstacle():
    def run(strategy):
        small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.CLIPConfig(text_config=small, vision_config=small | {"image_size": 32})
        strategy.prepare_eval(transformers.CLIPModel(config))
        return train(strategy, task)

    task = job(max_tokens=20)
    assert_matches(on_ranks("fsdp", 2, run, global_batch_size=12)[0], task)
