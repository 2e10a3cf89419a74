"""Refusing what would go silently wrong on a prepared model."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from lockstep.errors import LockstepError, abridge, warn
from lockstep.internals.torch import CONVERSION_METHOD, plain_name
from lockstep.models.parameters import ParamInfo, unusual_strides
from lockstep.patches import Hook, Patches


def guard_loading(
    model: nn.Module, patches: Patches, editing: Callable[[], Mapping[ParamInfo, torch.Tensor]]
) -> None:
    def check(module: nn.Module, *_: Any) -> None:
        if not {id(p) for p in module.parameters(recurse=False)} <= set(map(id, editing().values())):
            raise LockstepError(
                "load_state_dict can't reach the master weights of a model on this backend. Load before prepare, "
                "call strategy.load_full_state_dict(model, state), or load inside `with strategy.edit(module):`."
            )

    owners = [module for module in model.modules() if any(True for _ in module.parameters(recurse=False))]
    for module in owners:
        patches.add_hook(module.register_load_state_dict_pre_hook(Hook(check)))


def guard_partial_weights(model: nn.Module, patches: Patches, has_masters: Callable[[], bool]) -> None:
    """For a model that holds only shards of its weights, or rounded copies."""
    warning = Hook(lambda *_: None if has_masters() else _warn_of_shards())
    patches.add_hook(model.register_state_dict_pre_hook(warning))
    patches.replace(model, "__deepcopy__", _refuse_copying)


def guard_saving(model: nn.Module, patches: Patches, is_full: Callable[[], bool]) -> None:
    """These methods would write shards, or wait in a collective for ranks that never call them."""

    def save(name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("state_dict") is None and not is_full():
            raise LockstepError(
                f"{name} can't reach the weights of a sharded model. Call strategy.export(model, directory) on "
                "every rank, which writes the same files."
            )
        return method(*args, **kwargs)

    for module in model.modules():
        for name in ("save_pretrained", "save_lora_adapter"):
            if hasattr(type(module), name):
                patches.wrap(module, name, save, name)


def guard_conversion(
    model: nn.Module,
    patches: Patches,
    device: torch.device,
    params: Sequence[ParamInfo],
    after_new_layout: Callable[[], None],
) -> None:
    """`model.to(strategy.device)` is a harmless habit. Any real move or cast would cut the model off its engine."""

    def convert(function: Any, recurse: bool = True) -> nn.Module:
        probe = function(torch.empty(0, dtype=torch.float32, device=device))
        if (probe.dtype, probe.device) != (torch.float32, device):
            raise LockstepError(
                f"A prepared model can't be converted to {probe.dtype} on {probe.device}. Set mixed_precision "
                "and device in create_strategy, or take a copy with strategy.extract_model_for_serialization."
            )
        for info in params:
            if len(info.shape) in (4, 5):
                info.strides = _converted_strides(info, function, device)
        after_new_layout()
        return model

    patches.replace(model, CONVERSION_METHOD, convert)


def _converted_strides(info: ParamInfo, function: Any, device: torch.device) -> tuple[int, ...] | None:
    """What `model.to(memory_format=...)` would give, told from what it does to two small tensors."""
    channels_last = torch.channels_last if len(info.shape) == 4 else torch.channels_last_3d
    for old, new in itertools.permutations([torch.contiguous_format, channels_last]):
        probe = torch.empty([2] * len(info.shape), dtype=torch.float32, device=device, memory_format=old)
        if function(probe).is_contiguous(memory_format=new):
            return unusual_strides(torch.empty(info.shape, device="meta", memory_format=new))
    return info.strides


def require_same_parameters(model: nn.Module, params: list[ParamInfo]) -> None:
    known = {name: info.current() for info in params for name in info.names}
    found = {plain_name(name): tensor for name, tensor in model.named_parameters(remove_duplicate=False)}
    if changed := [name for name in found | known if found.get(name) is not known.get(name)]:
        raise LockstepError(
            f"The model's parameters changed after prepare ({abridge(changed)}), so the new ones are neither "
            "shared nor saved. Add adapters, resize embeddings and replace layers before prepare."
        )


def _refuse_copying(*_: Any) -> NoReturn:
    raise LockstepError(
        "This model holds only shards or rounded copies of its weights, so it can't be copied, as by "
        "copy.deepcopy or AveragedModel. Copy it before prepare, and refresh "
        "the copy with strategy.load_full_state_dict(copy, strategy.full_state_dict(model))."
    )


def _warn_of_shards() -> None:
    warn(
        "On this backend state_dict() holds only shards or rounded copies of the weights. Use "
        "strategy.full_state_dict(model), strategy.export or a checkpoint handle."
    )
