"""The host runs ahead of the GPU: an update waits for it once, and offload copies by block."""

import pytest
import torch
from torch.utils.data import DataLoader

import lockstep
from tests.gpu.layouts import LAYOUTS, every_offload
from tests.support import models
from tests.support.gpu_activity import HostCopies, counting_waits
from tests.support.gpu_ranks import on_gpus

MICRO_BATCHES, BLOCKS = 3, 3
# A real GPU counts the waits of gloo's own threads.
OPTIONS = {"gradient_accumulation_steps": MICRO_BATCHES, "process_group_backend": "nccl"}


def watch_third_update(strategy):
    model, optimizer = strategy.prepare(models.tiny_lm(layers=BLOCKS), models.adamw)
    rows = models.token_rows(3 * MICRO_BATCHES * strategy.size())
    loader = strategy.prepare_loader(DataLoader(rows, pin_memory=True))
    windows = strategy.accumulate(loader, weight=lockstep.count_tokens)
    for _ in range(3):
        with counting_waits() as waits, HostCopies() as seen:
            for batch in next(windows):
                strategy.backward(model(**batch), model)
            assert not strategy.step(optimizer, max_grad_norm=1.0).skipped
            strategy.zero_grad(optimizer)
    return waits.count, large(seen.copies)


def large(copies):
    """Without the step's few numbers and the batches, whose rows have nine tokens."""
    return [copy for copy in copies if copy.elements > 9]


@pytest.mark.default_cases(
    "local-1-no",
    "ddp-2-bf16",
    "fsdp-2-bf16",
    "zero0-2-no",
    "zero2-1-bf16",
    "zero3-2-bf16",
    "fsdp-tight-1-no",
    "zero3-tight-1-bf16",
)
@pytest.mark.parametrize("precision", ["no", "bf16"])
@pytest.mark.parametrize(("backend", "size"), [*LAYOUTS, ("zero0", 2)])
def test_an_update_waits_for_the_device_once(backend, size, precision):
    options = {"gradient_accumulation_steps": MICRO_BATCHES} if backend == "local" else OPTIONS
    assert (
        on_gpus(backend, size, watch_third_update, mixed_precision=precision, **options) == [(1, [])] * size
    )


@pytest.mark.parametrize("stage", [1, 2])
def test_overlap_comm_adds_no_wait(stage):
    config = {"zero_optimization": {"stage": stage, "overlap_comm": True}}
    assert on_gpus(f"zero{stage}", 2, watch_third_update, deepspeed_config=config, **OPTIONS) == [(1, [])] * 2


@pytest.mark.default_cases("zero2-1", "zero3-both-1", "fsdp-2")
@every_offload
def test_offload_copies_from_pinned_memory_and_waits_once_more_for_the_gradients(backend, options, size):
    for waits, copies in on_gpus(backend, size, watch_third_update, **OPTIONS | options):
        assert waits == 1 + options.get("offload_optimizer", False)
        assert copies
        assert all(copy.is_pinned for copy in copies)


@pytest.mark.default_cases("ddp", "fsdp")
@pytest.mark.parametrize("backend", ["local", "ddp", "fsdp", "zero3"])
def test_an_offloaded_frozen_model_is_uploaded_with_no_wait(backend):
    def run(strategy):
        model = strategy.prepare_eval(models.tiny_lm(layers=BLOCKS), offload=True)
        ids = torch.arange(5, device=strategy.device)[None]
        model(ids)
        with counting_waits() as waits, HostCopies() as seen:
            model(ids)
        return waits.count, large(seen.copies)

    [(waits, copies)] = on_gpus(backend, 1, run)
    assert waits == 0
    assert all(copy.is_pinned for copy in copies)
    # FSDP queues a copy for each parameter of a block.
    assert len(copies) == BLOCKS + 1 or backend == "fsdp"
