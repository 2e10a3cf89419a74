"""Training another library's model, and reading its export back."""

import dataclasses
import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support import models
from tests.support.checkpoints import identical, names_in
from tests.support.parity import Job, assert_matches, train
from tests.support.ranks import EVERYTHING, on_ranks

WAYS = {
    "ddp": ("ddp", {}),
    "fsdp": ("fsdp", {}),
    "zero3": ("zero3", {}),
    "fsdp-tight": ("fsdp-tight", {}),
    "zero3-tight": ("zero3-tight", {}),
}
LEANEST = {
    "zero2": ("zero2", {}),
    "fsdp-lean": ("fsdp-tight", EVERYTHING),
    "zero3-lean": ("zero3-tight", EVERYTHING),
}
every_engine = pytest.mark.parametrize(("backend", "options"), WAYS.values(), ids=WAYS)
leanest = pytest.mark.parametrize(("backend", "options"), LEANEST.values(), ids=LEANEST)


def job_for(build, row, loss):
    """Two updates, each of two micro-batches on two ranks. `row` draws one sample."""

    def seeded_build():
        with models.seeded(0):
            model = build().train()
        for module in model.modules():
            # Running statistics are the coordinator's alone, and so unlike those of one process.
            if getattr(module, "running_var", None) is not None:
                module.track_running_stats = False
        return model

    with models.seeded(1):
        rows = [row() for _ in range(16)]
    sgd = lambda model: torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)  # noqa: E731
    usual = {"weight": None, "global_batch_size": 8, "epochs": 1, "max_grad_norm": 1.0}
    return Job(build=seeded_build, optimizer=sgd, rows=rows, loss=loss, **usual)


def train_and_export(job, backend, options, folder):
    """Asserts that the run matches plain PyTorch, and returns a plain model with the trained weights."""
    exporting = dataclasses.replace(job, after_step=lambda model, _, strategy: strategy.export(model, folder))
    # Imports happen once, before the ranks are forked.
    model = job.build()
    run = on_ranks(backend, 2, train, exporting, global_batch_size=8, **options)[0]
    assert_matches(run, job, resplit=False)
    # The first call may settle parts of the config.
    job.loss(model, torch.utils.data.default_collate(job.rows[:2]))
    model.load_state_dict(run.weights)
    return model


def assert_same_files(ours, theirs):
    assert names_in(ours) == names_in(theirs)
    for path in ours.iterdir():
        if path.suffix == ".json":
            assert json.loads(path.read_text()) == json.loads((theirs / path.name).read_text())
        else:
            mine, expected = load_file(path), load_file(theirs / path.name)
            assert sorted(mine) == sorted(expected)
            assert identical(mine, expected)
