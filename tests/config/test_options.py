"""Names, dicts and options."""

import dataclasses
import datetime
import json
import math
import pickle
import re

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import lockstep
from lockstep import ConfigError, StrategyConfig, load_config
from lockstep.config.options import OPTIONS
from tests.support import ROOT


@pytest.mark.parametrize(
    ("name", "backend", "stage"),
    [
        ("accelerate", "ddp", None),
        ("local", "local", None),
        ("ddp", "ddp", None),
        ("FSDP", "fsdp", None),
        ("deepspeed", "deepspeed", 2),
        *((f"zero{stage}", "deepspeed", stage) for stage in range(4)),
    ],
)
def test_a_name_chooses_its_backend(name, backend, stage):
    for spec in (name, {"type": name}, {"strategy": name}, {"strategy": {"type": name}, "epochs": 3}):
        config = load_config(spec)
        assert (config.backend, config.zero_stage) == (backend, stage)


def test_options_that_are_not_given_have_the_documented_defaults():
    page = (ROOT / "docs" / "options.md").read_text()
    table = page.partition("## Options")[2].partition("\n## ")[0]
    documented = dict(re.findall(r"^\| `(\w+)` \| `(.+?)` \|", table, re.MULTILINE))
    config = load_config()
    assert documented == {name: repr(getattr(config, name)).replace("'", '"') for name in OPTIONS}


def test_a_backends_settings_choose_it_for_accelerate():
    assert load_config(fsdp_config={"reshard_after_forward": True}).backend == "fsdp"
    assert load_config(fsdp_config={}).backend == "fsdp"
    assert load_config(deepspeed_config={"zero_stage": 1}, fsdp_config={}).zero_stage == 1
    assert load_config(zero_stage=3).backend == "deepspeed"


@pytest.mark.parametrize(
    ("option", "written", "meant"),
    [
        ("mixed_precision", torch.bfloat16, "bf16"),
        ("mixed_precision", "FP16", "fp16"),
        *(("mixed_precision", off, "no") for off in (None, False, "none", "fp32")),
        ("global_batch_size", 6.4e1, 64),
        ("timeout", datetime.timedelta(minutes=2), 120),
        ("max_grad_norm", math.inf, None),
        ("device", torch.device("cuda", 1), "cuda:1"),
        ("compile", "true", True),
        ("seed", 0, 0),
    ],
)
def test_a_value_may_be_spelled_as_frameworks_do(option, written, meant):
    assert getattr(load_config(**{option: written}), option) == meant


def test_options_replace_those_of_a_dict_or_a_config():
    assert load_config({"type": "ddp", "seed": 1}, seed=2).seed == 2
    changed = load_config(load_config("zero3", seed=1), backend="fsdp")
    assert (changed.backend, changed.zero_stage, changed.seed) == ("fsdp", None, 1)


def test_a_config_is_frozen_and_needs_no_file_once_read(tmp_path):
    file = tmp_path / "zero.json"
    file.write_text(json.dumps({"zero_optimization": {"stage": 3}, "gradient_clipping": 2}))
    config = load_config(deepspeed_config=file)
    file.unlink()
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.seed = 1
    copy = load_config(pickle.loads(pickle.dumps(config)), seed=1)
    assert (copy.zero_stage, copy.max_grad_norm, copy.seed) == (3, 2, 1)
    assert dataclasses.replace(config, seed=1) == copy


