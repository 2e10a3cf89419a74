"""The settings that `accelerate launch` hands to its ranks, put back in the shape of its YAML."""

import itertools
import os
from pathlib import Path
from typing import Any

import psutil

from lockstep.config import values
from lockstep.config.accelerate import DYNAMO_KEYS, PARALLELISM_KEYS
from lockstep.config.files import read_document

# The launcher exports these whether or not the user chose them.
FSDP_DEFAULTS = {
    "version": "1",
    "sharding_strategy": "full_shard",
    "reshard_after_forward": "true",
    "offload_params": "false",
    "min_num_params": "100000000",
    "auto_wrap_policy": None,
    "transformer_cls_to_wrap": None,
    "backward_prefetch": None,
    "state_dict_type": None,
    "forward_prefetch": "false",
    "use_orig_params": "true",
    "cpu_ram_efficient_loading": "true",
    "sync_module_states": "true",
    "activation_checkpointing": "false",
    "activation_checkpointing_offload": "false",
    "ignored_modules": None,
}
DEEPSPEED_VARIABLES = {
    "zero_stage": "ACCELERATE_DEEPSPEED_ZERO_STAGE",
    "gradient_accumulation_steps": "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
    "gradient_clipping": "ACCELERATE_GRADIENT_CLIPPING",
    "offload_optimizer_device": "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE",
    "offload_param_device": "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE",
    "zero3_init_flag": "ACCELERATE_DEEPSPEED_ZERO3_INIT",
    "zero3_save_16bit_model": "ACCELERATE_DEEPSPEED_ZERO3_SAVE_16BIT_MODEL",
    "deepspeed_config_file": "ACCELERATE_DEEPSPEED_CONFIG_FILE",
    "deepspeed_moe_layer_cls_names": "ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES",
}


def launch_settings(*, has_fsdp_config: bool) -> dict[str, Any]:
    """Empty outside `accelerate launch`. Its defaults give way to an `fsdp_config` from the script."""
    settings: dict[str, Any] = _read(
        {"mixed_precision": "ACCELERATE_MIXED_PRECISION", "use_cpu": "ACCELERATE_USE_CPU"}
    )
    if recipe := [name for name in os.environ if name.startswith("ACCELERATE_FP8_")]:
        settings["fp8_config"] = _read(
            {name.removeprefix("ACCELERATE_FP8_").lower(): name for name in recipe}
        )
    if dynamo := _read({key: f"ACCELERATE_DYNAMO_{key.upper()}" for key in DYNAMO_KEYS}):
        settings["dynamo_config"] = dynamo
    if _is_set("ACCELERATE_USE_PARALLELISM_CONFIG"):
        variables = {key: f"PARALLELISM_CONFIG_{key.upper()}" for key in PARALLELISM_KEYS}
        settings["parallelism_config"] = _read(variables)
    if _is_set("ACCELERATE_USE_MEGATRON_LM"):
        settings["distributed_type"] = "MEGATRON_LM"
    elif _is_set("ACCELERATE_USE_FSDP"):
        settings |= {"distributed_type": "FSDP", "fsdp_config": _fsdp_settings(has_fsdp_config)}
    elif _is_set("ACCELERATE_USE_DEEPSPEED"):
        settings |= {"distributed_type": "DEEPSPEED", "deepspeed_config": _deepspeed_settings()}
    else:
        settings |= _read({"gradient_accumulation_steps": "ACCELERATE_GRADIENT_ACCUMULATION_STEPS"})
    return settings


def _is_set(variable: str) -> bool:
    return not values.is_off(os.environ.get(variable))


def _read(variables: dict[str, str]) -> dict[str, Any]:
    found = {key: os.environ.get(variable, "") for key, variable in variables.items()}
    return {key: value for key, value in found.items() if value.lower() not in ("", "none")}


def _fsdp_settings(has_fsdp_config: bool) -> dict[str, Any]:
    found = _read({key: f"FSDP_{key.upper()}" for key in FSDP_DEFAULTS})
    chosen = {key: value for key, value in found.items() if not values.same(value, FSDP_DEFAULTS[key])}
    if not has_fsdp_config and not chosen.keys() & {"sharding_strategy", "reshard_after_forward"}:
        # This default may well be the user's choice, and it is what they get from Accelerate.
        chosen["reshard_after_forward"] = "true"
    return {f"fsdp_{key}": value for key, value in chosen.items()}


def _deepspeed_settings() -> dict[str, Any]:
    settings = _read(DEEPSPEED_VARIABLES)
    if path := settings.get("deepspeed_config_file"):
        beside = None if os.path.exists(path) else _launchers_yaml()
        settings["deepspeed_config_file"] = read_document(path, beside=beside)
    return settings


def _launchers_yaml() -> Path | None:
    """No variable names the YAML, against which a relative path is to be tried. The command line does."""
    try:
        for process in psutil.Process().parents():
            words = [part for word in process.cmdline() for part in word.split("=", 1)]
            for flag, value in itertools.pairwise(words):
                if flag in ("--config_file", "--config-file"):
                    return Path(value)
    except psutil.Error:
        pass
    return None
