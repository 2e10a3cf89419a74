"""Promise 2 on CUDA, and what saving, loading and exporting cost the device."""

import dataclasses
import functools
import itertools

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import lockstep
from tests.gpu.jobs import MODEL_BYTES, WIDTH, stack
from tests.gpu.layouts import LAYOUTS, OFFLOADS, every_layout
from tests.support import models
from tests.support.checkpoints import (
    ADAMW,
    Box,
    Counting,
    Trainee,
    counted_step,
    files_in,
    flip_bit,
    identical,
    joined,
)
from tests.support.gpu_activity import peak_growth
from tests.support.gpu_ranks import on_gpus
from tests.support.parity import assert_matches, distance
from tests.support.ranks import DISTRIBUTED, on_ranks
from tests.support.traffic import Traffic

PLACES = {f"{backend}-{size}": functools.partial(on_gpus, backend, size) for backend, size in LAYOUTS}
PLACES |= {
    f"{name}-offloaded": functools.partial(on_gpus, OFFLOADS[name][0], 2, **OFFLOADS[name][1])
    for name in ("zero2", "zero3-both", "fsdp")
}
PLACES["cpu"] = functools.partial(on_ranks, "fsdp", 3)
# Three apart, so that backend and world size both change.
RING = list(zip(PLACES, itertools.islice(itertools.cycle(PLACES), 3, None), strict=False))


def leg(strategy, root, updates):
    trainee = Trainee.of(strategy)
    checkpoints = lockstep.CheckpointManager(trainee.handle, root)
    step = checkpoints.resume()
    run = trainee.train(updates)
    if updates:
        checkpoints.save(step + updates)
        # The save is of the state before this.
        trainee.train(1)
    return run


@pytest.mark.default_cases("fsdp-1-zero1-2", "zero3-1-fsdp-tight-2", "zero2-offloaded-cpu", "cpu-ddp-2")
@pytest.mark.parametrize(("saver", "loader"), RING)
def test_a_background_save_resumes_elsewhere_to_match_an_unbroken_run(saver, loader, tmp_path):
    before = PLACES[saver](leg, tmp_path, 4, global_batch_size=12)[0]
    after = PLACES[loader](leg, tmp_path, None, global_batch_size=12)[0]
    assert len(after.losses) == 2
    assert_matches(joined(before, after), ADAMW)


@pytest.mark.parametrize("backend", ["local", "fsdp"])
def test_a_background_save_holds_the_state_as_of_the_call(backend, tmp_path):
    def run(strategy):
        job = Counting(strategy, width=4096)
        job.handle.save(tmp_path, job.advance(), wait=False)
        job.advance()
        job.assert_at(job.handle.load(tmp_path))

    on_gpus(backend, 1, run)
    assert counted_step(tmp_path) == 1


@pytest.mark.default_cases("ddp-2", "fsdp-1", "zero3-tight-1")
@every_layout
def test_a_resume_restores_the_devices_rng_state_and_is_bit_exact(backend, size, tmp_path):
    def run(strategy):
        job = dataclasses.replace(ADAMW, build=functools.partial(models.tiny_lm, dropout=0.3))
        trainee = Trainee.of(strategy, job, shuffle=True)
        trainee.train(2)
        trainee.handle.save(tmp_path)
        unbroken = trainee.train(2)
        trainee.handle.load(tmp_path)
        resumed = trainee.train(2)
        assert (resumed.losses, resumed.norms) == (unbroken.losses, unbroken.norms)
        assert identical(resumed.weights, unbroken.weights)

    on_gpus(backend, size, run, global_batch_size=12, mixed_precision="bf16", seed=3)


def advance(strategy, model, optimizer):
    strategy.backward(model(torch.ones(2, WIDTH, device=strategy.device)).square().sum(), model)
    strategy.step(optimizer)
    strategy.zero_grad(optimizer)


def moments(optimizer):
    return [value.to("cpu", copy=True) for state in optimizer.state.values() for value in state.values()]


