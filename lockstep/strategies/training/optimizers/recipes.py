"""Making an optimizer from whatever `prepare` was given."""

import dataclasses
import functools
import inspect
import math
import reprlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from lockstep.config import ComponentConfig, StrategyConfig, values
from lockstep.config.deepspeed_recipes import ADAM_SWITCHES, DEEPSPEED_ONLY
from lockstep.errors import ConfigError

RIGHT_CALLS = (
    "Call it as prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4)), "
    "as prepare(model, lambda m: torch.optim.AdamW(m.parameters(), lr=1e-4)), "
    'or as prepare(model, {"optimizer": {"type": "adamw"}}, 1e-4).'
)

TORCH_OPTIMIZERS: dict[str, type[Optimizer]] = {
    name.lower(): member
    for name, member in vars(torch.optim).items()
    if isinstance(member, type) and issubclass(member, Optimizer) and member is not Optimizer
}


def build_optimizer(
    model: torch.nn.Module, recipe: Any, base_learning_rate: float | None, config: StrategyConfig
) -> Optimizer | list[Optimizer]:
    """`recipe` is an optimizer or a list, a function of the model, a trainer config, or None for the file's block."""
    rate = None if base_learning_rate is None else _as_rate("base_learning_rate", base_learning_rate)
    block = config.deepspeed.optimizer if config.deepspeed else None
    if recipe is None:
        if block is None:
            raise ConfigError(
                f"prepare got no optimizer, and no DeepSpeed config has an optimizer block. {RIGHT_CALLS} "
                "For a model that is not trained, call prepare_eval(model)."
            )
        return _from_block(model, block, rate)
    if _is_built(recipe) or callable(recipe):
        built = recipe if _is_built(recipe) else _from_function(model, recipe)
        if rate is not None and not any(_some_group_has(each, "lr", rate) for each in as_list(built)):
            raise ConfigError(
                f"base_learning_rate is {rate}, but the optimizer's own rate is "
                f"{_settings(as_list(built)[0], 'lr')[0]}. Leave base_learning_rate out: it is for an optimizer that "
                "prepare builds from a config."
            )
    else:
        built = _from_trainer_config(model, recipe, rate)
    if block:
        for optimizer in as_list(built):
            _check_against_block(optimizer, block)
    return list(built) if isinstance(built, tuple) else built


def as_list(optimizers: Any) -> list[Any]:
    return list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]


def _is_built(given: Any) -> bool:
    return bool(as_list(given)) and all(isinstance(member, Optimizer) for member in as_list(given))


def _from_function(model: torch.nn.Module, function: Any) -> Any:
    inner = function.func if isinstance(function, functools.partial) else function
    if isinstance(inner, torch.nn.Module):
        raise ConfigError(f"prepare takes one model, but its second argument is a module too. {RIGHT_CALLS}")
    if isinstance(inner, type) and issubclass(inner, Optimizer):
        raise ConfigError(f"prepare got the class {inner.__name__} in place of an optimizer. {RIGHT_CALLS}")
    optimizer = function(model)
    if not _is_built(optimizer):
        raise ConfigError(
            f"The function given to prepare returned {reprlib.repr(optimizer)}, not an optimizer. "
            f"{RIGHT_CALLS}"
        )
    return optimizer


def _from_trainer_config(model: torch.nn.Module, trainer: Any, rate: float | None) -> Optimizer:
    written = _member(trainer, "optimizer")
    # A scheduler has an `optimizer` too.
    if written is None or isinstance(written, Optimizer):
        raise ConfigError(
            "prepare's second argument must be an optimizer, a function that makes one, or a trainer config "
            f"with an `optimizer`, but it is {reprlib.repr(trainer)}. {RIGHT_CALLS}"
        )
    arguments = {key: value for key, value in _as_dict(written).items() if value is not None}
    if "type" not in arguments:
        raise ConfigError(f"The trainer config's optimizer has no type: {written!r}. {RIGHT_CALLS}")
    kind = TORCH_OPTIMIZERS[values.as_choice("optimizer.type", arguments.pop("type"), TORCH_OPTIMIZERS)]
    if "lr" not in arguments and rate is None:
        own_rate = _member(trainer, "learning_rate")
        rate = None if own_rate is None or values.is_auto(own_rate) else _as_rate("learning_rate", own_rate)
    arguments["lr"] = _agreed_rate(arguments.get("lr", "auto"), rate, "the trainer config's optimizer")
    return _construct(kind, model, arguments)


def _member(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)


def _as_dict(written: Any) -> dict[str, Any]:
    if isinstance(written, str):
        return {"type": written}
    if isinstance(written, Mapping):
        return dict(written)
    if dataclasses.is_dataclass(written):
        names = [field.name for field in dataclasses.fields(written)]
    else:
        # Settings may also be plain attributes of the class.
        own = {**vars(type(written)), **getattr(written, "__dict__", {})}
        names = [name for name in own if not name.startswith(("_", "model_"))]
    return {
        name: getattr(written, name) for name in ["type", *names] if not callable(getattr(written, name, len))
    }


