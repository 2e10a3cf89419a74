"""Seeing every use of a tensor, through a subclass that it has for a while."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from lockstep.internals.tensor_data import Intercepted
from lockstep.internals.torch import outside_subclasses
from lockstep.pytree import tensors_in


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Uses that read no values. These describe the logical tensor, of which a rank may hold a shard.
DESCRIPTIONS = words(
    """shape size dim ndim ndimension numel nelement dtype itemsize nbytes element_size is_floating_point is_complex
    __len__ new_empty new_zeros new_ones new_full new_tensor empty_like zeros_like ones_like full_like rand_like
    randn_like randint_like"""
)
MEMORY = words("stride is_contiguous storage_offset untyped_storage storage data_ptr")
# These concern the object itself, as do all attributes that are not named here.
OWN = words(
    """requires_grad_ register_hook register_post_accumulate_grad_hook retain_grad is_pinned is_shared is_inference
    get_device _is_view _has_compatible_shallow_copy_type __dir__ __hash__ backward"""
)
VALUE_ATTRIBUTES = words("data grad T mT H mH real imag")
# They return the tensor itself where nothing is to be converted.
CONVERSIONS = words("to cuda float double half bfloat16")
IN_PLACE_OPERATORS = words("__iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ipow__ __setitem__")


class Use:
    """One call of a torch function, or one access to a tensor's attribute."""

    # An ordinary tensor with the values of one of the arguments.
    values_of: Callable[[torch.Tensor], torch.Tensor] = staticmethod(torch.Tensor.detach)

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        name = getattr(function, "__name__", "")
        self.is_setter = name in ("__set__", "__delete__")
        self.is_attribute = self.is_setter or name == "__get__"
        self.name: str = getattr(function.__self__, "__name__", "") if self.is_attribute else name
        self.describes = self.name in DESCRIPTIONS
        is_other_attribute = self.is_attribute and self.name not in VALUE_ATTRIBUTES and not self.describes
        self.concerns_object = self.name in OWN or is_other_attribute or function is torch.autograd.grad

    @property
    def is_collective(self) -> bool:
        """`torch.distributed` writes to its tensors, and doesn't count that in their versions."""
        return getattr(self.function, "__module__", None) == torch.distributed.all_reduce.__module__

    @functools.cached_property
    def written(self) -> set[int]:
        """The ids of the tensors that it changes in place, as far as its name tells."""
        is_in_place = self.name in IN_PLACE_OPERATORS or (
            self.name.endswith("_") and not self.name.endswith("__")
        )
        is_in_place |= self.is_collective
        # `torch.nn.init` passes its tensor by keyword.
        first = self.args[:1] or self.kwargs.get("tensor")
        return set(map(id, tensors_in((first if is_in_place else None, self.kwargs.get("out")))))


def intercepting_subclass(kind: Any, handle: Callable[[Use, list[Any]], Any], **members: Any) -> type:
    """`handle` gets each use with its intercepted tensors and their classes. Meanwhile they have their plain ones.

    One that it takes out of that list stays plain.
    """

    def torch_function(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = {id(t): (t, type(t)) for t in tensors_in((args, kwargs)) if isinstance(t, Intercepted)}
        if not found:
            with outside_subclasses():
                return function(*args, **kwargs or {})
        for tensor, subclass in found.values():
            tensor.__class__ = subclass.plain_class
        intercepted = list(found.values())
        try:
            return handle(Use(function, args, kwargs or {}), intercepted)
        finally:
            for tensor, subclass in intercepted:
                tensor.__class__ = subclass

    members |= {
        "__slots__": (),
        "plain_class": kind,
        # So that a copy is an ordinary tensor.
        "__new__": lambda _, *args, **kwargs: kind(*args, **kwargs),
        "__torch_function__": classmethod(torch.compiler.disable(torch_function)),
    }
    metaclass: Any = type(kind)
    return _like_plain_class(metaclass)(kind.__name__, (kind, Intercepted), members)


@functools.cache
def _like_plain_class(metaclass: Any) -> type:
    """Each model has its own subclass, but `isinstance(one, type(other))` must hold, as `assert_close` asks it."""
    members = {"__instancecheck__": lambda subclass, value: isinstance(value, subclass.plain_class)}
    return type(metaclass.__name__, (metaclass,), members)


class ParamInterceptor:
    """While it is set, each tensor has its subclass."""

    def __init__(self, subclasses: Iterable[tuple[torch.Tensor, type]] = ()) -> None:
        self._entries = [(tensor, type(tensor), subclass) for tensor, subclass in subclasses]

    def set(self) -> None:
        for tensor, _, subclass in self._entries:
            tensor.__class__ = subclass

    def lift(self) -> None:
        for tensor, own, _ in self._entries:
            tensor.__class__ = own
