"""Offload keeps the numbers, frees the device, and leaves a model that is called like any other."""

import copy

import pytest
import torch
from torch.utils.data import default_collate

from tests.gpu.jobs import JOBS, MODEL_BYTES, WIDTH, assert_jobs_match, stack
from tests.gpu.layouts import OFFLOADS, every_layout, every_offload
from tests.support import models, zenflow
from tests.support.gpu_activity import memory_in_use
from tests.support.gpu_ranks import on_gpus
from tests.support.parity import distance
from tests.support.ranks import on_ranks

PROMPT = torch.arange(1, 6)[None]


@pytest.mark.default_cases("zero1-2", "zero3-both-1", "fsdp-1")
@every_offload
def test_offloaded_training_matches_plain_pytorch(backend, options, size):
    assert_jobs_match(JOBS, backend, size, activation_checkpointing=size == 2, **options)


@pytest.mark.parametrize("backend", ["zero2", "zero3"])
def test_offload_without_pinned_memory_matches_too(backend):
    host = {"device": "cpu", "pin_memory": False}
    zero = {"stage": int(backend[-1]), "offload_optimizer": host}
    if backend == "zero3":
        zero["offload_param"] = host
    assert_jobs_match(JOBS[:2], backend, 1, deepspeed_config={"zero_optimization": zero})


@pytest.mark.default_cases("1-fsdp", "2-zero3-both")
@pytest.mark.parametrize("name", ["fsdp", "zero3-both"])
@pytest.mark.parametrize("size", [1, 2])
def test_a_wholly_offloaded_model_leaves_the_device_between_updates(name, size):
    def run(strategy):
        x = torch.ones(2, WIDTH, device=strategy.device)
        # cuBLAS allocates its workspaces, one for each thread, at their first products.
        stack().to(strategy.device)(x).sum().backward()
        before = memory_in_use()
        model, optimizer = strategy.prepare(stack(), models.adamw)
        strategy.backward(model(x).sum(), model)
        strategy.step(optimizer)
        strategy.zero_grad(optimizer)
        return memory_in_use() - before

    backend, options = OFFLOADS[name]
    # ZeRO-3 keeps its bucket, which by default would hold all of so small a model.
    bucket = {"deepspeed_config": {"zero_optimization": {"stage": 3, "reduce_bucket_size": 1000}}}
    for held in on_gpus(backend, size, run, **options | (bucket if backend == "zero3" else {})):
        assert held < MODEL_BYTES / 10


@pytest.mark.default_cases("ddp-2", "fsdp-tight-1", "zero3-tight-1")
@every_layout
def test_an_offloaded_frozen_model_rests_on_the_host(backend, size):
    def run(strategy):
        x = torch.ones(2, WIDTH, device=strategy.device)
        expected = stack().to(strategy.device)(x).detach()
        before = memory_in_use()
        model = strategy.prepare_eval(stack(), offload=True)
        return distance(model(x), expected), memory_in_use() - before

    for difference, held in on_gpus(backend, size, run):
        assert difference < 1e-5
        assert held < MODEL_BYTES / 10


def assert_usable_by_its_device(strategy, model):
    plain = models.tiny_llama().eval()
    devices = {model.device, model.model.device, *(parameter.device for parameter in model.parameters())}
    assert devices == {strategy.device}
    batch = default_collate(models.token_rows(2))
    loss = model(**{key: value.to(model.device) for key, value in batch.items()}).loss
    assert distance(loss.detach(), plain(**batch).loss.detach()) < 1e-5
    settings = {"max_new_tokens": 4, "do_sample": False}
    generated = model.generate(PROMPT.to(model.device), **settings)
    assert generated.tolist() == plain.generate(PROMPT, **settings).tolist()
    assert model.device == strategy.device
    whole = strategy.extract_model_for_serialization(model)
    assert whole is None or whole.device.type == "cpu"


@pytest.mark.default_cases("zero2-1", "zero3-parameters-2", "fsdp-1")
@every_offload
def test_an_offloaded_model_names_the_device_that_it_computes_on(backend, options, size):
    def run(strategy):
        assert_usable_by_its_device(strategy, strategy.prepare(models.tiny_llama().eval(), models.sgd)[0])

    on_gpus(backend, size, run, **options)


@pytest.mark.default_cases("local-1", "fsdp-1", "zero3-1")
@every_layout
def test_an_offloaded_frozen_model_names_it_too(backend, size):
    def run(strategy):
        assert_usable_by_its_device(strategy, strategy.prepare_eval(models.tiny_llama(), offload=True))

    on_gpus(backend, size, run)


def test_copies_of_an_offloaded_model_and_a_released_one_say_where_they_are():
    def run(strategy):
        model = strategy.prepare_eval(stack(), offload=True)
        tensors = [*copy.deepcopy(model).parameters(), *model.state_dict().values()]
        strategy.release(model)
        return {tensor.device.type for tensor in [*tensors, *model.parameters()]}

    assert on_gpus("ddp", 1, run) == [{"cpu"}]


@pytest.mark.default_cases("True-1")
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("overlaps", [False, True])
def test_zenflow_takes_the_steps_that_it_takes_on_the_cpu_and_resumes(overlaps, size, tmp_path):
    case = zenflow.Case(zenflow.file(overlap_step=overlaps))

    def run(strategy):
        loop = zenflow.Loop(strategy, case)
        loop.run(4)
        loop.handle.save(tmp_path / strategy.device.type)
        losses = [result.loss for result in loop.run(5).results]
        loop.handle.load(tmp_path / strategy.device.type)
        assert [result.loss for result in loop.run(5).results] == losses
        return losses

    expected = on_ranks("zero2", size, run, deepspeed_config=case.file)[0]
    assert distance(on_gpus("zero2", size, run, deepspeed_config=case.file)[0], expected) < 1e-5
