import pytest
import torch
from torch import nn

import lockstep
from tests.support import models
from tests.support.zenflow import file, strategy_for


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (file(top_k_ratio=0.1), "Unknown .*'top_k_ratio'.*topk_ratio"),
        (file(topk_ratio=1), "topk_ratio must be above 0 and below 1"),
        (file(topk_ratio=0), "topk_ratio must be above 0 and below 1"),
        (file(auto_ratio=2), "auto_ratio must be from 0 to 1"),
        (file(select_strategy="epochs"), "select_strategy can't be 'epochs'"),
        (file(select_interval=8), "select_interval is 8, but select_strategy 'auto'"),
        (file(select_strategy="step"), "needs a number of steps"),
        (file(select_strategy="epoch", select_interval="auto"), "needs a number of epochs"),
        (file(select_strategy="step", select_interval=2), "every 2 steps.*update_interval of 3"),
        (file(steps_per_epoch=2), "every 2 steps.*update_interval of 3"),
        (file(update_interval=0), "update_interval must be a whole number"),
        (file(update_interval="often"), "update_interval must be a whole number"),
        (file(full_warm_up_rounds=-1), "full_warm_up_rounds must be a whole number"),
        (file(overlap_step="maybe"), "overlap_step must be true or false"),
        (file(offload=True), r"zenflow\.offload asks for"),
        (file(stage=0), "stage 0"),
        (file(stage=3), "stage 3"),
        (file(zero={"offload_optimizer": {"device": "none"}}), "needs the optimizer in host memory"),
        (file(zero={"reduce_scatter": False}), "reduce_scatter"),
        (file(zero={"zenflow": True}), "zenflow must be a block"),
        (file(top={"fp16": {"enabled": True}}), "ZenFlow in fp16"),
    ],
)
def test_a_bad_block_is_refused_before_anything_starts(config, message):
    with pytest.raises(lockstep.ConfigError, match=message):
        lockstep.load_config("deepspeed", deepspeed_config=config)


def test_options_count_as_the_file_does():
    with pytest.raises(lockstep.ConfigError, match="ZenFlow in fp16"):
        lockstep.load_config("deepspeed", deepspeed_config=file(), mixed_precision="fp16")
    bare = {"zero_optimization": {"stage": 2, "zenflow": {}}}
    assert lockstep.load_config("zero2", deepspeed_config=bare, offload_optimizer=True).deepspeed.zenflow


def test_the_defaults_are_deepspeeds():
    from deepspeed.runtime.zenflow.zenflow_config import ZenFlowConfig

    config = lockstep.load_config("deepspeed", deepspeed_config=file(zero={"zenflow": {}}))
    assert config.deepspeed.zenflow == {
        key: field.default for key, field in ZenFlowConfig.model_fields.items()
    }


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (file(select_strategy="step", select_interval=4, steps_per_epoch=5), "steps_per_epoch"),
        (file(auto_ratio=0.5), "auto_ratio"),
        (file(pt_reserved_cores_perc=0.1), "pt_reserved_cores_perc"),
        (file(zero={"overlap_comm": True}), "overlap_comm"),
    ],
)
def test_a_key_that_cannot_act_is_reported(config, key):
    (note,) = lockstep.load_config("deepspeed", deepspeed_config=config).notes
    assert f"{key} has no effect" in note


def stepped(model):
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(5)).sum().backward()
    optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (models.sgd, "the optimizer is SGD"),
        (lambda m: torch.optim.AdamW(m.parameters(), amsgrad=True), "amsgrad"),
        (lambda m: torch.optim.AdamW(m.parameters(), maximize=True), "maximize"),
        (lambda m: torch.optim.Adam(m.parameters(), weight_decay=0.1), "not decoupled"),
        (stepped, "already has state"),
    ],
)
def test_an_optimizer_that_zenflow_would_replace_is_refused(build, message):
    config = {"zero_optimization": file()["zero_optimization"]}
    with strategy_for(config) as strategy, pytest.raises(lockstep.ConfigError, match=message):
        strategy.prepare(models.mlp(), build)


def test_a_group_too_small_for_the_ranks_is_refused():
    def prepare():
        with strategy_for(file()) as strategy:
            strategy.prepare(nn.Linear(2, 9, bias=False))

    with pytest.raises(lockstep.ConfigError, match=r"6 elements.*columns of 9"):
        lockstep.launch(prepare, 3)
