"""Logging through Accelerate's trackers, and the weight of an update."""

import numpy as np
import pytest
import torch
from accelerate.state import PartialState
from accelerate.tracking import GeneralTracker, on_main_process
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, default_collate

import lockstep
from tests.support import models
from tests.support.ranks import every_way, on_ranks, running


def test_the_coordinator_alone_writes_a_tensorboard_file(tmp_path):
    def run(strategy):
        for step in (1, 2):
            strategy.log({"loss": torch.tensor(0.5) / step + strategy.rank(), "rate": np.float32(step)}, step)
        assert not PartialState._shared_state

    on_ranks("zero2", 2, run, log_with="tensorboard", log_dir=tmp_path)
    (file,) = tmp_path.iterdir()
    events = EventAccumulator(str(file)).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [(1, 0.5), (2, 0.25)]
    assert [event.value for event in events.Scalars("rate")] == [1, 2]


class Notebook(GeneralTracker):
    name, requires_logging_directory, tracker = "notebook", False, None

    def __init__(self):
        super().__init__()
        self.events = []

    @on_main_process
    def log(self, values, step=None):
        self.events.append((values, step))

    def finish(self):
        self.events.append("finished")


def test_a_tracker_object_gets_plain_numbers_and_is_finished():
    with running("local", log_with=[notebook := Notebook()]) as strategy:
        strategy.log({"skipped": False, "loss": torch.ones(1, requires_grad=True)}, torch.tensor(3))
        for wrong in [(1.0,), ({"loss": torch.ones(2)},), ({"loss": 1.0}, 0.5)]:
            with pytest.raises(lockstep.ConfigError, match="Call it as log"):
                strategy.log(*wrong)
    assert notebook.events == [({"skipped": False, "loss": 1.0}, 3), "finished"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"log_with": "tensorbord", "log_dir": "logs"}, "Did you mean 'tensorboard'"),
        ({"log_with": "tensorboard"}, "Pass log_dir"),
        ({"log_with": "swanlab"}, "pip install swanlab"),
        ({"log_dir": "logs"}, "Pass log_with"),
    ],
)
def test_a_tracker_that_cannot_start_stops_all_ranks(options, complaint):
    def run():
        with pytest.raises(lockstep.ConfigError, match=complaint):
            lockstep.create_strategy("ddp", device="cpu", **options)

    lockstep.launch(run, 2)


def test_logging_to_nowhere_is_told_of():
    with running("local") as strategy, pytest.warns(lockstep.LockstepWarning, match="no tracker"):
        strategy.log({"loss": 1.0})


@every_way("fsdp")
def test_a_result_has_the_tokens_or_samples_of_its_update(backend):
    rows = models.token_rows(13)

    def run(strategy):
        model, optimizer = strategy.prepare(models.tiny_lm(), models.sgd)
        loader, weights = strategy.prepare_loader(DataLoader(rows, batch_size=2)), []
        for window in strategy.accumulate(loader, weight=lockstep.count_tokens):
            for _ in range(2):
                for batch in window:
                    strategy.backward(model(**batch), model)
            weights.append(strategy.step(optimizer).weight)
            strategy.zero_grad(optimizer)
        for batch in loader:
            strategy.backward(model(**batch), model)
        return [*weights, strategy.step(optimizer).weight]

    tokens = [int((default_collate(part)["labels"][:, 1:] != -100).sum()) for part in (rows[:12], rows[12:])]
    for weights in on_ranks(backend, 2, run, global_batch_size=12):
        assert weights == [*tokens, sum(tokens)]


def test_launch_passes_keyword_arguments_on():
    assert lockstep.launch(lambda first, *, second: (first, second), 2, 1, second=2) == [(1, 2)] * 2
