"""On CUDA, gradients are reduced while the backward pass goes on, and the first results are checked."""

import pytest
import torch
import torch.distributed as dist

import lockstep
from lockstep.patches import patched
from tests.gpu.jobs import MODEL_BYTES, WIDTH, assert_jobs_match, stack
from tests.support import models
from tests.support.gpu_activity import peak_growth
from tests.support.gpu_ranks import on_gpus
from tests.support.parity import Job

OPTIONS = {
    "deepspeed_config": {"zero_optimization": {"stage": 2, "reduce_bucket_size": 2 * WIDTH**2}},
    "process_group_backend": "nccl",
}


def test_zero2_waits_for_a_bucket_only_once_the_next_is_on_its_way():
    def run(strategy):
        model, _ = strategy.prepare(stack(), models.sgd)
        events, reduce = [], dist.reduce

        class Watched:
            def __init__(self, *args, **kwargs):
                self.work = reduce(*args, **kwargs)
                events.append("start")

            def wait(self):
                self.work.wait()
                events.append("wait")

        loss = model(torch.ones(1, WIDTH, device=strategy.device)).sum()
        with patched(dist, "reduce", Watched):
            return peak_growth(lambda: strategy.backward(loss, model)), events

    for growth, events in on_gpus("zero2", 2, run, **OPTIONS):
        assert events == ["start", *["start", "wait"] * 7, "wait"]
        # This rank's half, two buckets with the samples that check them, and one gradient.
        assert growth < MODEL_BYTES * (1 / 2 + 2 / 8 + 2 / 16 + 1 / 16)


def test_a_reduction_that_leaves_a_rank_out_is_found_in_the_first_update():
    def run(strategy):
        model, optimizer = strategy.prepare(stack(), models.sgd)
        reduce = dist.reduce
        with patched(dist, "reduce", lambda part, **options: reduce(part.clone(), **options)):
            strategy.backward(model(torch.ones(1, WIDTH, device=strategy.device)).sum(), model)
        with pytest.raises(lockstep.LockstepError, match="other sums than an all-reduce"):
            strategy.step(optimizer)

    on_gpus("zero2", 2, run, **OPTIONS)


@pytest.mark.full
@pytest.mark.parametrize("transport", ["gloo", "nccl"])
def test_hsdp_with_one_all_reduce_matches(transport):
    config = {"shard_size": 2, "sync_each_batch": True}
    assert_jobs_match(
        [Job(batch_size=1, epochs=1)], "fsdp", 4, fsdp_config=config, process_group_backend=transport
    )
