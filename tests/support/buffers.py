"""Jobs whose models keep running statistics and other buffers."""

import dataclasses

import torch
from torch import nn
from torch.ao import quantization

from tests.support import models
from tests.support.parity import regression_job, train


def two_sources(count=30):
    """They take turns by batch, so that each of two ranks sees only one."""
    return [(x + 4 * (number // 2 % 2), y) for number, (x, y) in enumerate(models.regression_rows(count))]


class Normed(nn.Module):
    def __init__(self, norm, calls=lambda x: 1):
        super().__init__()
        with models.seeded(0):
            self.norm, self.head = norm, nn.Linear(5, 3)
        self.calls = calls

    def forward(self, x):
        wide = torch.stack([x, x.square() / 8, -x], -1) / 4
        outputs = [self.norm(wide * (call + 1)) for call in range(self.calls(x))]
        return self.head(sum(outputs, wide).mean(-1).tanh())


def normed_job(norm=lambda: nn.BatchNorm1d(5), *arguments, **changes):
    return regression_job(build=lambda: Normed(norm(), *arguments), **{"rows": two_sources()} | changes)


def reset_now_and_then(model, *_):
    if model.norm.num_batches_tracked > 10:
        model.norm.reset_running_stats()


NORMS = {
    "BatchNorm": normed_job(),
    "a plain average": normed_job(lambda: nn.BatchNorm1d(5, momentum=None)),
    "InstanceNorm": normed_job(lambda: nn.InstanceNorm1d(5, momentum=0.3, track_running_stats=True)),
    "calls that depend on the batch": normed_job(
        lambda: nn.BatchNorm1d(5), lambda x: int(x[0, 0].abs() * 7) % 3
    ),
    "a reset between updates": normed_job(after_step=reset_now_and_then),
}


class Watching(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = models.mlp()
        self.register_buffer("seen", torch.tensor(0))
        self.register_buffer("total", torch.zeros(5))
        self.register_buffer("lowest", torch.full((5,), torch.inf))
        self.register_buffer("highest", torch.tensor(-1000))
        self.register_buffer("updates", torch.tensor(0))
        self.register_buffer("own", torch.zeros(()), persistent=False)
        self.observer = quantization.MinMaxObserver()

    def forward(self, x):
        self.seen += len(x)
        self.total = self.total + x.sum(0) / 100
        self.lowest.data.copy_(self.lowest.minimum(x.amin(0)))
        self.highest.copy_(self.highest.maximum((x.max() * 100).long()))
        self.own += x.sum()
        return self.inner(self.observer(x))


RULES = {"seen": "sum", "total": "sum", "lowest": "min", "highest": "max"}


def count_and_reset(model, *_):
    model.updates += 1
    if model.updates == 2:
        model.seen.zero_()


def train_with_rules(strategy, job):
    prepare = strategy.prepare

    def with_rules(*arguments):
        model, optimizer = prepare(*arguments)
        for name, how in RULES.items():
            strategy.merge_buffers(model.get_buffer(name), how)
        return model, optimizer

    strategy.prepare, own = with_rules, []
    return train(
        strategy, dataclasses.replace(job, before_step=lambda model, *_: own.append(float(model.own)))
    ), own


WATCHING = regression_job(build=Watching, rows=two_sources(29), after_step=count_and_reset)
