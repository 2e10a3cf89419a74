"""A loss over all ranks' rows gives the update of one process on the joined batch."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lockstep
from tests.models.test_models import build
from tests.support import models
from tests.support.parity import assert_matches, regression_job, train
from tests.support.ranks import FREED, every_way, on_ranks


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = models.mlp(1, inputs=5), models.mlp(2, inputs=3)
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, left, right):
        return F.normalize(self.left(left)), F.normalize(self.right(right)), self.scale.exp()


def contrastive(join):
    def loss(model, batch):
        left, right, scale = model(*batch)
        logits = scale * join(left) @ join(right).T
        return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))

    return loss


def centred(join):
    """The second result is computed from the first."""

    def loss(model, batch):
        left, right, _ = model(*batch)
        return join((left - join(left).mean(0)) * right).sum(0).square().sum()

    return loss


def joined_jobs(size):
    """For one process, with micro-batches as large as those of all ranks. The last has filler and a short batch."""
    rows = models.regression_rows(8 * size + 1)
    usual = {"build": build(Towers), "rows": rows, "batch_size": 2 * size, "global_batch_size": 4 * size}
    return {
        make: regression_job(loss=make(lambda x: x), max_grad_norm=1, **usual)
        for make in (contrastive, centred)
    }


def train_joined(strategy, jobs):
    return [
        train(strategy, dataclasses.replace(job, loss=make(strategy.gather_for_loss), batch_size=2))
        for make, job in jobs.items()
    ]


@every_way("ddp", *FREED)
@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.full)])
def test_a_loss_on_joined_rows_matches_one_process(backend, size):
    jobs = joined_jobs(1 if backend == "local" else size)
    (global_batch_size,) = {job.global_batch_size for job in jobs.values()}
    runs = on_ranks(backend, size, train_joined, jobs, global_batch_size=global_batch_size)[0]
    for run, job in zip(runs, jobs.values(), strict=True):
        assert_matches(run, job, resplit=False)


def test_rows_come_in_order_without_filler_and_a_loss_on_allgather_raises():
    def run(s):
        loader = s.prepare_loader(torch.utils.data.DataLoader(range(7), batch_size=2))
        assert [s.gather_for_loss(batch).tolist() for batch in loader] == [[0, 1, 2, 3, 4, 5], [6]]
        with pytest.raises(lockstep.ConfigError, match="Pad them"):
            s.gather_for_loss(torch.ones(1, 1 + s.rank()))
        with pytest.raises(lockstep.ConfigError, match="once for each tensor"):
            s.gather_for_loss([torch.ones(1)])
        model, _ = s.prepare(models.mlp(), models.sgd)
        x = model(torch.ones(5))
        assert not any(each.requires_grad for each in s.allgather(x.detach()))
        with pytest.raises(lockstep.LockstepError, match=r"strategy\.gather_for_loss"):
            s.backward((x * sum(s.allgather(x))).sum(), model)

    on_ranks("ddp", 3, run)
