"""The blocks of DeepSpeed's JSON that choose number formats."""

from collections.abc import Mapping
from typing import Any

from lockstep.config import values
from lockstep.config.deepspeed_values import is_concrete, is_on
from lockstep.config.settings import LossScaling
from lockstep.config.statements import Statements, refuse
from lockstep.errors import ConfigError

# With DeepSpeed's defaults.
SCALING = {
    "loss_scale": 0,
    "initial_scale_power": 16,
    "loss_scale_window": 1000,
    "hysteresis": 2,
    "min_loss_scale": 1,
}
LOW_PRECISION_STATE = (
    "fp16_master_weights_and_grads",
    "bf16_master_weights_and_grads",
    "bf16_optimizer_states",
)
ALWAYS_CHECKED = "every update is checked for non-finite gradients"
NO_EFFECT = {
    "auto_cast": "floating-point inputs are always accepted",
    "consecutive_hysteresis": "hysteresis is refilled when the loss scale grows",
    "check_grad_overflow": ALWAYS_CHECKED,
    "check_overflow": ALWAYS_CHECKED,
    "immediate_grad_update": "gradients always accumulate in fp32",
    "opt_level": "it is for Apex",
    "fp16_opt_level": "it is for Apex",
}
DATA_TYPES = ("grad_accum_dtype", "param_dtype", "buffer_dtype", "keep_in_fp32_modules")


def read_precision(json: Mapping[str, Any], said: Statements) -> LossScaling:
    """State `mixed_precision`, and return the loss scaling of the fp16 block."""
    switched_off: dict[str, str] = {}
    for name, precision in (("fp16", "fp16"), ("bf16", "bf16"), ("bfloat16", "bf16")):
        block = _checked_block(name, json.get(name), said)
        if not is_concrete(block.get("enabled")):
            continue
        if values.as_bool(f"{name}.enabled", block["enabled"]):
            said.state("mixed_precision", precision, f"DeepSpeed's {name}.enabled")
        else:
            switched_off |= dict.fromkeys([precision, "fp8"] if precision == "bf16" else [precision], name)
    # Under torch_autocast, DeepSpeed wants both of its own modes off.
    if not _read_autocast(json, said) and (
        name := switched_off.get(said.options.get("mixed_precision", ""), "")
    ):
        raise ConfigError(
            f"mixed_precision={said.options['mixed_precision']!r} conflicts with DeepSpeed's {name}.enabled, "
            'which is false. Make that true or "auto", or leave mixed_precision out.'
        )
    _read_data_types(json, said)
    return _loss_scaling(values.as_block("fp16", json["fp16"])) if json.get("fp16") else LossScaling()


def _checked_block(name: str, written: Any, said: Statements) -> dict[str, Any]:
    if isinstance(written, bool | str):
        raise values.invalid(name, written, 'a block such as {"enabled": true}')
    block = values.as_block(name, written)
    known = ["enabled", *SCALING, *LOW_PRECISION_STATE, *NO_EFFECT]
    for key, value in block.items():
        if key not in known:
            raise values.unknown(f"{name} key", key, known)
        if not is_on(value) or values.is_off(block.get("enabled", "auto")):
            continue
        if key in LOW_PRECISION_STATE:
            raise refuse(f"{name}.{key}", "master weights or optimizer state below fp32")
        if key in NO_EFFECT:
            said.no_effect(f"{name}.{key}", NO_EFFECT[key])
        elif key in SCALING and name != "fp16":
            said.no_effect(f"{name}.{key}", "bf16 needs no loss scaling")
    return block


def _read_autocast(json: Mapping[str, Any], said: Statements) -> bool:
    block = values.as_block("torch_autocast", json.get("torch_autocast"))
    known = ["enabled", "dtype", "lower_precision_safe_modules"]
    for key in block:
        if key not in known:
            raise values.unknown("torch_autocast key", key, known)
    if not is_on(block.get("enabled")):
        return False
    if is_concrete(block.get("dtype")):
        precision = values.as_precision("torch_autocast.dtype", block["dtype"])
        said.state("mixed_precision", precision, "DeepSpeed's torch_autocast.dtype")
    elif "mixed_precision" not in said.options:
        raise ConfigError('torch_autocast is enabled without a type. Add "dtype", or pass mixed_precision.')
    if block.get("lower_precision_safe_modules"):
        said.no_effect("torch_autocast.lower_precision_safe_modules", "gradients are always reduced in fp32")
    return True


def _read_data_types(json: Mapping[str, Any], said: Statements) -> None:
    for key, value in values.as_block("data_types", json.get("data_types")).items():
        name = f"data_types.{key}"
        if key not in DATA_TYPES:
            raise values.unknown("data_types key", key, DATA_TYPES)
        if not is_concrete(value):
            continue
        if key != "grad_accum_dtype":
            said.no_effect(name, "mixed_precision alone sets the types")
        elif values.as_precision(name, value) != "no":
            said.no_effect(name, "gradients always accumulate in fp32")


def _loss_scaling(block: Mapping[str, Any]) -> LossScaling:
    given = SCALING | {key: value for key, value in block.items() if is_concrete(value)}
    fixed, minimum = (values.as_float(f"fp16.{key}", given[key]) for key in ("loss_scale", "min_loss_scale"))
    for key, value in (("loss_scale", fixed), ("min_loss_scale", minimum)):
        if not 0 <= value < 2.0**127:
            raise values.invalid(f"fp16.{key}", value, "finite, and 0 or more")
    power = values.as_int("fp16.initial_scale_power", given["initial_scale_power"], minimum=0, maximum=126)
    return LossScaling(
        initial=fixed or 2.0**power,
        dynamic=not fixed,
        growth_interval=values.as_int("fp16.loss_scale_window", given["loss_scale_window"]),
        hysteresis=max(values.as_int("fp16.hysteresis", given["hysteresis"], minimum=0), 1),
        minimum=minimum,
    )
