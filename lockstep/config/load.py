"""From a name, a dict or a file to a `StrategyConfig`."""

import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep.config import accelerate, deepspeed, deepspeed_keys, fsdp, names, values
from lockstep.config.accelerate_launch import launch_settings
from lockstep.config.files import naming_file, path_of, read_document
from lockstep.config.options import OPTIONS, parse_options
from lockstep.config.statements import Statements
from lockstep.config.strategy_config import StrategyConfig
from lockstep.errors import ConfigError, suggest

Spec = str | os.PathLike[str] | Mapping[str, Any] | StrategyConfig

# The kinds of dict or file, each with its keys. The first wins a tie.
VOCABULARIES = {
    "options": ("type", "strategy", *OPTIONS),
    "accelerate": accelerate.KEYS,
    "deepspeed_config": (*deepspeed_keys.TOP_LEVEL, *deepspeed.PLUGIN_KEYS),
    "fsdp_config": (*fsdp.KEYS, *(f"fsdp_{key}" for key in fsdp.KEYS)),
}


def load_config(spec: Spec = "accelerate", **options: Any) -> StrategyConfig:
    """Resolve a strategy's name, dict or file, and the options, without starting anything. Not collective.

    Args:
        spec: As for `create_strategy`.
        **options: Any field of `StrategyConfig`. They replace those in a dict or a `StrategyConfig`, and must
            agree with what a name, a DeepSpeed file, an `accelerate` file or `accelerate launch` says.

    Raises:
        ConfigError: A file can't be read, or an option is unknown, malformed or conflicting.

    Examples:
        >>> config = load_config({"type": "zero3", "mixed_precision": "bf16"}, global_batch_size=64)
        >>> config.backend, config.zero_stage, config.mixed_precision, config.global_batch_size
        ('deepspeed', 3, 'bf16', 64)
    """
    given = parse_options(options)
    if isinstance(spec, StrategyConfig):
        return _override(spec, given)
    said = Statements(given)
    registered = _read_spec(spec, said)
    if settings := launch_settings(has_fsdp_config=bool(said.options.get("fsdp_config"))):
        with naming_file("accelerate launch"):
            accelerate.read_accelerate(settings, said, "the launcher's settings")
    return StrategyConfig(type=registered, notes=tuple(said.notes), **said.options)


def _override(config: StrategyConfig, given: dict[str, Any]) -> StrategyConfig:
    if not given:
        return config
    # An option at its default must not get in the way of a file that is given now.
    kept = {
        name: getattr(config, name)
        for name, option in OPTIONS.items()
        if getattr(config, name) != option.default
    }
    if given.get("backend", config.backend) != config.backend:
        kept.pop("zero_stage", None)
    return StrategyConfig(type=config.type, notes=config.notes, **kept | given)


def _read_spec(
    spec: Any, said: Statements, beside: Path | None = None, *, nested: bool = False
) -> str | None:
    """State what the spec says, and return its name if that is a registered one."""
    if isinstance(spec, str) and (spec in names.registered or values.word(spec) in names.BUILT_IN):
        return _read_name(spec, said)
    if isinstance(spec, str) and not (os.path.isfile(spec) or Path(spec).suffix or os.sep in spec):
        return _read_name(spec, said)
    if isinstance(spec, str | os.PathLike):
        spec = read_document(spec, beside=beside)
    if not isinstance(spec, Mapping):
        raise ConfigError(
            f"A strategy is a name, a dict, a path or a StrategyConfig, not {reprlib.repr(spec)}. "
            'Call it as lockstep.create_strategy("fsdp", mixed_precision="bf16").'
        )
    path = path_of(spec)
    with naming_file(path):
        if "strategy" in spec and "type" not in spec and not nested:
            return _read_framework_config(spec, said)
        kind = _kind(spec)
        if kind == "options":
            return _read_options(spec, said, path or beside)
        if kind == "accelerate":
            accelerate.read_accelerate(spec, said, "the accelerate config")
        else:
            said.add_settings(kind, spec, "the strategy's own settings")
    return None


def _kind(spec: Mapping[str, Any]) -> str:
    keys = {key.lower() for key in values.as_block("The config", spec)}
    if "type" in keys or (not keys and path_of(spec) is None):
        return "options"
    if "distributed_type" in keys:
        return "accelerate"
    # These are blocks for DeepSpeed, and switches for the others.
    if any(isinstance(spec.get(key), Mapping) for key in ("compile", "activation_checkpointing", "fp16")):
        return "deepspeed_config"
    known = {kind: len(keys.intersection(vocabulary)) for kind, vocabulary in VOCABULARIES.items()}
    if not any(known.values()):
        everything = {key for vocabulary in VOCABULARIES.values() for key in vocabulary}
        hint = suggest(min(keys), everything) if keys else ""
        raise ConfigError(
            f"None of the keys {reprlib.repr(sorted(keys))} is DeepSpeed's, Accelerate's or Lockstep's. "
            + (hint if hint.startswith("Did") else 'The smallest config is {"type": "ddp"}.')
        )
    return max(known, key=known.__getitem__)


def _read_name(name: Any, said: Statements) -> str | None:
    if isinstance(name, str) and name in names.registered:
        return name
    if values.word(name) not in names.BUILT_IN:
        raise values.unknown("strategy", name, [*names.BUILT_IN, *names.registered])
    for option, value in names.BUILT_IN[values.word(name)].items():
        said.state(option, value, f"the strategy {name!r}")
    return None


def _read_framework_config(spec: Mapping[str, Any], said: Statements) -> str | None:
    for key in spec:
        if key in OPTIONS and key not in ("backend", "seed"):
            said.no_effect(f"{key}, beside strategy,", "Lockstep reads only what is under strategy")
    inner = spec["strategy"]
    if not isinstance(inner, str | os.PathLike | Mapping):
        raise values.invalid("strategy", inner, "a name, a path or a block with a type")
    return _read_spec(inner, said, path_of(spec), nested=True)


def _read_options(spec: Mapping[str, Any], said: Statements, path: Path | None) -> str | None:
    written = values.as_block("The config", spec)
    name = written.pop("type", "accelerate")
    for option, value in parse_options(written, also=["type"]).items():
        if option not in said.options:
            is_path = option.endswith("_config") and not isinstance(value, Mapping)
            value = read_document(value, beside=path) if is_path else value
            if option == "deepspeed_config" and not is_path:
                value = deepspeed.inline_file(value, path)
            said.options[option] = value
    return _read_name(name, said)
