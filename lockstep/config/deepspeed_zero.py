"""The `zero_optimization` block."""

from collections.abc import Mapping
from typing import Any

from lockstep.config import deepspeed_keys as keys
from lockstep.config import values
from lockstep.config.deepspeed_values import engine_value, is_concrete, is_on, report_fixed
from lockstep.config.files import plain_copy
from lockstep.config.options import OPTIONS
from lockstep.config.statements import Statements, refuse
from lockstep.config.zenflow import read_zenflow
from lockstep.errors import ConfigError

# Each offload block with: its option, its old switch, and the first stage that has it.
OFFLOADS = {
    "offload_optimizer": ("offload_optimizer", "cpu_offload", 1),
    "offload_param": ("offload_parameters", "cpu_offload_param", 3),
}


def read_zero(
    json: Mapping[str, Any], said: Statements, *, default_stage: int, offloads: Mapping[str, str]
) -> dict[str, Any]:
    """The block for the engine. `offloads` names the plugin keywords that ask for an offload block."""
    written = json.get("zero_optimization")
    # Before there were stages, it was a switch for what is now stage 1.
    block, names = _canonical({"stage": int(written)} if isinstance(written, bool) else written)
    if is_concrete(block.get("stage")):
        stage = OPTIONS["zero_stage"].parse(names["stage"], block["stage"])
        said.state("zero_stage", stage, f"DeepSpeed's {names['stage']}")
    stage = said.options.setdefault("zero_stage", 2 if "stage" in block else default_stage)

    zero: dict[str, Any] = {"stage": stage}
    for key, value in block.items():
        name = names[key]
        if key in keys.ZERO_REFUSED and is_on(value):
            raise refuse(name, keys.ZERO_REFUSED[key])
        if key in keys.ZERO_PARALLEL:
            if is_on(value) and values.as_float(name, value) > 1:
                reason = f"{keys.ZERO_PARALLEL[key]} changes no result, and ZeRO shards over all ranks"
                said.no_effect(name, f"{reason}; to shard within machines, use fsdp with HYBRID_SHARD")
        elif key in keys.ZERO_NO_EFFECT and is_on(value):
            said.no_effect(name, keys.ZERO_NO_EFFECT[key])
        elif key in keys.ZERO_FIXED:
            report_fixed(name, value, keys.ZERO_FIXED[key], said)
        elif key in keys.ZERO and is_concrete(value):
            kind, stages = keys.ZERO[key]
            zero[key] = plain_copy(engine_value(name, value, kind))
            if stage not in stages and zero[key] is not False:
                said.no_effect(name, f"ZeRO stage {stage} has no use for it")
        elif key in keys.SIZED_BY_WIDTH and values.is_auto(value):
            zero[key] = "auto"
    if zero.get("reduce_bucket_size") == 0:
        raise values.invalid(names["reduce_bucket_size"], 0, "above 0")
    if stage in keys.FLAT and zero.get("allgather_bucket_size", 0) % 2:
        raise values.invalid(names["allgather_bucket_size"], zero["allgather_bucket_size"], "even")
    for key in OFFLOADS:
        if offload := _read_offload(key, block, names, said, offloads.get(key)):
            zero[key] = offload
    return read_zenflow(zero, said)


def _canonical(written: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """The block under today's keys, and the full name of each as it was written."""
    block: dict[str, Any] = {}
    names: dict[str, str] = {}
    for spelling, value in values.as_block("zero_optimization", written).items():
        if spelling not in keys.ZERO_LEVEL:
            if spelling in keys.TOP_LEVEL:
                raise ConfigError(f"{spelling!r} belongs outside the zero_optimization block. Move it there.")
            raise values.unknown("zero_optimization key", spelling, keys.ZERO_LEVEL)
        key = keys.ZERO_SPELLINGS.get(spelling, spelling)
        if key in block and block[key] != value:
            raise ConfigError(
                f"{names[key]} is {block[key]!r}, but {spelling}, which is the same setting, is {value!r}. "
                "Keep one."
            )
        block[key], names[key] = value, f"zero_optimization.{spelling}"
    return block, names


def _read_offload(
    key: str, zero: Mapping[str, Any], names: Mapping[str, str], said: Statements, keyword: str | None
) -> dict[str, Any] | None:
    option, old_switch, first_stage = OFFLOADS[key]
    name = f"zero_optimization.{key}"
    block = values.as_block(name, zero.get(key))
    known = ["device", "ratio", "pin_memory", "super_offload", "cpuadam_cores_perc", *keys.NVME_ONLY]
    for inner in block:
        if inner not in known:
            raise values.unknown(f"{name} key", inner, known)

    wishes = {keyword: True} if keyword else {}
    if is_concrete(block.get("device")):
        device = "none" if values.is_off(block["device"]) else block["device"]
        if values.as_choice(f"{name}.device", device, ["none", "cpu", "nvme"]) == "nvme":
            raise refuse(f"{name}.device", "offload to NVMe", "Use 'cpu'.")
        wishes[f"{name}.device"] = values.word(device) == "cpu"
    if is_concrete(zero.get(old_switch)):
        wishes[names[old_switch]] = values.as_bool(names[old_switch], zero[old_switch])
    stage = said.options["zero_stage"]
    for source, wish in wishes.items():
        if stage >= first_stage:
            said.state(option, wish, source)
        elif wish:
            # DeepSpeed passes over it too, and many files that work there carry it.
            said.no_effect(source, f"ZeRO stage {stage} has no such offload")
    if not said.options.get(option):
        return None

    if is_concrete(block.get("ratio")) and values.as_float(f"{name}.ratio", block["ratio"]) != 1:
        raise refuse(f"{name}.ratio", "partial offload", "Remove it, or make it 1.")
    if is_on(block.get("super_offload")):
        raise refuse(f"{name}.super_offload", "SuperOffload")
    if is_concrete(zero.get("cpu_offload_use_pin_memory")):
        block.setdefault("pin_memory", zero["cpu_offload_use_pin_memory"])
    offload: dict[str, Any] = {"device": "cpu"}
    for inner, value in block.items():
        if inner == "pin_memory" and is_concrete(value):
            offload[inner] = values.as_bool(f"{name}.{inner}", value)
        elif inner == "cpuadam_cores_perc" and is_on(value):
            said.no_effect(f"{name}.{inner}", "it is for SuperOffload")
        elif inner in keys.NVME_ONLY and is_on(value):
            said.no_effect(f"{name}.{inner}", "it is for offload to NVMe")
    return offload
