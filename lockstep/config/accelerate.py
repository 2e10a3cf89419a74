"""The YAML that `accelerate config` writes."""

from collections.abc import Mapping
from typing import Any

from lockstep.config import values
from lockstep.config.deepspeed import inline_file
from lockstep.config.files import ConfigFile, path_of
from lockstep.config.statements import Statements, refuse
from lockstep.errors import ConfigError

# For `accelerate launch`, which has acted on them by the time a rank runs.
LAUNCHER_KEYS = (
    "compute_environment",
    "num_processes",
    "num_machines",
    "machine_rank",
    "gpu_ids",
    "main_process_ip",
    "main_process_port",
    "main_training_function",
    "rdzv_backend",
    "rdzv_conf",
    "same_network",
    "enable_cpu_affinity",
    "num_cpu_threads_per_process",
    "mpirun_config",
    "command_file",
    "commands",
    "tpu_name",
    "tpu_zone",
    "tpu_env",
    "tpu_vm",
    "tpu_use_sudo",
)
NO_EFFECT = {
    "debug": "ranks that are in different calls are always reported",
    "downcast_bf16": "it is for TPUs",
    "fp8_config": "the option mixed_precision alone chooses fp8, with torchao's row-wise recipe",
    "ipex_config": "Accelerate no longer has it",
    "megatron_lm_config": "distributed_type is not MEGATRON_LM",
}
KEYS = (
    "distributed_type",
    "mixed_precision",
    "fp16",
    "use_cpu",
    "gradient_accumulation_steps",
    "fsdp_config",
    "deepspeed_config",
    "parallelism_config",
    "tp_config",
    "dynamo_config",
    "dynamo_backend",
    "tpu_use_cluster",
    *LAUNCHER_KEYS,
    *NO_EFFECT,
)

BACKENDS = {
    "no": "local",
    "multi_gpu": "ddp",
    "multi_cpu": "ddp",
    "fsdp": "fsdp",
    "deepspeed": "deepspeed",
    "tp": "ddp",
}
REFUSED_TYPES = {
    "megatron_lm": "Megatron-LM",
    "mps": "MPS devices",
    **dict.fromkeys(["xla", "tpu"], "TPUs (XLA)"),
    **{
        f"multi_{name}": f"{name.upper()} devices"
        for name in ("xpu", "npu", "mlu", "musa", "sdaa", "hpu", "neuron")
    },
}

REFUSED_SIZES = {"cp_size": "context parallelism"}
SIZE_OPTIONS = {
    "sp_size": "sequence_parallel_size",
    "tp_size": "tensor_parallel_size",
    "ep_size": "expert_parallel_size",
    "pp_size": "pipeline_parallel_size",
}
SIZES = ("dp_replicate_size", "dp_shard_size", *REFUSED_SIZES, *SIZE_OPTIONS)
SP_DETAILS = ("sp_backend", "sp_seq_length", "sp_seq_length_is_variable", "sp_attn_implementation")
PARALLELISM_KEYS = (*SIZES, *SP_DETAILS, "cp_backend", "cp_comm_strategy")
DYNAMO_KEYS = ("backend", "mode", "use_fullgraph", "use_dynamic", "use_regional_compilation", "options")


def read_accelerate(written: Mapping[str, Any], said: Statements, source: str) -> None:
    """State what the settings say. `source` tells, in a conflict, where they are from.

    Accelerate's tools write out every switch that is off, so such a one leaves the option open.
    """
    given = _unprefixed("accelerate", written, "", KEYS)
    if "sagemaker" in values.word(given.get("compute_environment")):
        raise refuse("compute_environment", "launching on SageMaker", "Use LOCAL_MACHINE.")
    if not values.is_off(given.get("tpu_use_cluster")):
        raise refuse("tpu_use_cluster", "TPUs (XLA)")
    backend = _read_backend(given, said, source)

    precision = values.as_precision("mixed_precision", given.get("mixed_precision"))
    if precision != "no":
        said.state("mixed_precision", precision, f"mixed_precision in {source}")
    if values.as_bool("fp16", given.get("fp16")):
        said.state("mixed_precision", "fp16", f"fp16 in {source}")
    if values.as_bool("use_cpu", given.get("use_cpu")):
        said.state("device", "cpu", f"use_cpu in {source}")
    steps = given.get("gradient_accumulation_steps")
    if steps is not None and not values.is_auto(steps):
        steps = values.as_int("gradient_accumulation_steps", steps)
        said.state("gradient_accumulation_steps", steps, f"gradient_accumulation_steps in {source}")
    for key, reason in NO_EFFECT.items():
        if not values.is_off(given.get(key)):
            said.no_effect(key, reason)
    _read_dynamo(given, said, source)

    blocks = {key: values.as_block(key, given.get(key)) for key in ("fsdp_config", "deepspeed_config")}
    if (shard_size := _read_parallelism(given, said, source)) and backend == "fsdp":
        blocks["fsdp_config"].setdefault("shard_size", shard_size)
    elif shard_size and shard_size > 1:
        said.no_effect("parallelism_config.dp_shard_size", "distributed_type is not FSDP")
    path = path_of(written)
    for key, block in blocks.items():
        if block and key != f"{backend}_config":
            said.no_effect(key, f"distributed_type is not {key.removesuffix('_config').upper()}")
        elif block:
            block = inline_file(block, path) if backend == "deepspeed" else block
            said.add_settings(key, ConfigFile(block, path) if path else block, source)