def _from_block(model: torch.nn.Module, block: ComponentConfig, rate: float | None) -> Optimizer:
    if block.type in DEEPSPEED_ONLY:
        raise ConfigError(
            f"The DeepSpeed config's optimizer.type is {block.type!r}, which Lockstep can't build: it is "
            "DeepSpeed's own. Pass prepare an optimizer of that type, or change the block to 'AdamW'."
        )
    arguments = _concrete_arguments(block)
    if "lr" in block.params or rate is not None:
        arguments["lr"] = _agreed_rate(
            block.params.get("lr", "auto"), rate, "the DeepSpeed config's optimizer"
        )
    # DeepSpeed's kernels, and what transformers puts for "auto", have no decay, where torch's AdamW has.
    if block.type in ("Adam", "AdamW") and (
        "weight_decay" in block.params or not block.params.get("torch_adam")
    ):
        arguments.setdefault("weight_decay", 0.0)
    return _construct(TORCH_OPTIMIZERS[_meaning(block).lower()], model, arguments)


def _meaning(block: ComponentConfig) -> str:
    """DeepSpeed's Adam decouples its weight decay unless told not to."""
    return "AdamW" if block.type == "Adam" and block.params.get("adam_w_mode", True) else block.type


def _concrete_arguments(block: ComponentConfig) -> dict[str, Any]:
    return {key: value for key, value in block.params.items() if value != "auto" and key not in ADAM_SWITCHES}


def _as_rate(name: str, value: Any) -> float:
    try:
        rate = values.as_float(name, value)
    except ConfigError as error:
        raise ConfigError(f"{error} {RIGHT_CALLS}") from None
    if not 0 <= rate < math.inf:
        raise values.invalid(name, value, "finite, and 0 or more")
    return rate


def _agreed_rate(written: Any, given: float | None, where: str) -> float:
    if values.is_auto(written):
        if given is None:
            raise ConfigError(
                f"The learning rate of {where} is left open. Pass it: prepare(..., base_learning_rate=1e-4)."
            )
        return given
    rate = _as_rate("lr", written)
    if given is not None and not _same(rate, given):
        raise ConfigError(
            f"base_learning_rate is {given}, but the lr of {where} is {rate}. Remove one, or make them agree."
        )
    return rate


def _construct(kind: type[Optimizer], model: torch.nn.Module, arguments: dict[str, Any]) -> Optimizer:
    known = [name for name in inspect.signature(kind).parameters if name != "params"]
    for key in arguments:
        if key not in known:
            raise values.unknown(f"{kind.__name__} parameter", key, known)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ConfigError("The model has no trainable parameter. For a frozen one, call prepare_eval(model).")
    arguments = {key: _as_torch_wants(key, value) for key, value in arguments.items()}
    try:
        return kind(parameters, **arguments)
    except (TypeError, ValueError, IndexError) as error:
        raise ConfigError(f"{kind.__name__} can't be built from {arguments}: {error}") from error


def _as_torch_wants(key: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(item if item is None else values.as_float(key, item) for item in value)
    # PyYAML reads 1e-8 as a string.
    return values.as_float(key, value) if isinstance(value, str) and value[:1] in "0123456789." else value


def _check_against_block(optimizer: Optimizer, block: ComponentConfig) -> None:
    name = type(optimizer).__name__
    advice = "Make them agree, or pass prepare no optimizer to have the file's built."
    if not _is_of_type(optimizer, block):
        raise ConfigError(
            f"The DeepSpeed config's optimizer.type is {block.type!r}, but the optimizer is {name}. {advice}"
        )
    for key, wanted in _concrete_arguments(block).items():
        if key not in ("fused", "foreach") and not _some_group_has(optimizer, key, wanted):
            found = " and ".join(dict.fromkeys(map(str, _settings(optimizer, key))))
            raise ConfigError(
                f"The DeepSpeed config's optimizer.params.{key} is {wanted}, but the optimizer's is {found}. "
                'Make them agree, or set it to "auto" in the file.'
            )


def _is_of_type(optimizer: Optimizer, block: ComponentConfig) -> bool:
    """Another kernel for the same algorithm, such as FusedAdam or AdamW8bit, is of the type."""
    names = [kind.__name__ for kind in type(optimizer).__mro__]
    if block.type not in ("Adam", "AdamW"):
        return any(name.endswith(block.type) or name.startswith(block.type) for name in names)
    if not any("Adam" in name and name not in ("NAdam", "RAdam", "Adamax") for name in names):
        return False
    decoupled = (
        any("AdamW" in name for name in names)
        or any(_settings(optimizer, "decoupled_weight_decay"))
        or any(getattr(optimizer, switch, False) for switch in ("adam_w_mode", "adamw_mode"))
    )
    # Plain Adam is what the file calls for by name, and without decay the two are one algorithm.
    by_name = block.type == "Adam" and not decoupled and "adam_w_mode" not in block.params
    return (
        by_name or decoupled == (_meaning(block) == "AdamW") or not any(_settings(optimizer, "weight_decay"))
    )


def _settings(optimizer: Optimizer, key: str) -> list[Any]:
    """One setting of each group. A scheduler may already have moved the rate away from its start."""
    first = "initial_lr" if key == "lr" else key
    return [group.get(first, group.get(key)) for group in optimizer.param_groups]


def _some_group_has(optimizer: Optimizer, key: str, wanted: Any) -> bool:
    """Others may differ, as the usual group without weight decay does."""
    return any(_same(found, wanted) for found in _settings(optimizer, key))


def _same(found: Any, wanted: Any) -> bool:
    if isinstance(wanted, tuple):
        return (
            isinstance(found, list | tuple) and len(found) == len(wanted) and all(map(_same, found, wanted))
        )
    if isinstance(found, int | float | torch.Tensor) and isinstance(wanted, int | float):
        return math.isclose(float(found), wanted, rel_tol=1e-6)
    return bool(found == wanted)
