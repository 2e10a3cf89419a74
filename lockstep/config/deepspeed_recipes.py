"""The `optimizer` and `scheduler` blocks, checked as far as they can be without torch."""

from collections.abc import Collection
from typing import Any

from lockstep.config import values
from lockstep.config.settings import ComponentConfig
from lockstep.config.statements import Statements, refuse
from lockstep.errors import ConfigError

ADAM = ("lr", "betas", "eps", "weight_decay", "amsgrad", "maximize", "fused", "foreach")
# DeepSpeed's own additions, which no torch optimizer takes.
ADAM_SWITCHES = ("adam_w_mode", "torch_adam", "bias_correction", "fp32_optimizer_states", "set_grad_none")
# torch has none like them, so such a block only describes an optimizer that the user brings.
DEEPSPEED_ONLY = ("Lamb", "Lion", "Muon", "MuAdam", "MuAdamW", "MuSGD")
# None stands for the arguments of the torch class, which are checked when it is built.
OPTIMIZERS: dict[str, Collection[str] | None] = {
    "Adam": (*ADAM, *ADAM_SWITCHES),
    "AdamW": (*ADAM, *ADAM_SWITCHES),
    **dict.fromkeys(["ASGD", "Adadelta", "Adafactor", "Adagrad", "Adamax", "NAdam", "RAdam"]),
    **dict.fromkeys(["RMSprop", "Rprop", "SGD", *DEEPSPEED_ONLY]),
}
ONE_BIT = ("onebitadam", "onebitlamb", "zerooneadam")

WARMUP = ("warmup_num_steps", "warmup_type", "last_batch_iteration")
DEEPSPEED_SCHEDULERS = {
    "WarmupLR": (*WARMUP, "warmup_min_lr", "warmup_max_lr"),
    "WarmupDecayLR": (*WARMUP, "warmup_min_lr", "warmup_max_lr", "total_num_steps"),
    "WarmupCosineLR": (*WARMUP, "warmup_min_ratio", "cos_min_ratio", "total_num_steps"),
    "LRRangeTest": (
        *(f"lr_range_test_{name}" for name in ("min_lr", "step_size", "step_rate", "staircase")),
        "last_batch_iteration",
    ),
    "OneCycle": (
        *(f"cycle_{name}" for name in ("min_lr", "max_lr", "min_mom", "max_mom", "momentum")),
        *(f"cycle_{half}_{name}" for half in ("first", "second") for name in ("step_size", "stair_count")),
        *(f"decay_{name}" for name in ("lr_rate", "mom_rate", "step_size")),
        "last_batch_iteration",
    ),
}
SCHEDULERS: dict[str, Collection[str] | None] = {
    **DEEPSPEED_SCHEDULERS,
    **dict.fromkeys(["ConstantLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts", "CyclicLR"]),
    **dict.fromkeys(["ExponentialLR", "LinearLR", "MultiStepLR", "OneCycleLR", "PolynomialLR"]),
    **dict.fromkeys(["ReduceLROnPlateau", "StepLR"]),
}

WORDS = ("warmup_type", "mode", "anneal_strategy", "threshold_mode", "scale_mode", "ns_method")
SWITCHES = (*ADAM_SWITCHES, "amsgrad", "maximize", "nesterov", "cycle_momentum", "lr_range_test_staircase")


def read_optimizer(written: Any, said: Statements) -> ComponentConfig | None:
    block = values.as_block("optimizer", written)
    kind = values.word(block.get("type"))
    if kind in ONE_BIT:
        raise refuse(f"optimizer.type {block['type']!r}", "1-bit gradient compression", "Use 'AdamW'.")
    if block.pop("legacy_fusion", False):
        said.no_effect("optimizer.legacy_fusion", "Lockstep chooses the kernel")
    optimizer = _read_block("optimizer", block, OPTIMIZERS)
    for key, feature in (
        ("bias_correction", "Adam without bias correction"),
        ("fp32_optimizer_states", "optimizer state below fp32"),
    ):
        if optimizer and optimizer.params.get(key) is False:
            raise refuse(f"optimizer.params.{key}", feature, "Remove it.")
    return optimizer


def read_scheduler(written: Any) -> ComponentConfig | None:
    scheduler = _read_block("scheduler", values.as_block("scheduler", written), SCHEDULERS)
    if scheduler and "warmup_type" in scheduler.params:
        kind = scheduler.params["warmup_type"]
        scheduler.params["warmup_type"] = values.as_choice("warmup_type", kind, ["log", "linear", "auto"])
    return scheduler


def _read_block(
    name: str, block: dict[str, Any], types: dict[str, Collection[str] | None]
) -> ComponentConfig | None:
    if not block:
        return None
    for key in block:
        if key not in ("type", "params"):
            raise values.unknown(f"{name} key", key, ["type", "params"])
    if block.get("type") is None:
        raise ConfigError(f"The {name} block has no type. Give it one of: {', '.join(types)}.")
    spelled = {known.lower(): known for known in types}
    kind = spelled[values.as_choice(f"{name}.type", block["type"], spelled)]
    params = values.as_block(f"{name}.params", block.get("params"))
    for key in params:
        if (known := types[kind]) and key not in known:
            raise values.unknown(f"{kind} parameter", key, known)
    return ComponentConfig(
        type=kind,
        params={
            key: _parameter(f"{name}.params.{key}", key, value)
            for key, value in params.items()
            if value is not None or key == "lr"
        },
    )


def _parameter(name: str, key: str, value: Any) -> Any:
    # A rate that is null must not fall back to torch's default.
    if values.is_auto(value) or (value is None and key == "lr"):
        return "auto"
    if isinstance(value, list | tuple):
        return tuple(_parameter(name, key, item) for item in value)
    if key in WORDS or value is None:
        return value
    if key in SWITCHES or isinstance(value, bool):
        return values.as_bool(name, value)
    number = values.as_float(name, value)
    # Counts of steps must be integers, and may be written as 1e4.
    return int(number) if number.is_integer() and abs(number) >= 1 else number
