"""After `shutdown`, other libraries' modules and classes are as they were."""

import importlib
import inspect
import sys
import warnings

import pytest
import torch

import lockstep
from tests.support import models
from tests.support.ranks import running
from tests.support.zenflow import Case, file, train

LIBRARIES = ("accelerate", "deepspeed", "lightning", "peft", "torch", "torchmetrics", "transformers")


def namespaces():
    """The loaded modules of those libraries and their classes, and the objects and tables that hold their state."""
    import deepspeed
    from accelerate import PartialState
    from transformers import AttentionInterface, AttentionMaskInterface

    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in LIBRARIES and module is not None:
            yield name, vars(module)
            for key, value in list(vars(module).items()):
                if issubclass(type(value), type) and vars(value).get("__module__") == name:
                    yield f"{name}.{key}", vars(value)
    yield "DeepSpeed's accelerator", vars(deepspeed.get_accelerator())
    yield "DeepSpeed's backend", getattr(deepspeed.comm.comm.cdb, "__dict__", {})
    yield "PartialState", PartialState._shared_state
    yield "attention functions", AttentionInterface._global_mapping
    yield "mask functions", AttentionMaskInterface._global_mapping


def record():
    return {name: dict(entries) for name, entries in namespaces()}


def is_code(value):
    return callable(value) or isinstance(value, property | classmethod)


def comes_from_lockstep(value):
    value = getattr(value, "func", value) if type(value).__name__ == "partial" else value
    source = value.__module__ if inspect.isfunction(value) else type(value).__module__
    return str(source).startswith("lockstep.")


def changes_since(before):
    """Functions and classes that were replaced or removed, and whatever of Lockstep's was added.

    Libraries fill caches and count calls in their globals, so other values may change.
    """
    found = []
    for name, entries in record().items():
        old = before.get(name, {})
        replaced = [key for key, value in old.items() if is_code(value) and entries.get(key) is not value]
        # PyTorch itself wraps the `step` of an optimizer's class, as the first one is built.
        replaced = [key for key in replaced if not (key == "step" and hasattr(entries.get(key), "hooked"))]
        added = [
            key for key, value in entries.items() if old.get(key) is not value and comes_from_lockstep(value)
        ]
        found += [f"{name}.{key}" for key in {*replaced, *added}]
    return sorted(found)


def update(strategy):
    model, optimizer = strategy.prepare(models.tiny_llama(), models.sgd)
    loader = strategy.prepare_loader(torch.utils.data.DataLoader(models.token_rows(2)))
    for window in strategy.accumulate(loader):
        strategy.forward_backward(window, lambda batch: model(**batch).loss)
        strategy.step(optimizer)
        strategy.zero_grad(optimizer)


def test_no_backend_leaves_a_patch_behind():
    import deepspeed

    def run():
        from accelerate import PartialState

        # As in a script that uses these libraries itself, which then keep their state.
        state = dict(vars(PartialState(cpu=True)))
        # It would compile an all-reduce over shared memory.
        vars(deepspeed.ops)["__compatible_ops__"] = {}
        deepspeed.init_distributed("gloo")
        before = record()
        for backend, options in [("fsdp", {"sequence_parallel_size": 2}), ("zero2", {}), ("zero3", {})]:
            with running(backend, **options) as strategy:
                update(strategy)
                # While it runs there are patches, and they are found.
                assert changes_since(before)
                if not options:
                    assert strategy.accelerator.num_processes == 2
        assert vars(PartialState(cpu=True)) == state
        assert deepspeed.utils.groups._WORLD_GROUP is None
        return changes_since(before)

    importlib.import_module("lockstep.integrations.accelerate")
    models.tiny_llama()
    assert lockstep.launch(run, 2) == [[], []]


def test_a_patch_stays_until_its_last_strategy_ends():
    def run():
        torch.distributed.init_process_group("gloo")
        before = record()
        older, newer = (lockstep.create_strategy("zero2", device="cpu") for _ in range(2))
        for strategy in (older, newer):
            strategy.prepare(models.mlp(), models.sgd)
        older.shutdown()
        assert "DeepSpeed's backend.all_gather_into_tensor" in changes_since(before)
        newer.shutdown()
        return changes_since(before)

    assert lockstep.launch(run, 1) == [[]]


@pytest.mark.full
def test_zenflow_leaves_neither_a_patch_nor_a_warning_filter_behind():
    def run():
        before = record()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train(Case(file(), steps=2))
            assert not [each for each in warnings.filters if "is_compiling" in str(each[1])]
        assert not [each for each in caught if "is_compiling" in str(each.message)]
        return changes_since(before)

    assert lockstep.launch(run, 1) == [[]]
