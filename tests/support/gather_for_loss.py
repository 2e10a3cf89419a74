"""Jobs whose loss needs the rows of all ranks."""

import dataclasses

import torch
from torch import nn
from torch.nn import functional as F

from tests.support import models
from tests.support.parity import regression_job, train
from tests.support.unusual_models import build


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
