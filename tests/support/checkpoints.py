"""The design's loop with a checkpoint manager, which can stop after any step."""

import contextlib
import dataclasses
import json
import resource

import torch
import xxhash
from torch.utils.data import DataLoader

import lockstep
from lockstep.checkpointing import verify_checkpoint
from tests.support import models
from tests.support.parity import Job, Run, distance
from tests.support.ranks import running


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


def joined(before, after):
    return Run(after.weights, before.losses + after.losses, before.norms + after.norms)


def identical(one, other):
    """Whether two state dicts hold the same values, in any order."""
    return one.keys() == other.keys() and all(distance(one[key], other[key]) == 0 for key in one)


class Box:
    """An ordinary object that holds any value."""

    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return self.value

    def load_state_dict(self, state):
        self.value = state


class Counting:
    """A job whose whole state follows from its step by arithmetic, so that any mixture of steps shows.

    Every gradient is 1. After n steps the momentum is n, and each weight is -n(n+1)/2.
    """

    def __init__(self, strategy, width=5, **more):
        self.strategy = strategy
        self.model, self.optimizer = strategy.prepare(
            Sum(width), lambda model: torch.optim.SGD(model.parameters(), lr=1.0, momentum=1.0)
        )
        self.counter = Box(0)
        self.handle = strategy.create_checkpoint_handle(
            self.model, optimizer=self.optimizer, counter=self.counter, **more
        )

    def advance(self):
        self.strategy.backward(self.model(), self.model, share=1)
        self.strategy.step(self.optimizer)
        self.strategy.zero_grad(self.optimizer)
        self.counter.value += 1
        return self.counter.value

    def save_each(self, *steps):
        for step in steps:
            while self.counter.value < step:
                self.advance()
            self.checkpoints.save(step, wait=True)

    def assert_at(self, step):
        assert self.counter.value == step
        for weight in self.strategy.full_state_dict(self.model).values():
            assert (weight == -step * (step + 1) / 2).all()
        for state in self.optimizer.state.values():
            assert (state["momentum_buffer"] == step).all()


class Sum(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.matrix = torch.nn.Parameter(torch.zeros(width, width))
        self.vector = torch.nn.Parameter(torch.zeros(width))

    def forward(self):
        return self.matrix.sum() + self.vector.sum()


@contextlib.contextmanager
def counting(root=None, **options):
    """A `Counting` job with a strategy of its own, and its manager as `checkpoints`."""
    with running("local") as strategy:
        job = Counting(strategy)
        job.checkpoints = root and lockstep.CheckpointManager(job.handle, root, **options)
        yield job


def counted_step(path, **options):
    """The step of a `Counting` checkpoint, all of which must be intact and of that step."""
    step = verify_checkpoint(path, **options)["step"]
    assert lockstep.read_state_dict(path, "counter", **options) == step
    weights = lockstep.read_state_dict(path, **options)
    state = lockstep.read_state_dict(path, "optimizer", **options)["state"]
    for name in ["matrix", "vector"]:
        assert (weights[name] == -step * (step + 1) / 2).all()
        assert (state[name]["momentum_buffer"] == step).all()
    return step


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def flip_bit(path, offset=-1):
    data = bytearray(path.read_bytes())
    data[offset] ^= 2
    path.write_bytes(data)


def rewrite_manifest(folder, change):
    """Apply `change` to the parsed manifest, and give it a right checksum again."""
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    blank = json.dumps(manifest | {"checksum": "0" * 16}, separators=(",", ":")).encode()
    sealed = blank.replace(b"0" * 16, xxhash.xxh3_64_hexdigest(blank).encode(), 1)
    (folder / "manifest.json").write_bytes(sealed)


@contextlib.contextmanager
def no_room():
    """The kernel refuses to let a file grow, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
