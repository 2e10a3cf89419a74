"""`strategy.offloaded` frees the device, and changes no bit of a run."""

import pytest
import torch

from lockstep.patches import patched
from tests.gpu.jobs import MODEL_BYTES, WIDTH, stack
from tests.gpu.layouts import LAYOUTS, OFFLOADS
from tests.support import model_parallel, models, offloading, zenflow
from tests.support.gpu_activity import HostCopies, memory_in_use
from tests.support.gpu_ranks import on_gpus

TWO_BATCHES = {"gradient_accumulation_steps": 2}
CASES = [
    *(pytest.param(backend, size, {}, id=f"{backend}-{size}") for backend, size in [*LAYOUTS, ("zero0", 2)]),
    *(
        pytest.param(backend, 2, options, id=f"offload-{name}")
        for name, (backend, options) in OFFLOADS.items()
    ),
    pytest.param("fsdp", 2, {"fsdp_config": {"shard_size": 1, "sync_each_batch": True}}, id="hsdp"),
]
every_case = pytest.mark.parametrize(("backend", "size", "options"), CASES)


@pytest.mark.default_cases("ddp-2-bf16", "zero2-2-no")
@pytest.mark.parametrize("precision", ["no", "bf16"])
@every_case
def test_a_run_is_bit_equal_with_and_without_it(backend, size, options, precision):
    options = options | TWO_BATCHES | {"mixed_precision": precision, "activation_checkpointing": True}
    on_gpus(backend, size, offloading.assert_pauses_change_no_bit, **options)


@pytest.mark.full
@pytest.mark.parametrize("kind", [*model_parallel.KINDS, "sequence", "data"])
@pytest.mark.parametrize("backend", ["ddp", "fsdp-tight", "zero2"])
def test_a_split_run_with_owners_of_whole_matrices_is_bit_equal_too(backend, kind):
    def run(strategy):
        job = {"build": model_parallel.tied_mixtral, "optimizer": model_parallel.muon_and_adamw}
        offloading.assert_pauses_change_no_bit(strategy, rows=model_parallel.ragged_rows(), **job)

    on_gpus(backend, 2, run, **TWO_BATCHES, **model_parallel.sizes(kind))


def share_that_stays(strategy):
    """Of the device memory that the models hold, the most at the start, amid an update and after it."""
    before, shares = memory_in_use(), []
    model, optimizer = strategy.prepare(stack(), models.adamw)
    frozen, ema = strategy.prepare_eval(stack()), strategy.create_ema(model, 0.5)

    def measure():
        held = memory_in_use() - before
        with HostCopies() as seen, strategy.offloaded(model, frozen):
            shares.append((memory_in_use() - before) / max(held, MODEL_BYTES))
        assert memory_in_use() - before == held
        assert all(copy.is_pinned for copy in seen.copies)

    measure()
    for batch in next(strategy.accumulate([torch.ones(1, WIDTH, device=strategy.device)] * 2)):
        strategy.backward(model(batch).sum(), model)
        measure()
    strategy.step(optimizer)
    measure()
    strategy.zero_grad(optimizer)
    ema.update()
    measure()
    return max(shares)


@pytest.mark.default_cases("ddp-2-no", "fsdp-2-bf16", "zero3-2-bf16")
@pytest.mark.parametrize("precision", ["no", "bf16"])
@every_case
def test_a_hundredth_of_the_memory_stays_at_most(backend, size, options, precision):
    options = options | TWO_BATCHES | {"mixed_precision": precision}
    assert max(on_gpus(backend, size, share_that_stays, **options)) <= 0.01


def test_pinned_memory_is_allocated_once():
    def run(strategy):
        model, optimizer = strategy.prepare(models.tiny_lm(), models.adamw)
        addresses = []
        for _ in range(3):
            offloading.train_once(strategy, model, optimizer)
            with strategy.offloaded(model):
                held = [*model.state_dict().values(), optimizer.state[model.embed.weight]["exp_avg"]]
                assert all(tensor.is_pinned() for tensor in held if tensor.ndim)
                addresses.append([tensor.data_ptr() for tensor in held if tensor.ndim])
        return addresses

    for first, *later in on_gpus("ddp", 2, run):
        assert later == [first] * 2


@pytest.mark.default_cases("ddp-2")
@every_case
def test_an_offloaded_model_can_be_read_and_not_used(backend, size, options, tmp_path):
    def run(strategy):
        offloading.assert_misuse_raises(strategy)
        offloading.assert_state_is_readable_inside(strategy, tmp_path)

    on_gpus(backend, size, run, **options)


def test_a_model_for_which_the_device_has_no_room_stays_on_the_host():
    def run(strategy):
        model, resize, taken = strategy.prepare_eval(stack()), torch.UntypedStorage.resize_, []

        def resize_twice(storage, size):
            taken.extend([size] if size else [])
            if size and len(taken) > 2:
                raise torch.OutOfMemoryError
            return resize(storage, size)

        held = memory_in_use()
        with (
            patched(torch.UntypedStorage, "resize_", resize_twice),
            pytest.raises(torch.OutOfMemoryError, match="stays on the host"),
            strategy.offloaded(model),
        ):
            pass
        assert held - memory_in_use() == MODEL_BYTES
        torch.testing.assert_close(strategy.full_state_dict(model), stack().state_dict(), rtol=0, atol=0)
        with strategy.offloaded(model):
            pass
        x = torch.ones(WIDTH)
        torch.testing.assert_close(model(x.to(strategy.device)).cpu(), stack()(x))

    on_gpus("local", 1, run)


@pytest.mark.full
def test_zenflow_leaves_the_device_and_saves_from_the_host(tmp_path):
    def run(strategy, pauses):
        before = memory_in_use()
        model, optimizer = strategy.prepare(stack())
        handle = strategy.create_checkpoint_handle(model, optimizer=optimizer)
        for step in range(5):
            strategy.backward(model(torch.ones(2, WIDTH, device=strategy.device)).sum(), model)
            strategy.step(optimizer)
            strategy.zero_grad(optimizer)
            if pauses:
                with strategy.offloaded(model):
                    assert memory_in_use() - before <= MODEL_BYTES / 100
                    handle.save(tmp_path / str(step))
                if step == 1:
                    handle.load(tmp_path / "1")
        return strategy.full_state_dict(model)

    config = zenflow.file(select_strategy="step", select_interval=3)
    runs = [on_gpus("zero2", 2, run, pauses, deepspeed_config=config)[0] for pauses in (True, False)]
    torch.testing.assert_close(*runs, rtol=0, atol=0)
