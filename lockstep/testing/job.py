"""The tiny job that the checks run, through a strategy and in plain PyTorch."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

from lockstep.strategies.base import DistributedStrategy
from lockstep.strategies.training.step import StepResult

Sample = tuple[torch.Tensor, torch.Tensor]
IGNORED = -100
BATCH_SIZE = 2
GLOBAL_BATCH_SIZE = 12


class TaggerLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(7, 7)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + torch.tanh(self.linear(x))


class Tagger(nn.Module):
    """Tied weights, a frozen one, a buffer, and sizes that few numbers of ranks divide."""

    offset: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(11, 7)
        self.blocks = nn.Sequential(TaggerLayer(), TaggerLayer())
        self.head = nn.Linear(7, 11)
        self.head.weight = self.embedding.weight
        self.head.bias.requires_grad_(False)
        self.register_buffer("offset", torch.randn(11))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.embedding(tokens))) / 4 + self.offset


def build_model(seed: int = 0) -> Tagger:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Tagger()


def build_rows(count: int = 29) -> list[Sample]:
    """With different numbers of labels, so that a wrong weighting shows."""
    generator = torch.Generator().manual_seed(1)
    tokens, labels = torch.randint(11, (2, count, 5), generator=generator)
    labels[torch.arange(5) > torch.randint(5, (count, 1), generator=generator)] = IGNORED
    return list(zip(tokens, labels, strict=True))


def build_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def loss_of(model: nn.Module, batch: Any) -> torch.Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten(), ignore_index=IGNORED)


def count_labels(batch: Any) -> int:
    return int((batch[1] != IGNORED).sum())


def in_groups(rows: list[Sample], size: int) -> list[list[Sample]]:
    return [rows[first : first + size] for first in range(0, len(rows), size)]


class PlainRun:
    """One process and no strategy, with each update as one batch."""

    def __init__(self, updates: Iterable[list[Sample]], max_grad_norm: float = math.inf) -> None:
        self.model = build_model()
        self.losses: list[float] = []
        self.norms: list[float] = []
        optimizer = build_optimizer(self.model)
        for rows in updates:
            loss = loss_of(self.model, default_collate(rows))
            loss.backward()
            self.losses.append(loss.item())
            self.norms.append(float(nn.utils.clip_grad_norm_(self.model.parameters(), max_grad_norm)))
            optimizer.step()
            optimizer.zero_grad()
        self.weights = dict(self.model.state_dict())


def prepare_loader(strategy: DistributedStrategy) -> Any:
    rows: Any = build_rows()
    return strategy.prepare_loader(DataLoader(rows, batch_size=BATCH_SIZE))


def update(strategy: DistributedStrategy, model: Any, optimizer: Any, window: Any, **step: Any) -> StepResult:
    for batch in window:
        strategy.backward(loss_of(model, batch), model)
    result = strategy.step(optimizer, **step)
    strategy.zero_grad(optimizer)
    return result
