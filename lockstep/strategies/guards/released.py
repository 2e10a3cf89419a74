"""The parameters of a model that was released while it was sharded. They have their shapes, and no values."""

import functools
from typing import Any

import torch
from torch import nn

from lockstep.errors import LockstepError
from lockstep.host_memory import blank
from lockstep.internals.tensor_data import set_raw_data
from lockstep.models.parameters import ParamInfo
from lockstep.rng import CPU
from lockstep.strategies.guards.interceptor import CONVERSIONS, MEMORY, Use, intercepting_subclass

OVERWRITES = frozenset({"copy_", "fill_", "zero_", "normal_", "uniform_", "kaiming_uniform_", "constant_"})


def leave_blank(info: ParamInfo) -> None:
    set_raw_data(info.parameter, blank(info.shape, info.master_dtype, CPU))
    mark_as_blank(info.parameter)


def mark_as_blank(parameter: Any) -> None:
    vars(parameter)["is_blank"] = True
    parameter.__class__ = _blank_class(parameter.__class__)


def take_blanks(model: nn.Module) -> list[torch.Tensor]:
    """Make them ordinary parameters, for `prepare`, and return those that nothing has been loaded into."""
    marked: list[Any] = [parameter for parameter in model.parameters() if "is_blank" in vars(parameter)]
    for parameter in marked:
        parameter.__class__ = parameter.plain_class
    return [parameter for parameter in marked if vars(parameter).pop("is_blank")]


def _use_blank(use: Use, found: list[tuple[torch.Tensor, Any]]) -> Any:
    is_assignment = use.is_setter and use.name == "data"
    is_harmless = use.describes or use.concerns_object or use.name in {"grad", "cpu"} | MEMORY | CONVERSIONS
    for tensor, _ in found:
        is_first = bool(use.args) and use.args[0] is tensor
        if (use.name in OVERWRITES and id(tensor) in use.written) or (is_assignment and is_first):
            vars(tensor)["is_blank"] &= is_assignment and use.args[1] is tensor
        elif vars(tensor)["is_blank"] and not is_harmless:
            raise LockstepError(
                "This model was sharded by a strategy that has released it or shut down, and has no weights. Take them "
                "before that, with strategy.full_state_dict, strategy.export or a checkpoint. Afterwards, load some "
                "into it, before or after preparing it again."
            )
    result = use.function(*use.args, **use.kwargs)
    if use.name in CONVERSIONS and result is not use.args[0] and vars(use.args[0]).get("is_blank"):
        raise LockstepError(
            "This model was released while it was sharded. Load weights into it before converting it."
        )
    return result


@functools.cache
def _blank_class(kind: type) -> type:
    return intercepting_subclass(kind, _use_blank)
