"""Ragged data gives the updates of plain PyTorch."""

import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

import lockstep
from tests.support import models
from tests.support.data import train_on
from tests.support.parity import Job, assert_matches, regression_job, train
from tests.support.ranks import DISTRIBUTED, every_backend, on_ranks, running


def unlabelled(rows, indices):
    for index in indices:
        rows[index]["labels"] = torch.full_like(rows[index]["labels"], -100)
    return rows


RAGGED = {
    "unequal token counts and a short last window": Job(rows=models.token_rows(15)),
    "a short last batch, weighted by samples": regression_job(rows=models.regression_rows(17)),
    "fewer samples than ranks": Job(rows=models.token_rows(1)),
    "a batch with no labelled token": Job(rows=unlabelled(models.token_rows(12), [2, 3])),
    "a rank with no labelled token": Job(rows=unlabelled(models.token_rows(4), [0, 1])),
    "a last window with no labelled token": Job(rows=unlabelled(models.token_rows(14), [12, 13])),
}


@pytest.mark.default_cases("ddp-2", "fsdp-2", "zero2-2")
@pytest.mark.parametrize("size", [2, 3])
@every_backend
def test_ragged_data_gives_the_updates_of_plain_pytorch(backend, size):
    def train_all(strategy):
        return [train(strategy, job) for job in RAGGED.values()]

    runs = on_ranks(backend, size, train_all, global_batch_size=12)[0]
    for run, job in zip(runs, RAGGED.values(), strict=True):
        assert_matches(run, job)


def random_cases(backend, size, count):
    draw = random.Random(f"{backend} {size}")
    for _ in range(count):
        batch_size, accumulation = draw.randint(1, 4), draw.randint(1, 3)
        if draw.random() < 0.5:
            window, options = accumulation * size, {"gradient_accumulation_steps": accumulation}
        else:
            window = draw.randint(1, accumulation * size)
            options = {"global_batch_size": window * batch_size}
        rows = models.token_rows(draw.randint(1, 2 * window * batch_size + 2), seed=draw.randrange(1000))
        yield Job(rows=rows, batch_size=batch_size, global_batch_size=window * batch_size), options


QUICK = [("local", 1), ("ddp", 4), ("fsdp", 3), ("zero1", 2), ("zero2", 3), ("zero3", 2)]
EVERY = [(backend, size, 8) for backend in DISTRIBUTED for size in (1, 2, 3, 4)]


@pytest.mark.default_cases("local-1-4", "ddp-4-4", "zero1-2-4", "zero3-2-4")
@pytest.mark.also_freed
@pytest.mark.parametrize(("backend", "size", "count"), [*[(*layout, 4) for layout in QUICK], *EVERY])
def test_any_dataset_size_batch_size_accumulation_and_world_size_matches(backend, size, count):
    cases = list(random_cases(backend, size, count))

    def train_all():
        runs = []
        for job, options in cases:
            with running(backend, **options) as strategy:
                runs.append(train(strategy, job))
        return runs

    for run, (job, _) in zip(lockstep.launch(train_all, size)[0], cases, strict=True):
        assert_matches(run, job)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.also_freed
@pytest.mark.parametrize(
    "backend", [pytest.param(b, marks=pytest.mark.full if "zero" in b else []) for b in DISTRIBUTED]
)
def test_streams_of_unequal_length_and_wrapped_loaders_match(backend):
    rows = models.token_rows(14)
    batches = [default_collate(rows[start : start + 2]) for start in range(0, 14, 2)]

    def train_all(strategy):
        def dealt(dataset, **how):
            return strategy.prepare_loader(DataLoader(dataset, batch_size=2), **how)

        own = [[0, 2, 4, 5], [1, 3]][strategy.rank()]
        sources = [
            (batches[index] for index in own),
            dealt(Stream([row for index in own for row in rows[2 * index :][:2]]), sharded=True),
            batches[:2] if strategy.rank() else [],
            dealt(Stream(rows), sharded=False),
            (batch for batch in dealt(rows)),
            itertools.islice(dealt(Stream(rows), sharded=False), 100),
        ]
        return [train_on(strategy, Job(), source) for source in sources]

    runs = on_ranks(backend, 2, train_all, gradient_accumulation_steps=2)[0]
    for run, count in zip(runs, [12, 12, 4, 14, 14, 14], strict=True):
        assert_matches(run, Job(rows=rows[:count], global_batch_size=8, epochs=1))


def test_a_window_without_weight_is_skipped_on_all_ranks():
    def step_once(strategy):
        model, optimizer = strategy.prepare(models.tiny_lm(), models.sgd)
        loader = strategy.prepare_loader(DataLoader(unlabelled(models.token_rows(3), range(3))))
        for batch in next(strategy.accumulate(loader, weight=lockstep.count_tokens, steps=2)):
            strategy.backward(model(**batch), model)
        return strategy.step(optimizer).skipped

    assert on_ranks("ddp", 2, step_once) == [True, True]
