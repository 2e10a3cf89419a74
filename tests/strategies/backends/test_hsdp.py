"""HSDP crosses machines once in an update, however often it reduce-scatters within them."""

import pytest
import torch
from torch import nn

from tests.support import models
from tests.support.parity import Job, assert_all_match, regression_job
from tests.support.ranks import on_ranks
from tests.support.traffic import Traffic

IDS = torch.arange(1, 11).view(2, 5)
BATCH = {"input_ids": IDS, "labels": IDS}


class Sometimes(nn.Module):
    """It skips a block for rows that begin with a negative number."""

    def __init__(self):
        super().__init__()
        self.layers = models.mlp()

    def forward(self, x):
        first, always, sometimes, last = self.layers
        hidden = always(first(x))
        return last(sometimes(hidden) if x[0, 0] > 0 else hidden)


HSDP = {"fsdp_config": {"shard_size": 2, "sync_each_batch": True, "reshard_after_forward": True}}


def test_hsdp_all_reduces_once_in_an_update():
    def run(strategy):
        model, optimizer = strategy.prepare(models.tiny_llama(), models.sgd)
        plain, counts = models.tiny_llama(), []
        plain(**BATCH).loss.backward()
        # The first window's sums are dropped, and the third's are read before its last pass.
        for number, window in enumerate(strategy.accumulate([BATCH] * 9)):
            for place, batch in enumerate(window):
                with Traffic() as traffic:
                    strategy.backward(model(**batch).loss, model)
                counts.append([name for name, _ in traffic.calls].count("allreduce"))
                if place == 1 and number == 2:
                    found = strategy.full_gradient(model.lm_head.weight)
                    torch.testing.assert_close(found, plain.lm_head.weight.grad * 2 / 3)
                if place == 1 and number == 0:
                    break
            if number:
                torch.testing.assert_close(
                    strategy.full_gradient(model.lm_head.weight), plain.lm_head.weight.grad
                )
            strategy.zero_grad(optimizer)
        return counts[2:5]

    # One for each block, and one for the rest.
    assert on_ranks("fsdp", 4, run, gradient_accumulation_steps=3, **HSDP) == [[0, 0, 3]] * 4


@pytest.mark.full
def test_hsdp_matches_where_the_last_pass_leaves_a_block_out():
    rows = models.regression_rows(48)
    for number, (x, _) in enumerate(rows):
        x[0] = -1 if number % 12 >= 8 and number >= 24 else 1
    jobs = {"sometimes": regression_job(build=Sometimes, rows=rows, batch_size=1), "tied": Job(batch_size=1)}
    assert_all_match(jobs, "fsdp", 4, resplit=False, **HSDP)
