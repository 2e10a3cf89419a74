"""Checks of the ways in which weights and checkpoints leave a strategy and come back."""

import pickle

import safetensors.torch
import torch
from torch.utils.data import default_collate

from lockstep.checkpointing import CheckpointManager, read_state_dict
from lockstep.testing import job
from lockstep.testing.expectations import Subject, expect_close, expect_equal, expect_weights


def state_dicts(subject: Subject) -> None:
    """The coordinator's weights load on all ranks, and leave by `full_state_dict` and `export`."""
    other = job.build_model(seed=1)
    weights, tokens = dict(other.state_dict()), default_collate(job.build_rows(3))[0]
    with subject.create() as strategy:
        model, _ = strategy.prepare(job.build_model(), job.build_optimizer)
        strategy.load_full_state_dict(model, weights if strategy.is_coordinator() else {})
        with torch.no_grad():
            expect_close("The output after loading", model(strategy.to_device(tokens)), other(tokens))
        expect_weights("full_state_dict", strategy, model, weights)
        strategy.export(model, subject.folder / "export")
        exported = job.build_model()
        safetensors.torch.load_model(exported, subject.folder / "export" / "model.safetensors", strict=False)
        expect_close("the export", exported.state_dict(), weights)


def serialization(subject: Subject) -> None:
    """A trained model survives pickling, and works once its strategy is gone."""
    rows = job.build_rows()
    plain, tokens = job.PlainRun([rows[: job.GLOBAL_BATCH_SIZE]]), default_collate(rows)[0]
    with subject.create(global_batch_size=job.GLOBAL_BATCH_SIZE) as strategy:
        model, optimizer = strategy.prepare(job.build_model(), job.build_optimizer)
        window = next(iter(strategy.accumulate(job.prepare_loader(strategy), weight=job.count_labels)))
        job.update(strategy, model, optimizer, window)
        sent = pickle.dumps(strategy.extract_model_for_serialization(model))
    if strategy.is_coordinator():
        received = type(strategy).replace_model_from_serialization(pickle.loads(sent))
        expect_close("the received weights", received.state_dict(), plain.weights)
        expect_close("The received model's output", received(tokens), plain.model(tokens))


def checkpoints(subject: Subject) -> None:
    """A run saved in mid-epoch, in the background, resumes in a new strategy as if unbroken."""
    groups = job.in_groups(job.build_rows(), job.GLOBAL_BATCH_SIZE)
    for start, stop in [(0, 1), (1, len(groups))]:
        with subject.create(global_batch_size=job.GLOBAL_BATCH_SIZE) as strategy:
            model, optimizer = strategy.prepare(job.build_model(seed=start), job.build_optimizer)
            loader = job.prepare_loader(strategy)
            handle = strategy.create_checkpoint_handle(model, optimizer=optimizer, loader=loader)
            manager = CheckpointManager(handle, subject.folder)
            expect_equal("The resumed step", manager.resume(), start)
            windows = strategy.accumulate(loader, weight=job.count_labels)
            for _, window in zip(range(start, stop), windows, strict=False):
                job.update(strategy, model, optimizer, window)
            manager.save(stop)
            manager.wait()
            expected = job.PlainRun(groups[:stop]).weights
            expect_weights(f"the weights at step {stop}", strategy, model, expected)
            expect_close("read_state_dict", read_state_dict(manager.latest() or subject.folder), expected)
