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


NO_WEIGHTS = (
    "This model was sharded by a strategy that has released it or shut down, and has no weights. Take them before "
    "that, with strategy.full_state_dict, strategy.export or a checkpoint. Afterwards, load some into it, before or "
    "after preparing it again."
)


def leave_blank(info: ParamInfo) -> None:
    set_raw_data(info.parameter, blank(info.shape, info.master_dtype, CPU))
    mark_as_blank(info.parameter)


def mark_as_blank(parameter: Any) -> None:
    parameter.__class__ = _blank_class(parameter.__class__)


def take_blanks(model: nn.Module) -> list[torch.Tensor]:
    """Those that nothing has been loaded into, which become ordinary parameters for `prepare`."""
    blanks: list[Any] = [
        parameter for parameter in model.parameters() if hasattr(type(parameter), "is_blank")
    ]
    for parameter in blanks:
        parameter.__class__ = parameter.plain_class
    return blanks


def _use_blank(use: Use, blanks: list[tuple[torch.Tensor, Any]]) -> Any:
    is_assignment = use.is_setter and use.name == "data"
    is_harmless = use.describes or use.concerns_object or use.name in {"grad", "cpu"} | MEMORY | CONVERSIONS
    if is_assignment and use.args[0] is use.args[1]:
        return None
    filled = {id(use.args[0])} if is_assignment else use.written if use.name in OVERWRITES else set()
    if not is_harmless and any(id(tensor) not in filled for tensor, _ in blanks):
        raise LockstepError(NO_WEIGHTS)
    result = use.function(*use.args, **use.kwargs)
    if use.name in CONVERSIONS and result is not use.args[0] and use.args[0] is blanks[0][0]:
        raise LockstepError(NO_WEIGHTS)
    blanks[:] = [each for each in blanks if id(each[0]) not in filled]
    return result


@functools.cache
def _blank_class(kind: type) -> type:
    return intercepting_subclass(kind, _use_blank, is_blank=True)