def test_a_frameworks_file_works_as_written(tmp_path):
    (tmp_path / "zero.json").write_text('{"zero_optimization": {"stage": 3}}')
    file = tmp_path / "model.yaml"
    file.write_text(
        "epochs: 2\nstrategy: {type: accelerate, mixed_precision: bf16, fsdp_config: {sharding_strategy: 2}}"
    )
    config = load_config(file)
    assert (config.backend, config.mixed_precision, config.fsdp.reshard_after_forward) == (
        "fsdp",
        "bf16",
        False,
    )
    file.write_text("strategy:\n  type: accelerate\n  deepspeed_config: zero.json\n")
    assert load_config(file).zero_stage == 3
    file.write_text("strategy: accelerate\nmixed_precision: bf16\n")
    assert load_config(file).notes == (
        "mixed_precision, beside strategy, has no effect: Lockstep reads only what is under strategy.",
    )


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("fspd", {}, "Unknown strategy 'fspd'. Did you mean 'fsdp'"),
        ("zero-3", {}, "Did you mean 'zero3'"),
        ("horovod", {}, "Valid names: accelerate, ddp"),
        ({"type": "dpp"}, {}, "Did you mean 'ddp'"),
        ({"tpye": "ddp"}, {}, "Did you mean 'type'"),
        ({"type": "ddp", "mixed_precison": "bf16"}, {}, "Did you mean 'mixed_precision'"),
        (
            "ddp",
            {"global_batchsize": 8},
            "Unknown option 'global_batchsize'. Did you mean 'global_batch_size'",
        ),
        ("ddp", {"precision": "bf16"}, "Did you mean 'mixed_precision'"),
        ("ddp", {"mixed_precision": "bf61"}, "Did you mean 'bf16'"),
        ("ddp", {"mixed_precision": "fp4"}, "can't be 'fp4'"),
        ("ddp", {"activation_checkpointing": 1.5}, "'selective', or a share of the blocks from 0 to 1"),
        ("ddp", {"activation_checkpointing": "some"}, "'selective', or a share of the blocks from 0 to 1"),
        ("ddp", {"gradient_accumulation_steps": 0}, "at least 1, but it is 0"),
        ("ddp", {"gradient_accumulation_steps": True}, "whole number"),
        ("ddp", {"global_batch_size": 2.5}, "whole number"),
        ("ddp", {"max_grad_norm": math.nan}, "max_grad_norm must be a number"),
        ("ddp", {"max_grad_norm": 0}, "above 0"),
        ("ddp", {"timeout": -1}, "positive number of seconds"),
        ("ddp", {"global_batch_size": 10, "micro_batch_size": 4}, "not a multiple.* 8 or 12"),
        ("ddp", {"zero_stage": 2}, "'ddp'.*conflicts with the option zero_stage"),
        ("ddp", {"offload_optimizer": True}, "not available under 'ddp'. Use one of: fsdp"),
        ("ddp", {"device": "cpu", "process_group_backend": "nccl"}, "use 'gloo'"),
        ("zero2", {"offload_parameters": True}, "not available under 'zero2'"),
        ("zero2", {"zero_stage": 3}, "zero_stage=3 conflicts with the strategy 'zero2'"),
        ("fsdp", {"fsdp_config": True}, "a dict or a path"),
        ("local", {"sequence_parallel_size": 2}, "needs several ranks"),
        ("accelerate", {"fsdp_config": {"version": 2}, "deepspeed_config": {"zero_stage": 2}}, "conflicts"),
        (3, {}, "a name, a dict, a path or a StrategyConfig"),
    ],
)
def test_a_mistake_is_named_and_starts_nothing(spec, options, message):
    with pytest.raises(ConfigError, match=message):
        lockstep.create_strategy(spec, **options)
    assert not dist.is_initialized()


def test_the_constructors_check_their_options_too():
    for construct in (lockstep.AccelerateStrategy, lockstep.LocalStrategy):
        with pytest.raises(ConfigError, match="Did you mean 'seed'"):
            construct(sead=1)
    with pytest.raises(ConfigError, match="Did you mean 'fsdp'"):
        StrategyConfig(backend="fspd")


def test_accelerate_strategy_takes_one_accumulation_step_as_not_given():
    written = {"zero_stage": 1, "gradient_accumulation_steps": 4}
    with lockstep.AccelerateStrategy(None, 1, None, written, device="cpu") as strategy:
        assert strategy.gradient_accumulation_steps == 4


def test_a_global_batch_that_is_no_multiple_of_the_loaders_is_refused_and_changes_nothing():
    with lockstep.create_strategy("local", device="cpu", global_batch_size=10) as strategy:
        # It is fine for evaluation.
        misfit = strategy.prepare_loader(DataLoader(range(20), batch_size=4))
        with pytest.raises(
            ConfigError,
            match=r"global_batch_size=10.*not a multiple of the micro-batch size, 4\. Make it 8 or 12",
        ):
            strategy.accumulate(misfit)
        assert (misfit.epoch, len(list(misfit))) == (0, 5)
        loader = strategy.prepare_loader(DataLoader(range(20), batch_size=5))
        assert [len(window) for window in strategy.accumulate(loader)] == [2, 2]
