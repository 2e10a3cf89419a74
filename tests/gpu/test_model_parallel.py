"""Tensor, expert and pipeline parallelism on CUDA, against plain PyTorch on the CPU."""

import pytest
import torch

from tests.gpu.jobs import assert_jobs_match
from tests.support import models
from tests.support.gpu_ranks import on_gpus
from tests.support.model_parallel import KINDS, cases, job, sizes, tied_mixtral
from tests.support.parity import distance, train, train_plain


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", cases("ddp", "fsdp-tight", "zero2", "zero3-tight"))
def test_each_kind_matches(kind, backend):
    jobs = [job(tied_mixtral, optimizer=models.adamw)]
    assert_jobs_match(jobs, backend, 2, activation_checkpointing=True, fused_loss=True, **sizes(kind))


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("backend", "offloads"), [("fsdp", False), ("zero2", True)])
def test_each_kind_matches_beside_data_parallelism(kind, backend, offloads):
    assert_jobs_match([job(tied_mixtral)], backend, 4, offload_optimizer=offloads, **sizes(kind))


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_bf16_is_as_near_to_fp32_as_on_one_rank(kind):
    task = job(tied_mixtral)
    options = {"mixed_precision": "bf16", "global_batch_size": task.global_batch_size}
    split = on_gpus("ddp", 2, train, task, **sizes(kind), **options)[0]
    (alone,), exact = on_gpus("ddp", 1, train, task, **options), train_plain(task)
    assert 0 < distance(split.weights, exact.weights) <= 10 * distance(alone.weights, exact.weights)


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_gives_back_the_weights_and_generate_runs(kind, tmp_path):
    prompt = torch.tensor([[3, 4]])

    def on_rank(strategy):
        saved = strategy.prepare_eval(tied_mixtral())
        strategy.create_checkpoint_handle(saved).save(tmp_path).result()
        model = strategy.prepare_eval(tied_mixtral(initializer_range=0.01))
        strategy.create_checkpoint_handle(model).load(tmp_path)
        return model.generate(prompt.to(strategy.device), max_new_tokens=4, do_sample=False).tolist()

    expected = tied_mixtral().generate(prompt, max_new_tokens=4, do_sample=False).tolist()
    assert on_gpus("fsdp", 2, on_rank, **sizes(kind)) == [expected] * 2
