"""A job that draws random numbers in its dataset, its model and its loss."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from tests.support import models
from tests.support.parity import TOLERANCE, Job, distance, train


class NoisyBlock(nn.Module):
    def __init__(self, rate, normalizes):
        super().__init__()
        self.layer, self.dropout = nn.Linear(6, 6, bias=False), nn.Dropout(rate)
        self.norm = nn.BatchNorm1d(6) if normalizes else nn.Identity()

    def forward(self, x):
        y = self.norm(self.layer(x).mT).mT.tanh()
        return x + self.dropout(y) * (random.random() + np.random.rand())


class Tagger(nn.Module):
    def __init__(self, rate=0.3, depth=2, normalizes=True):
        super().__init__()
        with models.seeded(0):
            self.embed, self.dropout = nn.Embedding(models.VOCABULARY, 6), nn.Dropout(rate)
            self.blocks = nn.ModuleList(NoisyBlock(rate, normalizes) for _ in range(depth))
            self.head = nn.Linear(6, models.VOCABULARY)

    def forward(self, ids):
        x = self.dropout(self.embed(ids))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Augmented:
    def __init__(self, count):
        self.rows = models.token_rows(count)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return row["input_ids"].masked_fill(torch.rand(9) < random.random() / 2, 0), row["labels"]


def noisy_loss(model, batch):
    logits = model(batch[0] * (torch.rand(9, device=batch[0].device) < 0.9))
    return F.cross_entropy((logits + torch.randn_like(logits)).mT, batch[1])


NOISY = Job(build=Tagger, rows=Augmented(29), loss=noisy_loss, weight=None)


def seeded_train(strategy, job):
    torch.manual_seed(0)
    return train(strategy, job)


def assert_equal_runs(one, other):
    for field in ("weights", "losses", "norms"):
        assert distance(getattr(one, field), getattr(other, field)) <= TOLERANCE, field
