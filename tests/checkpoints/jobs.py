"""The design's loop with a checkpoint manager, which can stop after any step."""

import dataclasses

import torch
from torch.utils.data import DataLoader

import lockstep
from tests.support import models
from tests.support.parity import Job, Run, distance


def decay(optimizer):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=8)


# Three updates an epoch, the last one short.
ADAMW = Job(optimizer=models.adamw, max_grad_norm=0.5, scheduler=decay)
SGD = Job(scheduler=decay)


@dataclasses.dataclass
class Trainee:
    strategy: object
    job: Job
    model: object
    optimizer: object
    scheduler: object
    loader: object
    handle: object

    @classmethod
    def of(cls, strategy, job=ADAMW, shuffle=False, **more):
        model, optimizer = strategy.prepare(job.build(), job.optimizer)
        scheduler = job.scheduler and job.scheduler(optimizer)
        loader = strategy.prepare_loader(DataLoader(job.rows, batch_size=job.batch_size, shuffle=shuffle))
        handle = strategy.create_checkpoint_handle(
            model, optimizer=optimizer, scheduler=scheduler, loader=loader, **more
        )
        return cls(strategy, job, model, optimizer, scheduler, loader, handle)

    def train(self, updates=None):
        """Go on for `updates`, or to the end of the job."""
        strategy, results = self.strategy, []
        while len(results) != updates and (updates or self.loader.epoch < self.job.epochs):
            for window in strategy.accumulate(self.loader, weight=self.job.weight):
                for batch in window:
                    strategy.backward(self.job.loss(self.model, batch), self.model)
                results.append(strategy.step(self.optimizer, max_grad_norm=self.job.max_grad_norm))
                strategy.zero_grad(self.optimizer)
                if self.scheduler:
                    self.scheduler.step()
                if len(results) == updates:
                    break
        return Run(self.weights(), [float(r.loss) for r in results], [float(r.grad_norm) for r in results])

    def weights(self):
        return self.strategy.full_state_dict(self.model)


def joined(*legs):
    return Run(legs[-1].weights, sum((leg.losses for leg in legs), []), sum((leg.norms for leg in legs), []))


def identical(one, other):
    return not (one or other) or distance(one, other) == 0
