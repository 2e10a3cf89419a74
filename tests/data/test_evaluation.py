"""Evaluation on several ranks gives the value of one process."""

import copy
import math

import numpy as np
import pytest
import torch
import torchmetrics as tm
from torch.utils.data import DataLoader, default_collate

import lockstep
from lockstep import ConfigError
from tests.support import models
from tests.support.parity import Job, assert_matches, distance, train_plain
from tests.support.ranks import BACKENDS, on_ranks

SCORES = torch.tensor([0.9, 0.2, 0.7, 0.4, 0.6])
TRUTH = torch.tensor([1, 0, 0, 1, 1])
ROWS = list(zip(SCORES, TRUTH, strict=True))


@pytest.mark.parametrize(("backend", "size"), [("local", 1), ("ddp", 2), ("ddp", 4)])
def test_five_samples_are_gathered_and_averaged_as_five(backend, size):
    def check(strategy):
        gathered, total = [], 0.0
        for batch in strategy.prepare_loader(DataLoader(ROWS, batch_size=2)):
            x = batch[0]
            everything = {
                "batch": batch,
                "pair": (x, x.numpy()),
                "texts": [f"{value:.1f}" for value in x],
                "none": None,
            }
            gathered.append(strategy.gather_for_metrics(everything))
            total += float(strategy.mean(x.mean(), weight=len(x))) * len(gathered[-1]["texts"])
        assert torch.equal(torch.cat([part["batch"][1] for part in gathered]), TRUTH)
        assert torch.equal(torch.cat([part["pair"][0] for part in gathered]), SCORES)
        assert np.array_equal(np.concatenate([part["pair"][1] for part in gathered]), SCORES.numpy())
        assert [text for part in gathered for text in part["texts"]] == ["0.9", "0.2", "0.7", "0.4", "0.6"]
        assert total == pytest.approx(2.8)

    on_ranks(backend, size, check)


def test_ragged_rows_are_listed_or_refused_and_a_weightless_nan_is_left_out():
    def check(strategy):
        rank = strategy.rank()
        rows = strategy.gather_for_metrics([torch.full((length,), rank) for length in (1, 2)])
        assert [row.tolist() for row in rows] == [[0], [0, 0], [1], [1, 1]]
        with pytest.raises(ConfigError, match="Pad"):
            strategy.gather_for_metrics(torch.zeros(1, 2 + rank))
        assert float(strategy.mean([math.nan, 3.0][rank], weight=rank)) == 3.0
        with pytest.raises(ConfigError, match="weights from 0 up"):
            strategy.mean(1.0, weight=-rank)
        with pytest.raises(ConfigError, match="torchmetrics"):
            strategy.prepare_metric(len)

    on_ranks("ddp", 2, check)


METRICS = {
    "sums": tm.classification.BinaryAccuracy,
    "lists": tm.classification.BinaryAUROC,
    "states with a merge of their own": tm.PearsonCorrCoef,
    "ranks": tm.SpearmanCorrCoef,
    "arithmetic on metrics": lambda: tm.MeanAbsoluteError() + tm.MeanSquaredError(),
    "a wrapper": lambda: tm.MinMaxMetric(tm.MeanAbsoluteError()),
    "a collection": lambda: tm.MetricCollection(
        [
            tm.classification.BinaryPrecision(),
            tm.classification.BinaryRecall(),
            tm.classification.BinaryAUROC(),
        ]
    ),
}


def feed(method, name, scores, truth):
    return method(scores, truth if name in ("sums", "lists", "a collection") else truth.float())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("backend", "size"), [("local", 1), ("ddp", 2), ("ddp", 4)])
def test_a_prepared_metric_computes_the_value_of_one_process(backend, size):
    def check(strategy):
        loader = strategy.prepare_loader(DataLoader(ROWS, batch_size=2))
        for name, build in METRICS.items():
            plain = build()
            feed(plain.update, name, SCORES, TRUTH)
            metric = strategy.prepare_metric(strategy.prepare_metric(build()))
            for method in [metric.update] if name == "a wrapper" else [metric.update, metric]:
                for batch in loader:
                    feed(method, name, *batch)
                assert distance(metric.compute(), plain.compute()) < 1e-6, name
                metric.reset()

    on_ranks(backend, size, check)


def test_list_states_keep_their_order_and_may_be_computed_after_each_batch():
    def values(strategy):
        metric = strategy.prepare_metric(tm.CatMetric())
        seen = []
        for batch in strategy.prepare_loader(DataLoader(torch.arange(5.0))):
            metric.update(batch)
            seen.append(metric.compute().tolist())
        return seen, copy.deepcopy(metric)

    for seen, _ in on_ranks("ddp", 2, values):
        assert seen == [[0, 1], [0, 1, 2, 3], [0, 1, 2, 3, 4]]


def test_gather_all_tensors_fn_serves_torchmetrics_where_filler_is_skipped():
    def values(strategy):
        gather = lockstep.DistributedStrategy.gather_all_tensors_fn()
        metrics = [tm.MeanMetric(dist_sync_fn=gather), tm.CatMetric(dist_sync_fn=gather)]
        for batch in strategy.prepare_loader(DataLoader(torch.arange(5.0), batch_size=2)):
            for metric in [] if strategy.is_filler() else metrics:
                metric.update(batch)
        return float(metrics[0].compute()), sorted(metrics[1].compute().tolist())

    assert on_ranks("ddp", 2, values) == [(2.0, [0, 1, 2, 3, 4])] * 2


@pytest.mark.default_cases("ddp", "zero2", "fsdp-tight", "zero3")
@pytest.mark.also_freed
@pytest.mark.parametrize("backend", [*BACKENDS, "fsdp-tight", "zero3-tight"])
def test_uneven_evaluation_between_updates_matches_and_leaves_training_alone(backend):
    job = Job(rows=models.token_rows(12), epochs=2)
    held_out = models.token_rows(5, seed=2)

    def run(strategy):
        model, optimizer = strategy.prepare(job.build(), job.optimizer)
        loader = strategy.prepare_loader(DataLoader(job.rows, batch_size=2))
        evaluation = strategy.prepare_loader(DataLoader(held_out, batch_size=2))
        results = []
        for _ in range(job.epochs):
            for batch in next(strategy.accumulate(loader, weight=job.weight)):
                strategy.backward(model(**batch), model)
            results.append(strategy.step(optimizer))
            strategy.zero_grad(optimizer)
            loss, logits = strategy.prepare_metric(tm.MeanMetric()), []
            with torch.no_grad():
                for batch in evaluation:
                    loss.update(model(**batch), lockstep.count_tokens(batch))
                    logits.append(strategy.gather_for_metrics(model(batch["input_ids"])))
        weights = strategy.full_state_dict(model)
        return weights, results, loss.compute(), torch.cat(logits)

    weights, results, loss, logits = on_ranks(backend, 2, run, global_batch_size=12)[0]
    plain = train_plain(job)
    assert_matches(type(plain)(weights, [r.loss for r in results], [r.grad_norm for r in results]), job)
    model, whole = job.build(), default_collate(held_out)
    model.load_state_dict(plain.weights)
    with torch.no_grad():
        assert distance(loss, model(**whole)) < 1e-5
        assert distance(logits, model(whole["input_ids"])) < 1e-5
