"""Running many checks in one launch of real ranks."""

import contextlib

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

import lockstep
from lockstep.ranks.launch import launch

BACKENDS = ["local", "ddp", "fsdp", "zero1", "zero2", "zero3"]
DISTRIBUTED = BACKENDS[1:]
SHARDED_WEIGHTS = ["fsdp", "zero3"]
EVERY_WAY = [*BACKENDS, "fsdp-tight", "zero3-tight"]
# Settings under which a tiny model is treated like one that barely fits: freed after every block.
TIGHT = {
    "fsdp": {"fsdp_config": {"reshard_after_forward": True, "sync_each_batch": True}},
    "zero3": {"deepspeed_config": {"zero_optimization": {"stage": 3, "stage3_max_live_parameters": 0}}},
}

FREED = ["fsdp-tight", "zero3-tight"]
# All the options that save device memory.
EVERYTHING = {"offload_optimizer": True, "offload_parameters": True, "activation_checkpointing": True}


def every_way(*by_default, among=EVERY_WAY):
    """Parametrizes `backend`. Those not in `by_default` run in the full suite."""
    cases = [way if way in by_default else pytest.param(way, marks=pytest.mark.full) for way in among]
    return pytest.mark.parametrize("backend", cases)


def every_backend(test):
    """Parametrizes `backend` with `BACKENDS`, and marks the test `also_freed`."""
    return pytest.mark.also_freed(pytest.mark.parametrize("backend", BACKENDS)(test))


def on_ranks(backend, size, function, *args, **options):
    """The results of `function(strategy, *args)` on each rank. "local" runs on one, whatever `size` says.

    A backend named like "fsdp-tight" gets the `TIGHT` settings.
    """

    def rank_main():
        with running(backend, **options) as strategy:
            return function(strategy, *args)

    return launch(rank_main, 1 if backend == "local" else size)


@contextlib.contextmanager
def running(backend, **options):
    """A strategy on this rank, which asserts at the end that each model ran on the backend asked for."""
    name, _, tight = backend.partition("-")
    options = {"device": "cpu", "timeout": 120} | (TIGHT[name] if tight else {}) | options
    with lockstep.create_strategy(name, **options) as strategy:
        prepare = strategy.prepare

        def checked_prepare(*args, **kwargs):
            model, optimizer = prepare(*args, **kwargs)
            found = [backend_of(strategy, model)]
            if strategy.config.pipeline_parallel_size > 1:
                # A stage with nothing to train has no engine.
                found = [each for each in strategy.allgather_object(*found) if each != "local"]
            assert set(found) == {name}
            return model, optimizer

        strategy.prepare = checked_prepare
        yield strategy


def backend_of(strategy, model):
    """Told by the engine's own object, and not by the configuration."""
    engine = strategy.engine(model)
    if isinstance(engine, torch.nn.parallel.DistributedDataParallel):
        return "ddp"
    if isinstance(engine, FSDPModule):
        return "fsdp"
    if type(engine).__name__ == "DeepSpeedEngine":
        return f"zero{engine.zero_optimization_stage()}"
    assert engine is None
    return "local"
