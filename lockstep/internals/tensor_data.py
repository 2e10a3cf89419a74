"""Seeing uses of `Tensor.data`, whose writes PyTorch doesn't count, at no cost to any other operation."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.utils import parametrize

from lockstep.internals.shared_patches import SharedPatches

_DATA: Any = torch._C.TensorBase.data
# False in the engines' own work.
_is_users_code = torch._C._is_torch_function_enabled


class Intercepted:
    """Marks a tensor subclass whose values only `__torch_function__` can give."""

    __slots__ = ()
    plain_class: Any


def _with_own_memory(value: Any) -> Any:
    """For the two calls that would take over such a tensor's memory without asking it."""
    return value.detach().clone() if isinstance(value, Intercepted) and _is_users_code() else value  # type: ignore[attr-defined]


class DataListener(Protocol):
    def on_alias(self, alias: torch.Tensor) -> None:
        """Some tensor's `data` has been read."""

    def on_assignment(self, tensor: torch.Tensor, value: torch.Tensor) -> bool:
        """Before `tensor.data = value`. True where the listener has done the assignment in its own way."""


listeners: list[DataListener] = []


def raw_data(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor.data`, of which neither a subclass nor a listener learns."""
    with torch._C.DisableTorchFunction():
        return _DATA.__get__(tensor)


def set_raw_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    with torch._C.DisableTorchFunction():
        _DATA.__set__(tensor, value)


def version_counter(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor whose version is that of `tensor` and its views, and which keeps no memory alive."""
    with torch._C.DisableTorchFunction():
        counter = tensor.detach()
        _DATA.__set__(counter, tensor.new_empty(0))
    return counter


class _WatchedData:
    def __get__(self, tensor: Any, _: object = None) -> Any:
        if tensor is None:
            # `__torch_function__` names the attribute by this object, and libraries compare with it.
            return _DATA
        alias = _DATA.__get__(tensor)
        if listeners and _is_users_code() and type(alias) is torch.Tensor:
            _tell_of_alias(alias)
        return alias

    def __set__(self, tensor: Any, value: Any) -> None:
        if not _is_users_code():
            _DATA.__set__(tensor, value)
        elif not _tell_of_assignment(tensor, value):
            _DATA.__set__(tensor, value if isinstance(tensor, Intercepted) else _with_own_memory(value))


@torch.compiler.disable
def _tell_of_alias(alias: torch.Tensor) -> None:
    with torch._C.DisableTorchFunction():
        for listener in listeners:
            listener.on_alias(alias)


@torch.compiler.disable
def _tell_of_assignment(tensor: torch.Tensor, value: Any) -> bool:
    return isinstance(value, torch.Tensor) and any(
        each.on_assignment(tensor, value) for each in listeners[::-1]
    )


# Compiled code counts such writes by itself, and must not trace these two.
for _method in (_WatchedData.__get__, _WatchedData.__set__):
    torch._dynamo.eval_frame.skip_code(_method.__code__)

_patches = SharedPatches()


def watch_data() -> Callable[[], None]:
    """From now on `listeners` are told, until the returned function is called."""
    return _patches.acquire(_patch)


def _patch() -> None:
    torch.Tensor.data = _WatchedData()  # type: ignore[assignment]
    _patches.on_undo(delattr, torch.Tensor, "data")
    # Registering a parametrization sets a weight to itself, which counts as a write. peft does so in each pass.
    assign = parametrize._maybe_set
    _patches.set(parametrize, "_maybe_set", lambda dest, src: None if src is dest else assign(dest, src))

    new = vars(nn.Parameter)["__new__"]

    def new_parameter(cls: type, data: Any = None, requires_grad: bool = True) -> Any:
        return new(cls, _with_own_memory(data), requires_grad)

    nn.Parameter.__new__ = staticmethod(new_parameter)  # type: ignore[method-assign]
    _patches.on_undo(setattr, nn.Parameter, "__new__", new)
