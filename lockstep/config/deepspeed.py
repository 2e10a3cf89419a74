"""`deepspeed_config`: DeepSpeed's JSON, the keywords of Accelerate's `DeepSpeedPlugin`, or both."""

import difflib
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep.config import deepspeed_keys as keys
from lockstep.config import values
from lockstep.config.deepspeed_parallel import read_parallelism
from lockstep.config.deepspeed_precision import read_precision
from lockstep.config.deepspeed_recipes import read_optimizer, read_scheduler
from lockstep.config.deepspeed_values import engine_value, is_concrete, is_on, report_fixed
from lockstep.config.deepspeed_zero import read_zero
from lockstep.config.files import naming_file, path_of, plain_copy, read_document
from lockstep.config.options import OPTIONS
from lockstep.config.settings import DeepSpeedSettings, LossScaling
from lockstep.config.statements import Statements, refuse
from lockstep.errors import ConfigError

MAX_STRAY_KEYS = 200
FILE_KEYS = ("hf_ds_config", "deepspeed_config_file")
OFFLOAD_KEYS = {"offload_optimizer_device": "offload_optimizer", "offload_param_device": "offload_param"}
# In both vocabularies, with one meaning.
SHARED_KEYS = ("gradient_accumulation_steps", "gradient_clipping", "train_micro_batch_size_per_gpu")
LAUNCHER_KEYS = (
    "deepspeed_hostfile",
    "deepspeed_exclusion_filter",
    "deepspeed_inclusion_filter",
    "deepspeed_multinode_launcher",
)
NO_EFFECT = {
    "zero3_init_flag": "strategy.init_context() decides how a model is built",
    "zero3_save_16bit_model": "strategy.export() always writes full weights",
    "offload_optimizer_nvme_path": "it is for offload to NVMe",
    "offload_param_nvme_path": "it is for offload to NVMe",
    "is_train_batch_min": "the batch size is that of the loader you train on",
    "deepspeed_moe_layer_cls_names": keys.WHOLE_BLOCKS,
    "transformer_moe_cls_names": keys.WHOLE_BLOCKS,
}
PLUGIN_KEYS = ("zero_stage", *FILE_KEYS, *OFFLOAD_KEYS, *LAUNCHER_KEYS, *NO_EFFECT)


def inline_file(written: Mapping[str, Any], beside: Path | None) -> dict[str, Any]:
    """The keywords, with the content of the JSON file that they name in place of its path."""
    keywords = dict(written)
    for key in FILE_KEYS:
        value = keywords.get(key)
        if isinstance(value, str | os.PathLike) and not values.is_off(value):
            keywords[key] = read_document(value, beside=beside)
    return keywords


def read_deepspeed(
    written: Mapping[str, Any], said: Statements
) -> tuple[dict[str, Any], DeepSpeedSettings, LossScaling]:
    """Returns a copy of what was written that needs no file, and what it means."""
    stored = inline_file(written, path_of(written))
    block = values.as_block("deepspeed_config", stored)
    keywords = {key.lower(): value for key, value in block.items() if key.lower() in PLUGIN_KEYS}
    direct = {key: value for key, value in block.items() if key.lower() not in PLUGIN_KEYS}
    files = [keywords[key] for key in FILE_KEYS if not values.is_off(keywords.get(key))]
    if len(files) == 1 and isinstance(files[0], Mapping):
        # A script and `accelerate launch` may both name the same file.
        direct = {key: value for key, value in direct.items() if (key, value) not in files[0].items()}
    if len(files) > 1 or (files and set(direct) - set(SHARED_KEYS)):
        _check_keys(direct, said)
        raise ConfigError(
            f"deepspeed_config has DeepSpeed's settings in more than one place ({', '.join(block)}). "
            "Keep them in one file or dict."
        )
    offloads = _read_keywords(keywords, said)
    fixed = _read_batches(direct, said)
    document = files[0] if files else direct
    with naming_file(path_of(document)):
        json = _check_keys(values.as_block("DeepSpeed's config", document), said)
        fixed |= _read_batches(json, said)
        scaling = read_precision(json, said)
        _read_compile(json, said)
        read_parallelism(json, said)
        # DeepSpeed's default is no ZeRO, and Accelerate's is stage 2.
        default_stage = 0 if set(json) - set(SHARED_KEYS) else 2
        zero = read_zero(json, said, default_stage=default_stage, offloads=offloads)
        settings = DeepSpeedSettings(
            engine=_engine_keys(json, zero, said),
            optimizer=read_optimizer(json.get("optimizer"), said),
            scheduler=read_scheduler(json.get("scheduler")),
            micro_batch_size=fixed.get("micro_batch_size"),
            gradient_accumulation_steps=fixed.get("gradient_accumulation_steps"),
        )
    stored = plain_copy(stored)
    if said.options.get("max_grad_norm") == math.inf:
        # The option resolves to None, which in a copy of the config would bring this value back.
        for part in (stored, *(stored[key] for key in FILE_KEYS if isinstance(stored.get(key), dict))):
            part.pop("gradient_clipping", None)
    return stored, settings, scaling


