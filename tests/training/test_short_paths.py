"""A newcomer can follow an update: it runs through few of the project's files."""

import sys
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import lockstep
from tests.support import models
from tests.support.ranks import BACKENDS, on_ranks

PACKAGE = str(Path(lockstep.__file__).parent)
# The aim is 15, and one more for the sockets that stand in for gloo between the ranks of one machine.
AIM = 16
# These two miss it, by the schedule of their collectives and by what ZeRO-3 shares with ZeRO-2.
OVER_THE_AIM = {"fsdp": 1, "zero3": 3}


@pytest.mark.parametrize("backend", BACKENDS)
def test_backward_and_step_run_through_few_files(backend):
    def run(strategy):
        files = set()

        def traced(function, *args, **kwargs):
            sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
            function(*args, **kwargs)
            sys.setprofile(None)

        model, optimizer = strategy.prepare(models.tiny_lm(), models.adamw)
        loader = strategy.prepare_loader(DataLoader(models.token_rows(16), batch_size=2))
        for window in strategy.accumulate(loader, steps=2):
            for batch in window:
                traced(strategy.backward, model(**batch), model)
            traced(strategy.step, optimizer, max_grad_norm=1.0)
            strategy.zero_grad(optimizer)
        return sorted(name.removeprefix(PACKAGE) for name in files if name.startswith(PACKAGE))

    for files in on_ranks(backend, 2, run, mixed_precision="bf16"):
        assert "/strategies/training/update.py" in files
        assert len(files) <= AIM + OVER_THE_AIM.get(backend, 0), files
