"""On a GPU, watching a run reads events later, and adds no wait."""

import time

import pytest
import torch

from tests.support import models
from tests.support.gpu_activity import counting_waits
from tests.support.gpu_ranks import on_gpus
from tests.support.monitoring import Recording, Watched, llama_flops, padded_rows

LENGTHS = [12, 5]


class Masked(torch.nn.Module):
    """Unlike a transformers model, it never reads a mask that only the device has."""

    def __init__(self):
        super().__init__()
        self.lm = models.tiny_lm()

    def forward(self, input_ids, attention_mask, labels):
        return self.lm(input_ids * attention_mask, labels)


def watch(strategy):
    model, optimizer = strategy.prepare(Masked(), models.sgd)
    model.lm.blocks[1].register_forward_hook(lambda *_: time.sleep(0.1 * strategy.rank()))
    batch = {
        name: each.cuda() for name, each in torch.utils.data.default_collate(padded_rows(LENGTHS)).items()
    }
    counts = []
    updates = strategy.progress(range(12))
    for _ in range(12):
        with counting_waits() as waits:
            next(updates)
            strategy.backward(model(**batch), model)
            strategy.step(optimizer)
            strategy.zero_grad(optimizer)
        counts.append(waits.count)
    assert strategy.norms(model)["lm.temperature"] == (pytest.approx(model.lm.temperature.item()), None)
    return counts[1:], strategy.stats(), torch.cuda.max_memory_allocated()


@pytest.mark.default_cases("fsdp-tight")
@pytest.mark.parametrize("backend", ["ddp", "fsdp-tight", "zero2", "zero3-tight"])
def test_with_the_bar_and_a_tracker_an_update_still_waits_once_and_a_slow_rank_is_named(backend):
    found = on_gpus(backend, 2, watch, log_with=Recording(), peak_flops=1e12, process_group_backend="nccl")
    for waits, stats, _ in found:
        assert waits == [1] * 11
        assert stats.flops_per_update == pytest.approx(2 * sum(LENGTHS) * 6 * (3 * 2 * 7 * 11 + 7 * 23))
        assert (stats.slow_ranks, max(stats.shares, key=stats.shares.get)) == ((1,), "forward")
        assert stats.peak_memory == max(memory for *_, memory in found)


@pytest.mark.full
def test_a_llama_on_the_device_has_the_operations_of_the_usual_formula():
    def run(strategy):
        job = Watched(strategy, padded_rows(LENGTHS * 2))
        job.epoch()
        return strategy.stats().flops_per_update

    found = on_gpus("fsdp", 2, run, mixed_precision="bf16")
    assert found == [pytest.approx(2 * llama_flops(LENGTHS), rel=1e-3)] * 2