@pytest.mark.default_cases("ddp-1", "fsdp-2", "zero2-1", "zero3-tight-1")
@every_layout
def test_a_load_holds_no_second_copy_on_the_device_and_a_failed_one_changes_nothing(backend, size, tmp_path):
    def run(strategy):
        model, optimizer = strategy.prepare(stack(), lambda m: torch.optim.AdamW(m.parameters()))
        average = stack().to(strategy.device)
        handle = strategy.create_checkpoint_handle(model, optimizer=optimizer, average=average)
        advance(strategy, model, optimizer)
        for name in ("good", "bad"):
            handle.save(tmp_path / name)
        saved = moments(optimizer)
        if strategy.is_coordinator():
            flip_bit(max(files_in(tmp_path / "bad"), key=lambda path: path.stat().st_size))
        advance(strategy, model, optimizer)
        later, weights = moments(optimizer), strategy.full_state_dict(model)

        with pytest.raises(lockstep.CheckpointError, match="damaged"):
            handle.load(tmp_path / "bad")
        assert all(map(torch.equal, moments(optimizer), later))
        assert identical(strategy.full_state_dict(model), weights)

        # Gloo needs scratch memory to share new weights, as after each update.
        growth = -peak_growth(lambda: handle.load(tmp_path / "good", only=["model"]))
        growth += peak_growth(lambda: handle.load(tmp_path / "good"))
        assert all(map(torch.equal, moments(optimizer), saved))
        return growth

    assert max(on_gpus(backend, size, run)) < MODEL_BYTES / 10


def test_an_object_gets_its_tensors_back_on_the_device_also_when_a_load_is_undone(tmp_path):
    class Picky(Box):
        def load_state_dict(self, state):
            if state == "refused":
                raise ValueError(state)

    def run(strategy):
        box, picky = Box(torch.ones(3, device=strategy.device)), Picky("accepted")
        model, _ = strategy.prepare(nn.Linear(1, 1), models.sgd)
        handle = strategy.create_checkpoint_handle(model, box=box, picky=picky)
        handle.save(tmp_path / "good")
        picky.value = "refused"
        handle.save(tmp_path / "bad")
        box.value, picky.value = box.value + 1, "accepted"
        with pytest.raises(lockstep.CheckpointError, match="nothing was changed"):
            handle.load(tmp_path / "bad")
        undone = box.value
        handle.load(tmp_path / "good")
        return [(value.device.type, value.tolist()) for value in (undone, box.value)]

    assert on_gpus("local", 1, run) == [[("cuda", [2, 2, 2]), ("cuda", [1, 1, 1])]]


@pytest.mark.default_cases("local-1", "fsdp-tight-2", "zero3-1")
@every_layout
def test_an_export_is_the_trained_model(backend, size, tmp_path):
    job = dataclasses.replace(ADAMW, build=models.tiny_llama, epochs=1)

    def run(strategy):
        trainee = Trainee.of(strategy, job)
        trained = trainee.train()
        strategy.export(trainee.model, tmp_path)
        return trained

    trained = on_gpus(backend, size, run, global_batch_size=12)[0]
    assert_matches(trained, job)
    assert distance(type(job.build()).from_pretrained(tmp_path).state_dict(), trained.weights) == 0


@pytest.mark.default_cases("zero1-*", "fsdp-*offload*")
@pytest.mark.parametrize(
    ("backend", "options"),
    [*((name, {}) for name in DISTRIBUTED), OFFLOADS["fsdp"], OFFLOADS["zero2"]],
    ids=str,
)
def test_whole_weights_travel_over_nccl(backend, options, tmp_path):
    def run(strategy):
        model, optimizer = strategy.prepare(stack(), models.sgd)
        advance(strategy, model, optimizer)
        doubled = {key: 2 * value for key, value in stack().state_dict().items()}
        with Traffic() as traffic:
            strategy.load_full_state_dict(model, doubled if strategy.is_coordinator() else None)
            state = strategy.full_state_dict(model)
            strategy.export(model, tmp_path)
            strategy.extract_model_for_serialization(model)
            strategy.sync_model(model)
            strategy.sync_optimizer(optimizer)
        assert not state or identical(state, doubled)
        assert identical(load_file(tmp_path / "model.safetensors"), doubled)
        return traffic.bytes_by_device

    for sent in on_gpus(backend, 2, run, process_group_backend="nccl", **options):
        assert sent["cpu"] < MODEL_BYTES / 20
        assert sent["cuda"] >= MODEL_BYTES
