"""The arguments of `Accelerator` that choose a backend, as options of a strategy."""

import contextlib
from typing import Any

from accelerate import ParallelismConfig
from accelerate.utils import (
    AutocastKwargs,
    DistributedDataParallelKwargs,
    InitProcessGroupKwargs,
    ProfileKwargs,
)

from lockstep.config import load_config
from lockstep.errors import ConfigError, warn
from lockstep.strategies.base import DistributedStrategy

# Accelerate itself gets none of these.
TAKEN = (
    "mixed_precision cpu deepspeed_plugin deepspeed_plugins fsdp_plugin dynamo_backend dynamo_plugin "
    "megatron_lm_plugin torch_tp_plugin parallelism_config"
)
WRAP_POLICIES = {
    "transformer_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
    "size_based_auto_wrap_policy": "SIZE_BASED_WRAP",
}


def unsupported(what: str, advice: str = "Leave it out.") -> ConfigError:
    return ConfigError(f"Lockstep's Accelerator has no {what}. {advice}")


def strategy_options(given: dict[str, Any], strategy: Any) -> dict[str, Any]:
    if given.get("megatron_lm_plugin") is not None:
        raise unsupported("megatron_lm_plugin", "Give the strategy a tensor_parallel_size.")
    if given.get("torch_tp_plugin") is not None:
        raise unsupported("torch_tp_plugin", "Pass parallelism_config=ParallelismConfig(tp_size=...).")
    options: dict[str, Any] = {"device": "cpu" if given.get("cpu") else None}
    if given.get("mixed_precision") is not None:
        options["mixed_precision"] = str(given["mixed_precision"])
    if (plugin := given.get("deepspeed_plugin") or given.get("deepspeed_plugins")) is not None:
        options["deepspeed_config"] = _deepspeed_config(plugin)
    if given.get("fsdp_plugin") is not None:
        options["fsdp_config"] = _fsdp_config(given["fsdp_plugin"])
    if (sizes := given.get("parallelism_config")) is not None:
        options |= _parallel_options(sizes, options.get("fsdp_config", {}))
    compiler = getattr(given.get("dynamo_plugin"), "backend", None) or given.get("dynamo_backend")
    compiler = str(getattr(compiler, "value", compiler)).lower()
    if compiler not in ("no", "none") and not getattr(given.get("dynamo_plugin"), "disable", False):
        if compiler != "inductor":
            raise unsupported(f"dynamo_backend={compiler!r}", "Use 'inductor'.")
        options["compile"] = True
    for handler in given.get("kwargs_handlers") or ():
        if _is_fp8_recipe(handler):
            _check_fp8_recipe(handler, options.setdefault("mixed_precision", "fp8"))
        else:
            options |= _from_handler(handler)
    # The script's bf16 is what fp8 computes everything else in.
    if options.get("mixed_precision") == "bf16" and _asks_for_fp8(strategy):
        del options["mixed_precision"]
    return options


def own_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """Those for Accelerate itself, which must not convert any layer."""
    own = {name: value for name, value in given.items() if name not in TAKEN.split()}
    if own.get("kwargs_handlers"):
        own["kwargs_handlers"] = [each for each in own["kwargs_handlers"] if not _is_fp8_recipe(each)]
    return own


def _is_fp8_recipe(handler: Any) -> bool:
    return any(kind.__name__.endswith("RecipeKwargs") for kind in type(handler).__mro__)


def _check_fp8_recipe(handler: Any, precision: str) -> None:
    name = type(handler).__name__
    if precision != "fp8":
        raise ConfigError(f"{name} is for mixed_precision='fp8', not {precision!r}. Remove one of them.")
    if getattr(handler, "module_filter_func", None):
        raise unsupported("module_filter_func", "Leave it out: fp8 takes the blocks' large linear layers.")
    warn(f"The settings of {name} have no effect: fp8 always has torchao's row-wise recipe.")


def _asks_for_fp8(strategy: Any) -> bool:
    if isinstance(strategy, DistributedStrategy):
        return strategy.config.mixed_precision == "fp8"
    # What is wrong with it is reported once it has all its options.
    with contextlib.suppress(ConfigError):
        return strategy is not None and load_config(strategy).mixed_precision == "fp8"
    return False


