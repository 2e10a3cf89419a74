"""The options: their defaults, the values they take, and the combinations that are refused."""

import contextlib
import enum
import os
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

from lockstep.config import values
from lockstep.config.parallel_sizes import ParallelSizes
from lockstep.errors import ConfigError

BACKENDS = ("local", "ddp", "fsdp", "deepspeed")


class Option(NamedTuple):
    default: Any
    parse: Callable[[str, Any], Any]


def _device(name: str, value: Any) -> str:
    text = values.word(value)
    return text if re.fullmatch(r"cuda:\d+", text) else values.as_choice(name, value, ["auto", "cpu", "cuda"])


def _norm(name: str, value: Any) -> float:
    norm = values.as_float(name, value)
    if norm <= 0:
        raise values.invalid(name, value, "above 0 (None is no clipping, and inf turns off a file's)")
    return norm


def _recomputation(name: str, value: Any) -> bool | float | str:
    if values.word(value) == "selective":
        return "selective"
    with contextlib.suppress(ConfigError):
        return values.as_bool(name, value)
    with contextlib.suppress(ConfigError):
        if 0 <= (share := values.as_float(name, value)) <= 1:
            return share if 0 < share < 1 else bool(share)
    raise values.invalid(name, value, "true or false, 'selective', or a share of the blocks from 0 to 1")


def _limit(name: str, value: Any) -> int | None:
    return None if value is None else values.as_int(name, value)


def _flops(name: str, value: Any) -> float:
    if not 0 < (flops := values.as_float(name, value)) < float("inf"):
        raise values.invalid(name, value, "one device's operations per second, such as 989e12")
    return flops


def _backend_settings(name: str, value: Any) -> Any:
    if not isinstance(value, Mapping | str | os.PathLike):
        raise values.invalid(name, value, "a dict or a path")
    return value


def _trackers(name: str, value: Any) -> tuple[Any, ...] | None:
    given = value if isinstance(value, list | tuple) else [value]
    # Accelerate's LoggerType is an enum of the names.
    trackers = [each.value if isinstance(each, enum.Enum) else each for each in given]
    if not all(
        isinstance(each, str) or (hasattr(each, "log") and not isinstance(each, type)) for each in trackers
    ):
        raise values.invalid(
            name, value, "a name such as 'tensorboard', one of Accelerate's trackers, or a list"
        )
    return tuple(each.lower() if isinstance(each, str) else each for each in trackers) or None


def _folder(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise values.invalid(name, value, "a path")
    return str(value)


OPTIONS = {
    "backend": Option("ddp", partial(values.as_choice, choices=BACKENDS)),
    "zero_stage": Option(None, partial(values.as_int, minimum=0, maximum=3)),
    "mixed_precision": Option("no", values.as_precision),
    "gradient_accumulation_steps": Option(1, values.as_int),
    "global_batch_size": Option(None, values.as_int),
    "micro_batch_size": Option(None, values.as_int),
    "max_grad_norm": Option(None, _norm),
    "fsdp_config": Option(None, _backend_settings),
    "deepspeed_config": Option(None, _backend_settings),
    "offload_optimizer": Option(False, values.as_bool),
    "offload_parameters": Option(False, values.as_bool),
    "activation_checkpointing": Option(False, _recomputation),
    "compile": Option(False, values.as_bool),
    "fused_loss": Option(False, values.as_bool),
    "max_tokens": Option(None, values.as_int),
    "sequence_parallel_size": Option(1, values.as_int),
    "tensor_parallel_size": Option(1, values.as_int),
    "expert_parallel_size": Option(1, values.as_int),
    "pipeline_parallel_size": Option(1, values.as_int),
    "device": Option("auto", _device),
    "process_group_backend": Option("auto", partial(values.as_choice, choices=["auto", "gloo", "nccl"])),
    "seed": Option(None, partial(values.as_int, minimum=0, maximum=2**64 - 1)),
    "unused_parameters": Option("skip", partial(values.as_choice, choices=["skip", "zero"])),
    "dynamic_graph": Option(False, values.as_bool),
    "timeout": Option(1800.0, values.as_seconds),
    "log_with": Option(None, _trackers),
    "log_dir": Option(None, _folder),
    "max_skipped_updates": Option(100, _limit),
    "peak_flops": Option(None, _flops),
}

# What other libraries call the same options: too far from ours for a spelling suggestion.
OTHER_NAMES = {
    "precision": "mixed_precision",
    "bf16": "mixed_precision",
    "fp16": "mixed_precision",
    "fp8": "mixed_precision",
    "stage": "zero_stage",
    "gradient_clipping": "max_grad_norm",
    "gradient_clip_val": "max_grad_norm",
    "gradient_checkpointing": "activation_checkpointing",
    "accumulate_grad_batches": "gradient_accumulation_steps",
    "train_batch_size": "global_batch_size",
    "cpu_offload": "offload_optimizer",
    "zero_optimization": "deepspeed_config",
    "tp_size": "tensor_parallel_size",
    "autotp_size": "tensor_parallel_size",
    "ep_size": "expert_parallel_size",
    "pp_size": "pipeline_parallel_size",
    "cpu": "device",
    "accelerator": "device",
    "report_to": "log_with",
    "project_dir": "log_dir",
    "logging_dir": "log_dir",
}


def parse_options(given: Mapping[Any, Any], also: Collection[str] = ()) -> dict[str, Any]:
    """Check names and values, and drop the options given as None, but for a limit. `also` adds names to suggest."""
    for name in given:
        if name in OTHER_NAMES:
            raise ConfigError(f"Unknown option {name!r}. Did you mean {OTHER_NAMES[name]!r}?")
        if name not in OPTIONS:
            raise values.unknown("option", name, [*OPTIONS, *also])
    kept = {
        name: value for name, value in given.items() if value is not None or OPTIONS[name].parse is _limit
    }
    return {name: OPTIONS[name].parse(name, value) for name, value in kept.items()}


def check_combination(options: Mapping[str, Any]) -> None:
    """Refuse resolved options that the backend or each other rule out."""
    backend, stage = options["backend"], options["zero_stage"]
    name = f"zero{stage}" if backend == "deepspeed" else backend
    for option, able in (
        ("offload_optimizer", ["fsdp", "zero1", "zero2", "zero3"]),
        ("offload_parameters", ["fsdp", "zero3"]),
    ):
        if options[option] and name not in able:
            raise ConfigError(f"{option} is not available under {name!r}. Use one of: {', '.join(able)}.")
    for option in (f"{kind}_parallel_size" for kind in ParallelSizes._fields):
        if options[option] > 1 and backend == "local":
            raise ConfigError(
                f"{option}={options[option]} needs several ranks, and 'local' is one process. Use 'ddp', 'fsdp' or a "
                "ZeRO stage."
            )
    if options["expert_parallel_size"] > 1 and options["offload_parameters"]:
        raise ConfigError(
            "Under expert parallelism each rank's experts stay on its device, so offload_parameters would miss most "
            "of the model. Use offload_optimizer, or a larger expert_parallel_size."
        )
    if options["log_dir"] and not options["log_with"]:
        raise ConfigError(
            'log_dir is where trackers write, and there is none. Pass log_with="tensorboard" too.'
        )
    if options["process_group_backend"] == "nccl" and options["device"] == "cpu":
        raise ConfigError("process_group_backend='nccl' conflicts with device='cpu'. On CPUs, use 'gloo'.")