def _unprefixed(name: str, written: Any, prefix: str, known: tuple[str, ...]) -> dict[str, Any]:
    block: dict[str, Any] = {}
    for spelling, value in values.as_block(name, written).items():
        key = spelling.lower().removeprefix(prefix)
        if key not in known:
            raise values.unknown(f"{name} key", spelling, [prefix + key for key in known])
        if key in block:
            raise ConfigError(f"duplicate key {spelling!r}, in two spellings. Keep one.")
        block[key] = value
    return block


def _read_backend(given: Mapping[str, Any], said: Statements, source: str) -> str | None:
    written = given.get("distributed_type")
    if written is None:
        filled = [name for name in ("fsdp", "deepspeed") if given.get(f"{name}_config")]
        for name in filled:
            said.state("backend", name, f"{name}_config in {source}")
        return filled[0] if filled else None
    kind = "no" if values.is_off(written) else values.word(written).removeprefix("distributedtype.")
    if kind in REFUSED_TYPES:
        advice = "Use MULTI_GPU, FSDP or DEEPSPEED."
        raise refuse(f"distributed_type {kind.upper()}", REFUSED_TYPES[kind], advice)
    backend = BACKENDS.get(kind) or values.as_choice("distributed_type", written, BACKENDS)
    if kind == "no":
        said.options.setdefault("backend", backend)
    else:
        said.state("backend", backend, f"distributed_type {kind.upper()} in {source}")
    if kind == "multi_cpu":
        said.state("device", "cpu", f"distributed_type MULTI_CPU in {source}")
    return backend


def _read_dynamo(given: Mapping[str, Any], said: Statements, source: str) -> None:
    dynamo = _unprefixed("dynamo_config", given.get("dynamo_config"), "dynamo_", DYNAMO_KEYS)
    backend = dynamo.pop("backend", given.get("dynamo_backend"))
    if values.is_off(backend):
        return
    if values.word(backend) != "inductor":
        raise refuse(f"dynamo_backend {backend}", "a compiler other than Inductor", "Use INDUCTOR or NO.")
    said.state("compile", True, f"dynamo_backend in {source}")
    for key, value in dynamo.items():
        if key != "use_regional_compilation" and not values.is_off(value) and values.word(value) != "default":
            said.no_effect(f"dynamo_{key}", "each repeated block is compiled with torch's defaults")


def _read_parallelism(given: Mapping[str, Any], said: Statements, source: str) -> int | None:
    """Returns the ranks that share one copy of the model, where there are to be several copies."""
    prefix = "parallelism_config_"
    block = _unprefixed("parallelism_config", given.get("parallelism_config"), prefix, PARALLELISM_KEYS)
    sizes = {key: values.as_int(prefix + key, block.get(key) or 1) for key in SIZES}
    for key, feature in REFUSED_SIZES.items():
        if sizes[key] > 1:
            advice = "Make it 1. For long sequences, use sequence_parallel_size."
            raise refuse(f"{prefix}{key}={sizes[key]}", feature, advice)
    for key, option in SIZE_OPTIONS.items():
        if sizes[key] > 1:
            said.state(option, sizes[key], f"{prefix}{key} in {source}")
    older = _unprefixed("tp_config", given.get("tp_config"), "", ("tp_size",))
    if (size := values.as_int("tp_config.tp_size", older.get("tp_size") or 1)) > 1:
        said.state("tensor_parallel_size", size, f"tp_config.tp_size in {source}")
    is_tp = values.word(given.get("distributed_type")).removeprefix("distributedtype.") == "tp"
    if is_tp and "tensor_parallel_size" not in said.options:
        raise ConfigError("distributed_type TP needs a size. Add tp_config: {tp_size: N}, or use MULTI_GPU.")
    if sizes["sp_size"] > 1:
        for key in SP_DETAILS:
            if key in block:
                said.no_effect(prefix + key, "Lockstep's sequence parallelism takes any length and backend")
    # With one copy, dp_shard_size is a count of processes, and so the launcher's.
    return sizes["dp_shard_size"] if sizes["dp_replicate_size"] > 1 else None
