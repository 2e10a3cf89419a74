"""Datasets whose samples are their own numbers, and loops over prepared loaders."""

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from tests.support.parity import Run


class Numbers(Dataset):
    def __init__(self, count):
        self.count, self.loaded = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.loaded.append(index)
        return index


class Counting(IterableDataset):
    def __init__(self, *bounds):
        self.numbers = range(*bounds)

    def __iter__(self):
        worker = get_worker_info()
        return iter(self.numbers[worker.id :: worker.num_workers] if worker else self.numbers)


def real_batches(strategy, batches):
    """In the order in which they were dealt, over all ranks."""
    mine = [None if strategy.is_filler() else torch.as_tensor(batch).tolist() for batch in batches]
    rounds = zip(*strategy.allgather_object(mine), strict=True)
    return [batch for one_round in rounds for batch in one_round if batch is not None]


def train_on(strategy, job, batches):
    model, optimizer = strategy.prepare(job.build(), job.optimizer)
    results = []
    for window in strategy.accumulate(batches, weight=job.weight):
        for batch in window:
            strategy.backward(job.loss(model, batch), model)
        results.append(strategy.step(optimizer))
        strategy.zero_grad(optimizer)
    return Run(strategy.full_state_dict(model), [r.loss for r in results], [r.grad_norm for r in results])
