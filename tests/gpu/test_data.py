"""Loaders, evaluation and collectives on CUDA."""

import types

import pytest
import torch
import torchmetrics as tm
from torch.utils.data import DataLoader, default_collate

import lockstep
from tests.gpu.layouts import every_layout
from tests.support import models
from tests.support.gpu_activity import HostCopies
from tests.support.gpu_ranks import on_gpus
from tests.support.parity import distance

ROWS = models.token_rows(5, seed=2)


@pytest.mark.default_cases("ddp-2", "fsdp-tight-2", "zero2-1", "zero3-2")
@every_layout
def test_uneven_evaluation_gives_the_values_of_one_process(backend, size):
    def run(strategy):
        trained, _ = strategy.prepare(models.tiny_lm(), models.sgd)
        frozen = strategy.prepare_eval(models.tiny_lm())
        loss = strategy.prepare_metric(tm.MeanMetric().to(strategy.device))
        logits, sums = [], []
        with torch.no_grad():
            for batch in strategy.prepare_loader(DataLoader(ROWS, batch_size=2, pin_memory=True)):
                assert {value.device for value in batch.values()} == {strategy.device}
                loss.update(trained(**batch), lockstep.count_tokens(batch))
                logits.append(strategy.gather_for_metrics(frozen(batch["input_ids"])))
                ids = batch["input_ids"].float()
                sums.append(strategy.mean(ids.mean(), weight=len(ids)) * len(logits[-1]))
        results = loss.compute(), torch.cat(logits), sum(sums) / len(ROWS)
        assert {result.device for result in results} == {strategy.device}
        return [result.cpu() for result in results]

    model, whole = models.tiny_lm().requires_grad_(False), default_collate(ROWS)
    expected = model(**whole), model(whole["input_ids"]), whole["input_ids"].float().mean()
    for results in on_gpus(backend, size, run):
        assert max(map(distance, results, expected)) < 1e-5


@pytest.mark.parametrize("size", [1, 2])
def test_a_shuffled_loader_with_workers_deals_each_row_once_and_draws_no_random_number(size):
    def run(strategy):
        loader = DataLoader(torch.arange(11), batch_size=2, shuffle=True, num_workers=1, pin_memory=True)
        before = torch.cuda.get_rng_state()
        rows = [strategy.gather_for_metrics(batch) for batch in strategy.prepare_loader(loader)]
        assert torch.equal(torch.cuda.get_rng_state(), before)
        return torch.cat(rows).tolist(), torch.rand((), device=strategy.device).item()

    orders, draws = zip(*on_gpus("ddp", size, run, seed=0), strict=True)
    assert sorted(orders[0]) == list(range(11)) != orders[0] == orders[-1]
    assert len(set(draws)) == size


@pytest.mark.parametrize("transport", ["nccl", "gloo"])
def test_collectives_take_tensors_on_the_device_and_on_the_host(transport):
    def run(strategy):
        rank = strategy.rank()
        for device in (strategy.device, torch.device("cpu")):
            x = torch.tensor([rank + 1, 5], device=device)
            results = [
                *(strategy.allreduce(x, op) for op in ("sum", "mean", "min", "max")),
                *(strategy.allreduce(x.to(dtype)) for dtype in (torch.bfloat16, torch.int16)),
                strategy.allreduce(x > 1, "min"),
                strategy.broadcast(x.clone(), src=1),
                torch.cat(strategy.allgather(x[: rank + 1].bfloat16())),
            ]
            assert {result.device for result in results} == {device}
            sums = [[3, 10], [1.5, 5], [1, 5], [2, 5], [3, 10], [3, 10], [False, True]]
            assert [result.tolist() for result in results] == [*sums, [2, 5], [1, 2, 5]]

    on_gpus("ddp", 2, run, process_group_backend=transport)


def test_a_pickled_tensor_arrives_on_the_receivers_gpu():
    def run(strategy):
        rank, device = strategy.rank(), strategy.device
        x = torch.full((4,), float(rank), device=device)
        layer = torch.nn.Linear(1, 1, device=device)
        value = types.SimpleNamespace(x=x, view=x[2:], layer=layer, empty=x[:0].clone(), host=x.cpu())
        received = [
            *strategy.allgather_object(value),
            strategy.broadcast_object(value),
            *strategy._communicator.alltoall_object([value] * 2),
        ]
        for each, sender in zip(received, [0, 1, 0, 0, 1], strict=True):
            assert {t.device for t in (each.x, each.view, each.layer.weight, each.empty)} == {device}
            assert (each.host.device.type, each.view.tolist()) == ("cpu", [sender] * 2)
            assert each.layer.weight.requires_grad

    on_gpus("ddp", 2, run)


@pytest.mark.parametrize("options", [{}, {"tensor_parallel_size": 2}], ids=["data", "shared batch"])
def test_large_results_are_gathered_without_leaving_the_device(options):
    # The last round has a large batch and a small one, or filler.
    wide = torch.randn(7, 6001, generator=torch.Generator().manual_seed(0))

    def run(strategy):
        joined = strategy.prepare_metric(tm.CatMetric())
        parts = []
        for batch_size in (4, 3):
            for rows in strategy.prepare_loader(DataLoader(wide, batch_size=batch_size)):
                with HostCopies() as seen:
                    parts.append(strategy.gather_for_metrics({"signs": rows > 0, "rows": rows.T.double().T}))
                assert len(rows) < 3 or not [c for c in seen.copies if not c.is_upload and c.elements > 100]
                joined.update(rows)
        with HostCopies() as seen:
            total = joined.compute()
        assert total.shape == (14, 6001)
        assert all(copy.elements < 100 for copy in seen.copies)
        assert {value.device for part in parts for value in part.values()} == {strategy.device}
        return [torch.cat([part[key] for part in parts]).cpu() for key in ("signs", "rows")]

    for signs, rows in on_gpus("ddp", 2, run, process_group_backend="nccl", **options):
        assert signs.equal(wide.repeat(2, 1) > 0)
        assert rows.equal(wide.repeat(2, 1).double())


@pytest.mark.default_cases("local-1", "fsdp-2", "zero1-2", "zero3-tight-2")
@every_layout
def test_statistics_are_those_of_the_last_rank_s_batch_and_generate_takes_different_prompts(backend, size):
    prompts = [torch.arange(1, 4)[None], torch.arange(2, 8)[None]]

    def run(strategy):
        rank, device = strategy.rank(), strategy.device
        norm, optimizer = strategy.prepare(torch.nn.BatchNorm1d(1, momentum=1.0), models.sgd)
        strategy.backward(norm(torch.tensor([[1.0], [3.0]], device=device) + rank).sum(), norm)
        strategy.step(optimizer)
        model = strategy.prepare_eval(models.tiny_llama())
        generated = model.generate(prompts[rank].to(device), max_new_tokens=2 + rank, do_sample=False)
        return norm.running_mean.item(), generated.tolist()

    plain = models.tiny_llama().eval()
    for rank, (mean, generated) in enumerate(on_gpus(backend, size, run)):
        assert mean == pytest.approx(1.0 + size)
        assert generated == plain.generate(prompts[rank], max_new_tokens=2 + rank, do_sample=False).tolist()
