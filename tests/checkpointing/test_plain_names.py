"""Wrappers that the user put around blocks leave no trace in checkpoints and exports."""

import dataclasses

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from lockstep.internals.torch import WRAPPER_ATTRIBUTES
from tests.support import models
from tests.support.checkpoints import ADAMW, Trainee, identical, joined
from tests.support.parity import assert_matches
from tests.support.ranks import on_ranks


def wrapped_lm():
    model = models.tiny_lm()
    model.blocks[0] = torch.compile(model.blocks[0], backend="eager")
    model.blocks[2] = checkpoint_wrapper(model.blocks[2])
    return model


def test_torch_keeps_wrapped_blocks_under_the_known_attributes():
    blocks = wrapped_lm().blocks
    assert {name for index in (0, 2) for name, _ in blocks[index].named_children()} == WRAPPER_ATTRIBUTES


@pytest.mark.also_freed
@pytest.mark.parametrize(
    "backend", ["local", *(pytest.param(name, marks=pytest.mark.full) for name in ["fsdp", "zero3"])]
)
def test_wrapped_and_plain_models_resume_each_other_and_export_alike(backend, tmp_path):
    def run(strategy):
        plain, wrapped = (
            Trainee.of(strategy),
            Trainee.of(strategy, dataclasses.replace(ADAMW, build=wrapped_lm)),
        )
        before = plain.train(2)
        plain.handle.save(tmp_path / "checkpoint")
        wrapped.handle.load(tmp_path / "checkpoint")
        middle = wrapped.train(2)
        assert list(middle.weights) == list(before.weights)
        wrapped.handle.save(tmp_path / "checkpoint")
        strategy.export(wrapped.model, tmp_path)
        plain.handle.load(tmp_path / "checkpoint")
        strategy.load_full_state_dict(wrapped.model, wrapped_lm().state_dict())
        return middle.weights, joined(joined(before, middle), plain.train()), wrapped.weights()

    exported, whole, reset = on_ranks(backend, 2, run, global_batch_size=12)[0]
    assert_matches(whole, ADAMW)
    assert identical(load_file(tmp_path / "model.safetensors"), exported)
    assert identical(reset, models.tiny_lm().state_dict())
