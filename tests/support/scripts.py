"""Training scripts that run alike in plain PyTorch and through a strategy, and do unusual things between updates."""

import torch
from torch.utils.data import default_collate

from tests.support import models
from tests.support.parity import TOLERANCE, named
from tests.support.ranks import on_ranks


class Loop:
    """With no strategy it is plain PyTorch, on each update's whole batch."""

    def __init__(self, strategy, folder=None):
        self.strategy, self.folder = strategy, folder
        self.device = strategy.device if strategy else torch.device("cpu")
        self.rows, self.loss = models.regression_rows(12), models.regression_loss
        self.updates = 0
        self._prepared = []

    def prepare(self, model, make_optimizer=models.sgd):
        optimizer = make_optimizer(model) if callable(make_optimizer) else make_optimizer
        if self.strategy:
            self.strategy.prepare(model, optimizer)
            self._prepared.append(model)
        return model, optimizer

    def prepare_eval(self, model):
        if not self.strategy:
            return model.eval().requires_grad_(False)
        self._prepared.append(model)
        return self.strategy.prepare_eval(model)

    def use_tokens(self):
        rows = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in models.token_rows(12)]
        self.rows, self.loss = rows, models.lm_loss

    def backward(self, model):
        rows = [self.rows[(self.updates * 5 + index) % len(self.rows)] for index in range(6)]
        if not self.strategy:
            return self.loss(model, default_collate(rows)).backward()
        own = rows[self.strategy.data_parallel_rank() :: self.strategy.data_parallel_size()]
        batch = self.strategy.to_device(default_collate(own))
        return self.strategy.forward_backward([batch], lambda batch: self.loss(model, batch), model)

    def backward_from(self, loss):
        """For a loss that is the same on all ranks."""
        self.strategy.backward(loss) if self.strategy else loss.backward()

    def step(self, model, optimizer):
        self.strategy.step(optimizer) if self.strategy else optimizer.step()
        model.zero_grad()
        self.updates += 1

    def train(self, model, optimizer, updates=2):
        for _ in range(updates):
            self.backward(model)
            self.step(model, optimizer)

    def finish(self, script):
        result = on_host(script(self))
        for model in self._prepared[::-1]:
            if self.strategy.training.live_model(model):
                self.strategy.release(model)
        return result


def on_host(value):
    """Ordinary copies of its tensors."""
    if isinstance(value, dict):
        return {key: on_host(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [on_host(each) for each in value]
    return value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value


def assert_close(found, expected, where="the result", tolerance=TOLERANCE):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), where
        for key in expected:
            assert_close(found[key], expected[key], f"{where}[{key!r}]", tolerance)
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_close(*pair, f"{where}[{index}]", tolerance)
    elif torch.is_tensor(expected) or isinstance(expected, float):
        torch.testing.assert_close(
            found, expected, rtol=0, atol=tolerance, msg=lambda text: f"{where}: {text}"
        )
    else:
        assert found == expected, where


def run_all(strategy, scripts, folder=None):
    results = {}
    for name, script in scripts.items():
        with named(name):
            results[name] = Loop(strategy, folder and folder / str(len(results))).finish(script)
    return results


def assert_as_plain(scripts, backend, size=2, *, folder=None, launch=on_ranks, **options):
    """Each script takes a `Loop`, and returns on every rank what it does in plain PyTorch."""
    scripts = scripts if isinstance(scripts, dict) else {script.__name__: script for script in scripts}
    by_rank = launch(backend, size, run_all, scripts, folder, **options)
    for name, expected in run_all(None, scripts).items():
        for rank, found in enumerate(by_rank):
            assert_close(found[name], expected, f"{name} on rank {rank}")
