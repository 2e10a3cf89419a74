"""Settings that go to an engine arrive there, and leave the numbers alone."""

import pytest

import lockstep
from lockstep.config import deepspeed_keys
from tests.support import models
from tests.support.parity import Job, assert_matches, train

JOB = Job(epochs=1, max_grad_norm=0.5)
OPTIONS = {"device": "cpu", "global_batch_size": JOB.global_batch_size, "timeout": 120}
# None of them is DeepSpeed's default.
ZERO = {
    "allgather_bucket_size": 8,
    "contiguous_gradients": False,
    "enable_sanity_checks": True,
    "overlap_comm": True,
    "parameter_alignment": True,
    "reduce_bucket_size": 100,
    "reduce_scatter": False,
    "round_robin_gradients": True,
    "stage3_allgather_sequential": True,
    "stage3_max_live_parameters": 0,
    "stage3_max_reuse_distance": 0,
    "stage3_param_persistence_threshold": 10,
    "stage3_prefetch_bucket_size": 0,
    "stage3_use_all_reduce_for_fetch_params": True,
    "sub_group_size": 50,
    "use_multi_rank_bucket_allreduce": False,
}
TOP = {"gradient_predivide_factor": 2.0, "disable_python_gc": True, "comms_logger": {"enabled": True}}


def keys_of(stage):
    return {key: value for key, value in ZERO.items() if stage in deepspeed_keys.ZERO[key].stages}


def seen_by_deepspeed(strategy):
    model, _ = strategy.prepare(JOB.build(), JOB.optimizer)
    return strategy.engine(model).config


def train_on(specs):
    def rank_main():
        outcomes = []
        for spec in specs:
            with lockstep.create_strategy(spec, **OPTIONS) as strategy:
                assert strategy.config.notes == ()
                outcomes.append(train(strategy, JOB))
        return outcomes

    for spec, run in zip(specs, lockstep.launch(rank_main, 2)[0], strict=True):
        try:
            assert_matches(run, JOB)
        except AssertionError as error:
            error.add_note(f"With {spec}")
            raise


def test_each_zero_key_that_reaches_the_engine_is_tried_here():
    assert set(ZERO) == set(deepspeed_keys.ZERO) - {"zenflow"}


@pytest.mark.default_cases("0", "2", "3")
@pytest.mark.parametrize("stage", range(4))
def test_deepspeeds_keys_reach_the_engine_and_together_match_plain_pytorch(stage):
    spec = TOP | {"zero_optimization": {"stage": stage, **keys_of(stage)}}

    def rank_main():
        with lockstep.create_strategy(spec, **OPTIONS) as strategy:
            return seen_by_deepspeed(strategy), train(strategy, JOB)

    seen, run = lockstep.launch(rank_main, 2)[0]
    assert TOP.items() <= seen.items()
    assert spec["zero_optimization"].items() <= seen["zero_optimization"].items()
    assert_matches(run, JOB)


def test_auto_bucket_sizes_reach_the_engine_from_the_models_width():
    open_sizes = dict.fromkeys(deepspeed_keys.SIZED_BY_WIDTH, "auto")
    with lockstep.create_strategy(
        {"zero_optimization": {"stage": 3, **open_sizes}}, device="cpu"
    ) as strategy:
        model, _ = strategy.prepare(models.tiny_gpt2(n_embd=20), models.sgd)
        engine = strategy.engine(model)
        assert engine.zero_reduce_bucket_size() == 20 * 20
        assert engine.zero_prefetch_bucket_size() == 360
        assert engine.zero_param_persistence_threshold() == 200


@pytest.mark.full
@pytest.mark.parametrize("stage", range(4))
def test_each_of_deepspeeds_keys_alone_matches_plain_pytorch(stage):
    specs = [{"zero_optimization": {"stage": stage, key: value}} for key, value in keys_of(stage).items()]
    unscattered = {"reduce_scatter": False} if stage else {}
    train_on([*specs, {"prescale_gradients": True, "zero_optimization": {"stage": stage, **unscattered}}])


@pytest.mark.also_freed
def test_each_sharding_strategy_and_wrap_policy_matches_plain_pytorch():
    settings = [
        {"fsdp_sharding_strategy": "FULL_SHARD", "fsdp_forward_prefetch": True},
        {"fsdp_sharding_strategy": "SHARD_GRAD_OP", "fsdp_auto_wrap_policy": "NO_WRAP"},
        {"fsdp_sharding_strategy": "NO_SHARD", "fsdp_min_num_params": 50},
        {"fsdp_sharding_strategy": "HYBRID_SHARD", "fsdp_transformer_layer_cls_to_wrap": "Block,LayerNorm"},
    ]
    train_on([{"fsdp_config": block} for block in settings])
