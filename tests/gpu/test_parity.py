"""Promise 1 on CUDA: the same numbers as plain PyTorch on the CPU."""

import dataclasses

import pytest
import torch

import lockstep
from tests.gpu.jobs import CLIPPED, JOBS, assert_jobs_match
from tests.gpu.layouts import LAYOUTS, every_layout
from tests.support import gpus, models, sequence
from tests.support.edits import normalize_tied_rows
from tests.support.gather_for_loss import joined_jobs, train_joined
from tests.support.gpu_ranks import on_gpus
from tests.support.less_work import BOTH
from tests.support.parity import Job, assert_matches, train
from tests.support.ranks import DISTRIBUTED, every_way
from tests.support.stacks import Level, on_two_views, stack_job


@pytest.mark.default_cases("ddp-2", "fsdp-tight-2", "zero1-1", "zero2-2", "zero3-2")
@pytest.mark.parametrize(("backend", "size"), [*LAYOUTS, ("zero0", 1), ("zero0", 2)])
def test_weights_loss_and_gradient_norm_match_plain_pytorch(backend, size):
    assert_jobs_match(JOBS, backend, size)


@every_way("fsdp-tight")
def test_regrouped_rows_and_a_fused_loss_match(backend):
    jobs = [BOTH[name] for name in ("left padding", "soft-capping", "LoRA on the head")]
    assert_jobs_match(jobs, backend, 2, fused_loss=True)


@pytest.mark.default_cases("ddp", "zero3-tight")
@pytest.mark.parametrize("backend", [*DISTRIBUTED, "zero0", "fsdp-tight", "zero3-tight"])
def test_two_ranks_match_over_the_other_transport_too(backend):
    other = "gloo" if gpus.usual_transport(2) == "nccl" else "nccl"
    assert_jobs_match([CLIPPED], backend, 2, process_group_backend=other)


@pytest.mark.default_cases("fsdp-tight")
@pytest.mark.parametrize("backend", ["ddp", "zero2", "fsdp-tight", "zero3-tight"])
def test_unusual_uses_of_blocks_edits_and_joined_rows_match(backend):
    skipping = stack_job(
        [
            Level("a transposed weight", "stored on the block", "a part and then all"),
            Level("weight_norm", "in a closure", "checkpointed reentrantly", skipped_in=(1, 3)),
            Level("a parameter with no elements", "as the bias itself", "its weights afterwards", (2,)),
        ],
        on_two_views,
    )
    edited = Job(after_step=normalize_tied_rows, epochs=1, global_batch_size=8)
    joined = joined_jobs(2)

    def run(strategy):
        return [train(strategy, skipping), train(strategy, edited), *train_joined(strategy, joined)]

    runs = on_gpus(backend, 2, run, global_batch_size=8)[0]
    for trained, job in zip(runs, [skipping, edited, *joined.values()], strict=True):
        assert_matches(trained, job, resplit=False)


# Each takes another way through DeepSpeed's collectives. A bucket of one holds no parameter with another.
ZERO_SETTINGS = [
    (3, {"reduce_scatter": True, "reduce_bucket_size": 1}),
    (3, {"reduce_scatter": False, "overlap_comm": False}),
    (3, {"reduce_scatter": False, "contiguous_gradients": False}),
    (3, {"stage3_allgather_sequential": True, "stage3_max_live_parameters": 0}),
    (3, {"stage3_use_all_reduce_for_fetch_params": True, "stage3_max_live_parameters": 0}),
    (3, {"stage3_param_persistence_threshold": 20, "stage3_max_live_parameters": 0, "sub_group_size": 100}),
    (2, {"overlap_comm": True, "reduce_bucket_size": 100}),
    (2, {"reduce_scatter": False, "contiguous_gradients": False}),
    (2, {"use_multi_rank_bucket_allreduce": False, "round_robin_gradients": True}),
    (1, {"overlap_comm": True, "reduce_bucket_size": 100}),
]


@pytest.mark.default_cases("3-*fetch_params*-gloo", "2-*reduce_scatter*-gloo")
@pytest.mark.parametrize("transport", ["gloo", "nccl"])
@pytest.mark.parametrize(("stage", "settings"), ZERO_SETTINGS, ids=str)
def test_zero_matches_whatever_its_config_file_says(stage, settings, transport):
    config = {"zero_optimization": {"stage": stage} | settings}
    job = dataclasses.replace(CLIPPED, epochs=1)
    assert_jobs_match([job], f"zero{stage}", 2, deepspeed_config=config, process_group_backend=transport)


@pytest.mark.default_cases("ddp", "zero3")
@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero2", "zero3"])
def test_a_model_may_arrive_on_the_device_or_unread_from_a_file(backend, tmp_path):
    job = Job(build=models.tiny_llama, epochs=1)
    job.build().save_pretrained(tmp_path)

    def run(strategy):
        on_device = job.build().to(strategy.device)
        builders = [lambda: on_device, lambda: type(on_device).from_pretrained(tmp_path)]
        return [train(strategy, dataclasses.replace(job, build=builder)) for builder in builders]

    for trained in on_gpus(backend, 2, run, global_batch_size=12)[0]:
        assert_matches(trained, job)


def test_hybrid_sharding_matches():
    hybrid = {"sharding_strategy": "HYBRID_SHARD", "shard_size": 1}
    for offloads in (False, True):
        assert_jobs_match([CLIPPED], "fsdp", 2, fsdp_config=hybrid, offload_optimizer=offloads)


@pytest.mark.default_cases("ddp")
@pytest.mark.parametrize("backend", ["ddp", "fsdp-tight", "zero2", "zero3-tight"])
def test_sequence_parallelism_matches(backend):
    jobs = [sequence.job(), sequence.job(rows=sequence.packed_rows(9))]
    assert_jobs_match(jobs, backend, 2, sequence_parallel_size=2, activation_checkpointing=True)


@pytest.mark.full
@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero3-tight"])
def test_compiled_blocks_match(backend):
    assert_jobs_match([Job(build=models.tiny_llama, epochs=1)], backend, 1, compile=True)


@pytest.mark.default_cases("ddp-1", "fsdp-2", "zero3-tight-1")
@every_layout
def test_activation_checkpointing_replays_the_devices_dropout(backend, size):
    job = Job(build=lambda: models.tiny_lm(dropout=0.3), epochs=1)
    options = {"global_batch_size": 12, "seed": 0}
    kept, replayed = (
        on_gpus(backend, size, train, job, activation_checkpointing=choice, **options)[0]
        for choice in (False, True)
    )
    torch.testing.assert_close(replayed.weights, kept.weights, rtol=0, atol=1e-5)


@pytest.mark.parametrize("offloads", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize("backend", ["fsdp", "zero2"])
def test_owners_averages_and_partial_checkpoints_work_on_the_device(backend, offloads, tmp_path):
    def optimizers(model):
        matrices, rest = ([p for p in model.parameters() if (p.ndim == 2) == side] for side in (True, False))
        return [torch.optim.Adafactor(matrices), torch.optim.SGD(rest, lr=0.05)]

    def after_step(model, optimizer, strategy):
        if strategy:
            ema = strategy.create_ema(model, 0.5)
            ema.update()
            handle = strategy.create_checkpoint_handle(
                lockstep.trained_only(model), optimizer=optimizer, ema=ema
            )
            handle.load(handle.save(tmp_path).result())
            with ema.applied():
                assert all(tensor.is_cuda for _, tensor in strategy.iter_full_weights(model))

    job = Job(optimizer=optimizers, after_step=after_step, epochs=1)
    assert_jobs_match([job], backend, 2, offload_optimizer=offloads)