def _parallel_options(sizes: Any, fsdp_config: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(sizes, ParallelismConfig):
        raise ConfigError(f"parallelism_config must be Accelerate's ParallelismConfig, not {sizes!r}.")
    for name in ("cp_size", "sp_size"):
        if getattr(sizes, name) > 1:
            raise unsupported(f"{name} above 1", "Lockstep's own loop has sequence_parallel_size.")
    if getattr(sizes.tp_handler, "enable_async_tp", False):
        raise unsupported("enable_async_tp")
    options: dict[str, Any] = {"tensor_parallel_size": sizes.tp_size} if sizes.tp_size > 1 else {}
    if sizes.dp_replicate_size > 1 and (sizes.dp_shard_size > 1 or fsdp_config):
        options["fsdp_config"] = fsdp_config | {"shard_size": sizes.dp_shard_size}
    return options


def check_layout(sizes: Any, strategy: DistributedStrategy) -> None:
    """Data-parallel sizes that are both 1 are left to the launcher."""
    if sizes is None or (count := sizes.dp_replicate_size * sizes.dp_shard_size) == 1:
        return
    if count != strategy.data_parallel_size():
        raise ConfigError(
            f"parallelism_config has dp_replicate_size x dp_shard_size = {count}, but {strategy.size()} ranks make "
            f"{strategy.data_parallel_size()} data-parallel ones. Make them agree, or leave both sizes out."
        )
    if strategy.backend == "ddp" and sizes.dp_shard_size > 1:
        raise ConfigError(
            "dp_shard_size asks for sharding, and the backend is DDP. Pass strategy='fsdp' too."
        )
    if strategy.backend == "fsdp" and strategy.training.mesh.shard.size != sizes.dp_shard_size:
        raise ConfigError(
            f"dp_shard_size is {sizes.dp_shard_size}, but the strategy shards over "
            f"{strategy.training.mesh.shard.size} ranks. Make them agree, or use strategy='ddp'."
        )


def _from_handler(handler: Any) -> dict[str, Any]:
    if isinstance(handler, InitProcessGroupKwargs):
        if handler.init_method:
            raise unsupported("init_method", "Set MASTER_ADDR and MASTER_PORT.")
        # Its default is "nccl", on any device.
        return {
            "timeout": handler.timeout,
            "process_group_backend": "gloo" if handler.backend == "gloo" else None,
        }
    # DDP's other settings only tune what Lockstep does by itself, as finding unused parameters.
    if isinstance(handler, DistributedDataParallelKwargs) and handler.comm_hook.value != "no":
        raise unsupported("comm_hook, which would change the result")
    if not isinstance(handler, AutocastKwargs | DistributedDataParallelKwargs | ProfileKwargs):
        raise unsupported(type(handler).__name__)
    return {}


def _deepspeed_config(plugin: Any) -> dict[str, Any]:
    if isinstance(plugin, dict):
        raise unsupported("dict of DeepSpeed plugins", "Give one: it serves every model.")
    config = dict(plugin.deepspeed_config)
    # The plugin adds these to every config.
    config.pop("steps_per_print", None)
    zero = config["zero_optimization"] = dict(config["zero_optimization"])
    if not zero.get("stage3_gather_16bit_weights_on_model_save"):
        zero.pop("stage3_gather_16bit_weights_on_model_save", None)
    return config


def _fsdp_config(plugin: Any) -> dict[str, Any]:
    policy, reshards = plugin.auto_wrap_policy, plugin.sharding_strategy or plugin.reshard_after_forward
    config = {
        "reshard_after_forward" if isinstance(reshards, bool) else "sharding_strategy": getattr(
            reshards, "name", reshards
        ),
        "offload_params": getattr(
            plugin.cpu_offload, "offload_params", type(plugin.cpu_offload).__name__ == "CPUOffloadPolicy"
        ),
        "auto_wrap_policy": WRAP_POLICIES.get(getattr(policy, "__name__", ""), policy),
        "transformer_layer_cls_to_wrap": plugin.transformer_cls_names_to_wrap,
        "min_num_params": plugin.min_num_params,
        "activation_checkpointing": plugin.activation_checkpointing,
        "activation_checkpointing_offload": getattr(plugin, "activation_checkpointing_offload", None),
        "forward_prefetch": plugin.forward_prefetch,
        "ignored_modules": plugin.ignored_modules,
    }
    if dtype := getattr(plugin.mixed_precision_policy, "param_dtype", None):
        config["mixed_precision"] = {"torch.bfloat16": "bf16", "torch.float16": "fp16"}.get(str(dtype))
    return {key: value for key, value in config.items() if value or key == "reshard_after_forward"} or {
        "version": 2
    }
