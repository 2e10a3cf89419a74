"""One job, run in plain PyTorch and through a strategy, and the design's meaning of "matches"."""

import contextlib
import dataclasses
import math
from collections.abc import Callable

import torch
from torch.utils.data import DataLoader, default_collate

import lockstep
from tests.support import models
from tests.support.ranks import on_ranks

TOLERANCE = 1e-5


@dataclasses.dataclass(kw_only=True)
class Job:
    build: Callable = models.tiny_lm
    optimizer: Callable = models.sgd
    rows: list = dataclasses.field(default_factory=lambda: models.token_rows(29))
    loss: Callable = models.lm_loss
    weight: Callable | None = lockstep.count_tokens
    batch_size: int = 2
    global_batch_size: int = 12
    epochs: int = 2
    max_tokens: int | None = None
    max_grad_norm: float | None = None
    scheduler: Callable | None = None
    # Keywords for `prepare`, such as a tp_plan.
    splitting: dict = dataclasses.field(default_factory=dict)
    # Functions of the model, the optimizer and the strategy, which is None in plain PyTorch.
    before_step: Callable = lambda *_: None
    after_step: Callable = lambda *_: None


@dataclasses.dataclass
class Run:
    weights: dict
    losses: list
    norms: list


def regression_job(**changes):
    usual = {"build": models.mlp, "rows": models.regression_rows(29), "loss": models.regression_loss}
    return Job(**usual | {"weight": None} | changes)


def train_plain(job, piece=None):
    """Plain PyTorch, on micro-batches of `piece` samples. It uses nothing of Lockstep but `job.weight`."""
    piece = piece or job.batch_size
    model = job.build()
    optimizer = job.optimizer(model)
    scheduler = job.scheduler and job.scheduler(optimizer)
    losses, norms = [], []
    for _ in range(job.epochs):
        for first in range(0, len(job.rows), job.global_batch_size):
            rows = job.rows[first : first + job.global_batch_size]
            parts = [rows[start : start + piece] for start in range(0, len(rows), piece)]
            weights = [job.weight(default_collate(part)) if job.weight else len(part) for part in parts]
            total = 0.0
            for part, weight in zip(parts, weights, strict=True):
                if weight:
                    loss = job.loss(model, default_collate(part)) * weight / sum(weights)
                    loss.backward()
                    total += loss.item()
            losses.append(total)
            job.before_step(model, optimizer, None)
            norms.append(clip(model, job.max_grad_norm or math.inf))
            for each in optimizer if isinstance(optimizer, list) else [optimizer]:
                each.step()
                each.zero_grad()
            job.after_step(model, optimizer, None)
            if scheduler:
                scheduler.step()
    return Run(model.state_dict(), losses, norms)


def clip(model, limit):
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    norm = torch.nn.utils.get_total_norm([gradient.to_dense() for gradient in gradients])
    torch.nn.utils.clip_grads_with_norm_(model.parameters(), limit, norm)
    return float(norm)


def train(strategy, job):
    """The design's loop. The strategy must have been created with `global_batch_size=job.global_batch_size`."""
    with strategy.init_context():
        model = job.build()
    model, optimizer = strategy.prepare(model, job.optimizer, **job.splitting)
    scheduler = job.scheduler and job.scheduler(optimizer)
    loader = strategy.prepare_loader(DataLoader(job.rows, batch_size=job.batch_size))
    results = []
    for _ in range(job.epochs):
        for window in strategy.accumulate(loader, weight=job.weight, max_tokens=job.max_tokens):
            strategy.forward_backward(window, lambda batch: job.loss(model, batch), model)
            job.before_step(model, optimizer, strategy)
            results.append(strategy.step(optimizer, max_grad_norm=job.max_grad_norm))
            strategy.zero_grad(optimizer)
            job.after_step(model, optimizer, strategy)
            if scheduler:
                scheduler.step()
    run = Run(strategy.full_state_dict(model), [r.loss for r in results], [r.grad_norm for r in results])
    strategy.release(model)
    return run


def distance(one, other):
    """The largest difference between two state dicts, or two lists of numbers."""
    if isinstance(one, dict):
        assert list(one) == list(other)
        return max(distance(one[key], other[key]) for key in one)
    one, other = (torch.as_tensor(value, dtype=torch.float64).cpu() for value in (one, other))
    assert one.shape == other.shape
    return float((one - other).abs().nan_to_num(math.inf).max()) if one.numel() else 0.0


def assert_matches(run, job, *, resplit=True):
    """Within 1e-5 of plain PyTorch, or ten times the difference between two plain runs if that is larger.

    `resplit=False` is for jobs whose result depends on where the batch is split. It allows 1e-5 only.
    """
    plain = train_plain(job)
    other = train_plain(job, piece=job.global_batch_size) if resplit else plain
    for field in ("weights", "losses", "norms"):
        expected = getattr(plain, field)
        allowed = max(TOLERANCE, 10 * distance(expected, getattr(other, field)))
        found = distance(getattr(run, field), expected)
        assert found <= allowed, f"{field} differ by {found:.2g}, where {allowed:.2g} is allowed"


def assert_all_match(jobs, backend, size=2, *, resplit=True, **options):
    """Train the named `jobs`, which have one global batch size, in one launch."""

    def train_all(strategy):
        runs = {}
        for name, job in jobs.items():
            with named(name):
                runs[name] = train(strategy, job)
        return runs

    (global_batch_size,) = {job.global_batch_size for job in jobs.values()}
    runs = on_ranks(backend, size, train_all, global_batch_size=global_batch_size, **options)[0]
    for name, job in jobs.items():
        with named(name):
            assert_matches(runs[name], job, resplit=resplit)


@contextlib.contextmanager
def named(case):
    try:
        yield
    except Exception as error:
        error.add_note(f"The case: {case}")
        raise
