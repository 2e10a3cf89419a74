"""Refusing what would go silently wrong on a prepared model."""

from typing import Any, NoReturn

import torch
from torch import nn

from lockstep.errors import LockstepError, abridge, warn
from lockstep.internals.torch import CONVERSION_METHOD, plain_name
from lockstep.overrides import Hook, do_nothing, override
from lockstep.strategies.models.parameters import ParamInfo


def guard_loading(model: nn.Module) -> list[Any]:
    owners = [module for module in model.modules() if any(True for _ in module.parameters(recurse=False))]
    return [module.register_load_state_dict_pre_hook(Hook(_refuse_loading)) for module in owners]


def guard_partial_weights(model: nn.Module) -> list[Any]:
    """For a model that holds only shards of its weights, or rounded copies."""
    return [
        model.register_state_dict_pre_hook(Hook(_warn_of_shards)),
        override(model, "__deepcopy__", _refuse_copying, signature_of=_refuse_copying),
    ]


def guard_conversion(model: nn.Module, device: torch.device) -> Any:
    """`model.to(strategy.device)` is a harmless habit. Any real move or cast would cut the model off its engine."""

    def convert(function: Any, recurse: bool = True) -> nn.Module:
        probe = function(torch.empty(0, dtype=torch.float32, device=device))
        if (probe.dtype, probe.device) != (torch.float32, device):
            raise LockstepError(
                f"A prepared model can't be converted to {probe.dtype} on {probe.device}. Set mixed_precision "
                "and device in create_strategy, or take a copy with strategy.extract_model_for_serialization."
            )
        return model

    return override(model, CONVERSION_METHOD, convert)


def keep_recurrent_weights_in_place(model: nn.Module) -> list[Any]:
    """cuDNN would move them into a buffer of its own, which the engine never updates."""
    layers = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    return [override(layer, "flatten_parameters", do_nothing) for layer in layers]


def require_same_parameters(model: nn.Module, params: list[ParamInfo]) -> None:
    known = {name: info.current() for info in params for name in info.names}
    found = {plain_name(name): tensor for name, tensor in model.named_parameters(remove_duplicate=False)}
    if changed := [name for name in found | known if found.get(name) is not known.get(name)]:
        raise LockstepError(
            f"The model's parameters changed after prepare ({abridge(changed)}), so the new ones are neither "
            "shared nor saved. Add adapters, resize embeddings and replace layers before prepare."
        )


def _refuse_loading(*_: Any) -> NoReturn:
    raise LockstepError(
        "load_state_dict can't reach the master weights of a model on this backend. Load before prepare, or "
        "call strategy.load_full_state_dict(model, state)."
    )


def _refuse_copying(*_: Any) -> NoReturn:
    raise LockstepError(
        "This model holds only shards or rounded copies of its weights, so it can't be copied. Copy it before "
        "prepare, and refresh the copy with strategy.load_full_state_dict(copy, strategy.full_state_dict(model))."
    )


def _warn_of_shards(*_: Any) -> None:
    warn(
        "On this backend state_dict() holds only shards or rounded copies of the weights. Use "
        "strategy.full_state_dict(model), strategy.export or a checkpoint handle."
    )
