"""The `zero_optimization.zenflow` block."""

from collections.abc import Mapping
from typing import Any

from lockstep.config import values
from lockstep.config.statements import Statements, refuse
from lockstep.errors import ConfigError

NAME = "zero_optimization.zenflow"
DEFAULTS = {
    "topk_ratio": 0.1,
    "select_strategy": "auto",
    "select_interval": "auto",
    "update_interval": "auto",
    "steps_per_epoch": None,
    "full_warm_up_rounds": 0,
    "overlap_step": False,
    "offload": False,
    "auto_ratio": 0.99,
    "pt_reserved_cores_perc": 0.5,
}


def read_zenflow(zero: Mapping[str, Any], said: Statements) -> dict[str, Any]:
    """The engine's `zero_optimization` block, in which a `zenflow` block has been checked and filled in."""
    if "zenflow" not in zero:
        return dict(zero)
    written = values.as_block(NAME, zero["zenflow"])
    for key in written:
        if key not in DEFAULTS:
            raise values.unknown(f"{NAME} key", key, DEFAULTS)
    block = DEFAULTS | {key: _parse(key, value) for key, value in written.items() if value is not None}
    _check_surroundings(zero, said)
    _check_intervals(block)
    if block["offload"]:
        # DeepSpeed then steps the selected columns twice in a full update.
        raise refuse(f"{NAME}.offload", "the selective optimizer's state in host memory")
    for key, acts, reason in (
        ("steps_per_epoch", block["select_strategy"] != "step", "select_strategy is 'step'"),
        ("auto_ratio", block["update_interval"] == "auto", "update_interval is a number"),
        ("pt_reserved_cores_perc", block["overlap_step"], "overlap_step is off"),
    ):
        if block[key] != DEFAULTS[key] and not acts:
            said.no_effect(f"{NAME}.{key}", reason)
    if zero.get("overlap_comm"):
        said.no_effect("zero_optimization.overlap_comm", "under ZenFlow, gradients are reduced in step")
    return {**zero, "zenflow": block, "overlap_comm": False}


def _parse(key: str, value: Any) -> Any:
    name = f"{NAME}.{key}"
    if key == "select_strategy":
        return values.as_choice(name, value, ["auto", "step", "epoch"])
    if key in ("select_interval", "update_interval", "steps_per_epoch"):
        return DEFAULTS[key] if values.is_auto(value) else values.as_int(name, value)
    if key == "full_warm_up_rounds":
        return values.as_int(name, value, minimum=0)
    if key in ("overlap_step", "offload"):
        return values.as_bool(name, value)
    ratio = values.as_float(name, value)
    if key == "topk_ratio" and not 0 < ratio < 1:
        raise values.invalid(name, value, "above 0 and below 1")
    if not 0 <= ratio <= 1:
        raise values.invalid(name, value, "from 0 to 1")
    return ratio


def _check_surroundings(zero: Mapping[str, Any], said: Statements) -> None:
    if zero["stage"] not in (1, 2):
        raise refuse(NAME, f"ZenFlow on ZeRO stage {zero['stage']}", "Use stage 2, or remove the block.")
    if "offload_optimizer" not in zero:
        raise ConfigError(
            f'{NAME} needs the optimizer in host memory. Add "offload_optimizer": {{"device": "cpu"}} beside '
            "it, or pass offload_optimizer=True."
        )
    if said.options.get("mixed_precision") == "fp16":
        raise refuse(
            NAME, "ZenFlow in fp16", "Its selective optimizer would keep Adam's state in fp16. Use bf16."
        )
    if zero.get("reduce_scatter") is False:
        raise ConfigError(
            f"{NAME} selects its columns inside the reduce-scatter. Remove zero_optimization.reduce_scatter."
        )


def _check_intervals(block: Mapping[str, Any]) -> None:
    strategy, select, update = block["select_strategy"], block["select_interval"], block["update_interval"]
    if strategy == "auto" and select != "auto":
        raise ConfigError(
            f"{NAME}.select_interval is {select}, but select_strategy 'auto' selects once in each epoch. "
            "Remove it, or set select_strategy to 'step' or 'epoch'."
        )
    if strategy != "auto" and select == "auto":
        raise ConfigError(
            f"{NAME}.select_strategy is {strategy!r}, which needs a number of {strategy}s as select_interval."
        )
    steps = steps_between_selections(block, None)
    if steps is not None and update != "auto" and steps < update:
        raise ConfigError(
            f"{NAME} selects columns every {steps} steps, which is less than its update_interval of "
            f"{update}. Raise select_interval, or lower update_interval."
        )


def steps_between_selections(block: Mapping[str, Any], epoch_length: int | None) -> int | None:
    """None where that takes an epoch's length, and neither the block nor `epoch_length` gives one."""
    count = 1 if block["select_interval"] == "auto" else block["select_interval"]
    if block["select_strategy"] == "step":
        return count
    length = block["steps_per_epoch"] or epoch_length
    return count * length if length else None
