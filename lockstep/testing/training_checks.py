"""Checks that a strategy computes what plain PyTorch does."""

import math

import torch
from torch import nn
from torch.utils.data import default_collate

from lockstep.testing import job
from lockstep.testing.expectations import Subject, expect_close, expect_equal, expect_weights


def preparation(subject: Subject) -> None:
    """Trained and frozen models start from the coordinator's weights and buffers."""
    with subject.create() as strategy:
        model = job.build_model(seed=strategy.rank())
        given = job.build_optimizer(model)
        model, optimizer = strategy.prepare(model, given)
        expect_equal("The optimizer being the given one", optimizer is given, True)
        frozen = strategy.prepare_eval(job.build_model(seed=strategy.rank()))
        expect_equal("prepare_eval(model).training", frozen.training, False)
        tokens = default_collate(job.build_rows(3))[0]
        with torch.no_grad():
            for name, each in {"prepare": model, "prepare_eval": frozen}.items():
                found = each(strategy.to_device(tokens))
                expect_close(f"The output after {name}", found, job.build_model()(tokens))


def updates(subject: Subject) -> None:
    """Weights, losses and norms match, with unequal batches and a short last window, clipped or not."""
    for limit in (math.inf, 0.3):
        plain = job.PlainRun(job.in_groups(job.build_rows(), job.GLOBAL_BATCH_SIZE) * 2, limit)
        with subject.create(global_batch_size=job.GLOBAL_BATCH_SIZE) as strategy:
            with strategy.init_context():
                model = job.build_model()
            model, optimizer = strategy.prepare(model, job.build_optimizer)
            loader = job.prepare_loader(strategy)
            results = [
                job.update(strategy, model, optimizer, window, max_grad_norm=limit)
                for _ in range(2)
                for window in strategy.accumulate(loader, weight=job.count_labels)
            ]
            expect_close("Each update's grad_norm", [result.grad_norm for result in results], plain.norms)
            expect_close("Each update's loss", [result.loss for result in results], plain.losses)
            expect_weights("the trained weights", strategy, model, plain.weights)


def streams(subject: Subject) -> None:
    """Ranks with streams of their own, of unequal lengths, train on every row once."""
    with subject.create() as strategy:
        size = strategy.data_parallel_size()
        # The first rank has the longest stream, and the last a single batch.
        batches = iter(job.in_groups(job.build_rows(size * (size + 1)), 2))
        everyone = [[next(batches) for _ in range(size - rank)] for rank in range(size)]
        rounds = [[row for own in everyone if turn < len(own) for row in own[turn]] for turn in range(size)]
        model, optimizer = strategy.prepare(job.build_model(), job.build_optimizer)
        stream = map(default_collate, everyone[strategy.data_parallel_rank()])
        for window in strategy.accumulate(stream, weight=job.count_labels):
            job.update(strategy, model, optimizer, window)
        expect_weights("the trained weights", strategy, model, job.PlainRun(rounds).weights)


def framework_loop(subject: Subject) -> None:
    """A framework that builds from a config, and divides and clips by itself, gets the same update."""
    with subject.create() as strategy:
        rank, size = strategy.data_parallel_rank(), strategy.data_parallel_size()
        rows = [(tokens, labels.clamp(min=0)) for tokens, labels in job.build_rows(4 * size)]
        trainer = {"optimizer": {"type": "sgd", "momentum": 0.9, "weight_decay": 0.01}}
        model, optimizer = strategy.prepare(job.build_model(), trainer, 0.1)
        strategy.sync_model(model)
        strategy.sync_optimizer(optimizer)
        norms = []
        for turn, row in enumerate(rows[rank::size]):
            with strategy.prepare_model_update(model, should_step=turn % 2 == 1):
                loss = job.loss_of(model, strategy.to_device(default_collate([row]))) / 2
            strategy.backward(loss, model, share=1)
            if turn % 2:
                strategy.wait_optimizer_synced(optimizer)
                with strategy.prepare_optimizer_update(optimizer):
                    if strategy.allow_clip_gradients():
                        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 0.3)))
                        strategy.step(optimizer)
                    else:
                        norms.append(strategy.step(optimizer, max_grad_norm=0.3).grad_norm)
                strategy.zero_grad(optimizer)
        plain = job.PlainRun(job.in_groups(rows, 2 * size), 0.3)
        expect_close("Each update's gradient norm", norms, plain.norms)
        expect_weights("the trained weights", strategy, model, plain.weights)


def skipping(subject: Subject) -> None:
    """A gradient that is not finite on one rank skips the update on all."""
    with subject.create() as strategy:
        model, optimizer = strategy.prepare(job.build_model(), job.build_optimizer)
        loss = job.loss_of(model, strategy.to_device(default_collate(job.build_rows(2))))
        strategy.backward(loss * (math.nan if strategy.rank() == strategy.size() - 1 else 1), model)
        expect_equal("StepResult.skipped", bool(strategy.step(optimizer).skipped), True)
        expect_weights("the weights", strategy, model, dict(job.build_model().state_dict()))


def master_weights(subject: Subject) -> None:
    """Under bf16, an update too small for that type still reaches the fp32 master weights."""
    with subject.create(mixed_precision="bf16") as strategy:
        model = nn.Linear(8, 8, bias=False)
        nn.init.ones_(model.weight)
        model, optimizer = strategy.prepare(model, torch.optim.SGD(model.parameters(), lr=2**-12))
        strategy.backward(model(torch.ones(1, 8, device=strategy.device)).sum(), model)
        strategy.step(optimizer)
        expect_weights("the master weights", strategy, model, {"weight": torch.full((8, 8), 1 - 2**-12)})


def evaluation(subject: Subject) -> None:
    """Gathered rows, means and metrics count each sample once, where some ranks get filler."""
    from torchmetrics import SumMetric

    tokens = default_collate(job.build_rows())[0]
    with subject.create() as strategy, torch.no_grad():
        model = strategy.prepare_eval(job.build_model())
        metric = strategy.prepare_metric(SumMetric().to(strategy.device))
        outputs = []
        for batch, _ in job.prepare_loader(strategy):
            outputs.append(strategy.gather_for_metrics(model(batch)))
            metric.update(batch.sum().float())
            rows = strategy.gather_for_metrics(batch).float()
            expect_close("mean", strategy.mean(batch.float().mean(), len(batch)), rows.mean())
        expect_close("The gathered output", torch.cat(outputs), job.build_model()(tokens))
        expect_close("A prepared metric", metric.compute(), tokens.sum())
