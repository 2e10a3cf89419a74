"""Running one script under Accelerate's own DDP and under the bridge."""

import copy

import accelerate
import torch
from accelerate.state import AcceleratorState, GradientState
from torch.nn import functional as F

import lockstep
from lockstep.integrations.accelerate import Accelerator
from tests.integrations.jobs import assert_same
from tests.support import models
from tests.support.ranks import TIGHT, backend_of

# After Accelerate's `end_training`, DDP's reducer would free the group, joining Gloo's threads while it holds the
# GIL that they may be waiting for.
KEPT_GROUPS = []


def real(**arguments):
    accelerator = accelerate.Accelerator(cpu=True, **arguments)
    KEPT_GROUPS.append(torch.distributed.group.WORLD)
    return accelerator


def on(backend, **options):
    name, _, is_tight = backend.partition("-")

    def build(**arguments):
        spec = {"type": name, "timeout": 60} | (TIGHT[name] if is_tight else {}) | options
        accelerator = Accelerator(cpu=True, strategy=spec, **arguments)
        prepare = accelerator.strategy.prepare

        def checked(*args):
            model, optimizer = prepare(*args)
            assert backend_of(accelerator.strategy, model) == name
            return model, optimizer

        accelerator.strategy.prepare = checked
        return accelerator

    return build


class Counter:
    steps = 0

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def adam(parameters):
    """With an epsilon that keeps rounding errors in tiny gradients small."""
    return torch.optim.Adam(parameters, lr=0.01, eps=1e-3)


def loss_of(accelerator, model):
    """On a batch from this rank's RNG."""
    inputs = torch.randn(4, 5, device=accelerator.device)
    return F.mse_loss(model(inputs), inputs[:, :3])


def train(accelerator, model, *optimizers, updates=2):
    for _ in range(updates):
        accelerator.backward(loss_of(accelerator, model))
        for optimizer in optimizers:
            optimizer.step()
        for optimizer in optimizers:
            optimizer.zero_grad()


def prepared(accelerator, model=None):
    model = models.mlp() if model is None else model
    return accelerator.prepare(model, adam(model.parameters()))


def weights_of(accelerator, model):
    return copy.deepcopy(dict(accelerator.unwrap_model(model).state_dict()))


def run_all(scripts, build, folder):
    """For each rank, what each of the `scripts` returned. They share one launch, and each gets a folder."""

    def run_one(script):
        built = []

        def remembering(**arguments):
            built.append(build(**arguments))
            return built[-1]

        torch.manual_seed(torch.distributed.get_rank())
        (folder / script.__name__).mkdir(parents=True, exist_ok=True)
        result = script(remembering, folder / script.__name__)
        for accelerator in reversed(built):
            accelerator.wait_for_everyone()
            if hasattr(accelerator, "strategy"):
                accelerator.strategy.shutdown()
        AcceleratorState._reset_state()
        GradientState._reset_state()
        return result

    def rank_main():
        accelerate.PartialState(cpu=True)
        return {script.__name__: run_one(script) for script in scripts}

    return lockstep.launch(rank_main, 2)


def assert_all_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours
        for name, result in ours.items():
            assert_same({name: result or []}, {name: theirs[name] or []})
