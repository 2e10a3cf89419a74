"""The settings that `accelerate launch` exports. test_launchers.py checks that it does export them so."""

import json

import pytest

from lockstep import ConfigError, load_config
from lockstep.config import FsdpSettings
from lockstep.environment import changed_environment

ALWAYS = {"ACCELERATE_MIXED_PRECISION": "no", "ACCELERATE_DYNAMO_BACKEND": "NO"}
FSDP = {
    "ACCELERATE_USE_FSDP": "true",
    "FSDP_VERSION": "1",
    "FSDP_SHARDING_STRATEGY": "FULL_SHARD",
    "FSDP_RESHARD_AFTER_FORWARD": "true",
    "FSDP_MIN_NUM_PARAMS": "100000000.0",
    "FSDP_USE_ORIG_PARAMS": "true",
}
DEEPSPEED = {"ACCELERATE_USE_DEEPSPEED": "true"}


def launched(variables, *args, **options):
    with changed_environment(ALWAYS | variables):
        return load_config(*args, **options)


def test_the_launchers_defaults_choose_no_wrap_policy_and_are_not_reported():
    config = launched(FSDP)
    assert (config.backend, config.fsdp, config.notes) == (
        "fsdp",
        FsdpSettings(reshard_after_forward=True),
        (),
    )


def test_the_launchers_defaults_give_way_to_the_script():
    config = launched(FSDP, "fsdp", mixed_precision="bf16", fsdp_config={"reshard_after_forward": False})
    assert (config.mixed_precision, config.fsdp.reshard_after_forward) == ("bf16", False)


def test_precision_compilation_and_the_cpu_are_picked_up():
    variables = {
        "ACCELERATE_MIXED_PRECISION": "bf16",
        "ACCELERATE_DYNAMO_BACKEND": "INDUCTOR",
        "ACCELERATE_USE_CPU": "True",
    }
    config = launched(variables)
    assert (config.backend, config.mixed_precision, config.compile, config.device) == (
        "ddp",
        "bf16",
        True,
        "cpu",
    )


@pytest.mark.parametrize(
    ("variables", "spec", "message"),
    [
        (FSDP, "ddp", "'ddp'.*conflicts with distributed_type FSDP"),
        (FSDP, {"deepspeed_config": {"zero_stage": 2}}, "'fsdp'.*deepspeed_config"),
        (DEEPSPEED | {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}, "zero2", "zero_stage=2.*3"),
        ({"ACCELERATE_MIXED_PRECISION": "fp16"}, {"mixed_precision": "bf16"}, "'bf16'.*'fp16'"),
        (
            FSDP | {"FSDP_SHARDING_STRATEGY": "NO_SHARD"},
            {"fsdp_config": {"sharding_strategy": "HYBRID_SHARD"}},
            "NO_SHARD.*HYBRID_SHARD",
        ),
        ({"ACCELERATE_USE_MEGATRON_LM": "true"}, "accelerate", "Megatron"),
        ({"ACCELERATE_MIXED_PRECISION": "fp8"}, {"mixed_precision": "bf16"}, "conflicts.*fp8"),
        (
            FSDP | {"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_TP_SIZE": "2"},
            {"tensor_parallel_size": 4},
            "tensor_parallel_size=4 conflicts with parallelism_config_tp_size .* makes it 2",
        ),
    ],
)
def test_a_conflict_or_an_unsupported_setting_is_named(variables, spec, message):
    with pytest.raises(ConfigError, match=message):
        launched(variables, spec)


def test_the_launcher_fills_in_what_the_scripts_file_leaves_open():
    written = {
        "zero_optimization": {"stage": 3},
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": 1,
    }
    variables = {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4", "ACCELERATE_GRADIENT_CLIPPING": "1.0"}
    config = launched(DEEPSPEED | variables, deepspeed_config=written)
    assert (config.zero_stage, config.gradient_accumulation_steps, config.max_grad_norm) == (3, 4, 1.0)


def test_script_and_launcher_may_name_the_same_file_but_not_two(tmp_path):
    for stage in (1, 3):
        (tmp_path / f"{stage}.json").write_text(json.dumps({"zero_optimization": {"stage": stage}}))
    variables = DEEPSPEED | {"ACCELERATE_DEEPSPEED_CONFIG_FILE": str(tmp_path / "3.json")}
    assert launched(variables, tmp_path / "3.json").zero_stage == 3
    with pytest.raises(ConfigError, match="more than one place"):
        launched(variables, tmp_path / "1.json")
