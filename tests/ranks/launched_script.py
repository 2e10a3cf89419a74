"""The one script that every launcher starts. Each rank leaves a report in the working directory."""

import argparse

import torch
from torch.utils.data import DataLoader

import lockstep
from tests.support.parity import Job, Run
from tests.support.ranks import backend_of

JOB = Job(max_grad_norm=0.5)


def main(spec, checkpoints=None, epochs=JOB.epochs):
    options = {"device": "cpu", "global_batch_size": JOB.global_batch_size, "timeout": 300}
    with lockstep.create_strategy(spec, **options) as strategy:
        model, optimizer = strategy.prepare(JOB.build(), JOB.optimizer)
        loader = strategy.prepare_loader(DataLoader(JOB.rows, batch_size=JOB.batch_size))
        handle = strategy.create_checkpoint_handle(model, optimizer=optimizer, loader=loader)
        manager = checkpoints and lockstep.CheckpointManager(handle, checkpoints)
        first_step = manager.resume() if manager else 0
        results = []
        for _ in range(loader.epoch, epochs):
            for window in strategy.accumulate(loader, weight=JOB.weight):
                for batch in window:
                    strategy.backward(JOB.loss(model, batch), model)
                results.append(strategy.step(optimizer, max_grad_norm=JOB.max_grad_norm))
                strategy.zero_grad(optimizer)
        if manager:
            manager.save(first_step + len(results), wait=True)
        losses, norms = [float(r.loss) for r in results], [float(r.grad_norm) for r in results]
        return {
            "place": (strategy.rank(), strategy.size(), strategy.local_rank(), strategy.local_size()),
            "backend": backend_of(strategy, model),
            "config": strategy.config,
            "first_step": first_step,
            "run": Run(strategy.full_state_dict(model), losses, norms),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--spec", default="accelerate")
    parser.add_argument("--checkpoints")
    parser.add_argument("--epochs", type=int, default=JOB.epochs)
    parser.add_argument("--local_rank", help="DeepSpeed's launcher passes it.")
    arguments = parser.parse_args()
    report = main(arguments.spec, arguments.checkpoints, arguments.epochs)
    report["launcher"] = lockstep.config.detect_launcher().name
    torch.save(report, f"report-{report['place'][0]}.pt")