def _read_keywords(keywords: Mapping[str, Any], said: Statements) -> dict[str, str]:
    """Returns the offload blocks that the plugin's keywords ask for."""
    offloads: dict[str, str] = {}
    for key, value in keywords.items():
        name = f"deepspeed_config.{key}"
        if key == "zero_stage" and is_concrete(value):
            said.state(key, OPTIONS[key].parse(name, value), name)
        elif values.is_off(value) or values.is_auto(value):
            # Off is Accelerate's default, which its tools write out. An option may turn it on.
            continue
        elif key in OFFLOAD_KEYS:
            if values.as_choice(name, value, ["none", "cpu", "nvme"]) == "nvme":
                raise refuse(name, "offload to NVMe", "Use 'cpu'.")
            offloads[OFFLOAD_KEYS[key]] = name
        elif key in NO_EFFECT:
            said.no_effect(name, NO_EFFECT[key])
    return offloads


def _check_keys(json: Mapping[str, Any], said: Statements) -> dict[str, Any]:
    """Refuse and report top-level keys, and return the known ones."""
    choices = [*keys.TOP_LEVEL, *PLUGIN_KEYS]
    if len(strays := json.keys() - choices) > MAX_STRAY_KEYS:
        raise ConfigError(
            f"{len(strays):,} keys are not DeepSpeed's, and at most {MAX_STRAY_KEYS} are passed over. Is this the "
            "right file?"
        )
    for key, value in json.items():
        if key in keys.REFUSED and is_on(value):
            raise refuse(key, keys.REFUSED[key])
        if key in keys.FIXED:
            report_fixed(key, value, keys.FIXED[key], said)
        if key in keys.NO_EFFECT and is_on(value):
            said.no_effect(key, keys.NO_EFFECT[key])
        if key in keys.TOP_LEVEL:
            continue
        if key in keys.ZERO_LEVEL:
            raise ConfigError(f"{key!r} belongs inside the zero_optimization block. Move it there.")
        if key in OPTIONS or key in PLUGIN_KEYS:
            raise ConfigError(f"{key!r} is not a key of DeepSpeed's JSON. Give it beside that, not inside.")
        # "auto" asks for nothing, so there even a misspelling changes no result.
        is_misspelled = not values.is_auto(value) and difflib.get_close_matches(
            key[:80].lower(), choices, cutoff=0.7
        )
        if is_misspelled or len(strays) == len(json):
            raise values.unknown("DeepSpeed key", key, choices)
        # DeepSpeed skips such keys too, so training scripts keep settings of their own in its file.
        said.no_effect(key, "neither DeepSpeed nor Lockstep knows this key")
    return {key: value for key, value in json.items() if key in keys.TOP_LEVEL}


def _read_batches(json: Mapping[str, Any], said: Statements) -> dict[str, int]:
    """State batch sizes and clipping, and return the sizes that are concrete."""
    fixed = {}
    for key, option in (
        ("train_batch_size", "global_batch_size"),
        ("train_micro_batch_size_per_gpu", "micro_batch_size"),
        ("gradient_accumulation_steps", "gradient_accumulation_steps"),
        ("sequence_parallel_size", "sequence_parallel_size"),
    ):
        if is_concrete(json.get(key)):
            fixed[option] = values.as_int(key, json[key])
            said.state(option, fixed[option], f"DeepSpeed's {key}")
    clipping = json.get("gradient_clipping")
    if is_concrete(clipping) and values.word(clipping) != "none":
        norm = 0.0 if values.is_off(clipping) else values.as_float("gradient_clipping", clipping)
        if norm < 0:
            raise values.invalid("gradient_clipping", clipping, "0 (no clipping) or more")
        if said.options.get("max_grad_norm") != math.inf:
            said.state("max_grad_norm", norm or None, f"DeepSpeed's gradient_clipping ({clipping})")
    return fixed


def _read_compile(json: Mapping[str, Any], said: Statements) -> None:
    block = values.as_block("compile", json.get("compile"))
    if is_on(block.get("deepcompile")):
        raise refuse("compile.deepcompile", "DeepCompile", "Remove it, and pass compile=True.")
    if is_on(block.get("enabled")):
        said.state("compile", True, "DeepSpeed's compile.enabled")
    elif set(block) - {"enabled", "deepcompile"} and not said.options.get("compile"):
        said.no_effect("compile", "DeepSpeed compiles nothing on this block alone; pass compile=True")


def _engine_keys(json: Mapping[str, Any], zero: dict[str, Any], said: Statements) -> dict[str, Any]:
    engine = {
        key: engine_value(key, value, keys.ENGINE[key].kind)
        for key, value in json.items()
        if key in keys.ENGINE and is_concrete(value)
    }
    name = "gradient_allreduce_op"
    if is_concrete(json.get(name)) and values.as_choice(name, json[name], ["mean", "sum"]) == "sum":
        raise refuse(name, "gradients that are summed over ranks", "Remove it.")
    name = "communication_data_type"
    if is_concrete(json.get(name)):
        written = values.word(json[name]).replace("bfp16", "bf16")
        if values.as_precision(name, written) != "no":
            said.no_effect(name, "gradients are always reduced in fp32")
    # DeepSpeed would stop at these with an assertion, once the model is built.
    factor = engine.get("gradient_predivide_factor", 1)
    if not 0 < factor < math.inf:
        raise values.invalid("gradient_predivide_factor", factor, "finite, and above 0")
    scales_early = factor != 1 or engine.get("prescale_gradients")
    if scales_early and zero["stage"] >= 2 and zero.get("reduce_scatter", True):
        raise ConfigError(
            f"{'prescale_gradients' if factor == 1 else 'gradient_predivide_factor'} is not available in "
            f"ZeRO stage {zero['stage']} with reduce_scatter. Remove it: gradients are reduced in fp32."
        )
    return engine | {"zero_optimization": zero}
