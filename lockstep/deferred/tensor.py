"""A tensor that has no memory, only a recipe for its values.

Writes are added to the recipe, and whatever reads the values has them computed for that moment. So code that
runs between construction and `prepare` sees an ordinary tensor.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from lockstep.errors import LockstepError
from lockstep.internals.torch import (
    TO_COPY,
    first_argument_is_written,
    is_view_operation,
    outside_subclasses,
    wrapper_like,
)
from lockstep.pytree import map_tensors, tensors_in
from lockstep.rng import ForkedRng

aten = torch.ops.aten

# What loading and converting a model does to weights. The results are deferred in turn.
REARRANGEMENTS = (TO_COPY, aten.clone, aten.cat, aten.stack)
SHAPE_ONLY = (
    aten.empty_like,
    aten.zeros_like,
    aten.ones_like,
    aten.full_like,
    aten.rand_like,
    aten.randn_like,
)
SHAPE_ONLY += (aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty_strided)  # type: ignore[assignment]
OVERWRITES = (aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_)


@dataclasses.dataclass(frozen=True)
class InitOps:
    """The contents of one piece of memory at one moment: `start()`, then each of `writes` in turn."""

    start: Callable[[], torch.Tensor]
    writes: tuple[Callable[[torch.Tensor], Any], ...] = ()

    def compute(self) -> torch.Tensor:
        memory = self.start()
        for write in self.writes:
            write(memory)
        return memory


@dataclasses.dataclass
class Memory:
    """What a deferred tensor shares with its views. `layout` is a meta tensor that covers all of it."""

    layout: torch.Tensor
    recipe: InitOps


class FrozenView:
    """A deferred tensor's values as they were when an operation used them."""

    def __init__(self, tensor: "Deferred") -> None:
        self.memory = tensor.memory
        self._recipe = tensor.memory.recipe
        self._geometry = tensor.shape, tensor.stride(), tensor.storage_offset()

    def within(self, memory: torch.Tensor) -> torch.Tensor:
        shape, strides, offset = self._geometry
        return memory.as_strided(shape, strides, memory.storage_offset() + offset)

    def compute(self) -> torch.Tensor:
        return self.within(self._recipe.compute())


class Deferred(torch.Tensor):
    memory: Memory

    @staticmethod
    def of(start: Callable[[], torch.Tensor], like: torch.Tensor, device: torch.device) -> "Deferred":
        """`start` must return new memory on each call, shaped and strided like `like`."""
        layout = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
        return _view_of(Memory(layout, InitOps(start)), layout, device)

    def compute(self) -> torch.Tensor:
        """The values, in new memory."""
        with torch.no_grad():
            return FrozenView(self).compute()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Deferred(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        clone = memo[id(self)] = _view_of(copy.copy(self.memory), self, self.device).requires_grad_(
            self.requires_grad
        )
        vars(clone).update({key: value for key, value in vars(self).items() if key != "memory"})
        return clone

    def __reduce_ex__(self, protocol: Any) -> Any:
        is_parameter = isinstance(self, torch.nn.Parameter)
        real = torch.nn.Parameter(self.compute(), self.requires_grad) if is_parameter else self.compute()
        return real.__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            return _assign(*args)
        if function in (torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__):
            return function(args[0].compute(), *args[1:], **kwargs or {})
        with outside_subclasses():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0]
        if torch.Tag.inplace_view in operation.tags:
            raise _unsupported(operation)
        if isinstance(out := kwargs.get("out"), Deferred):
            _record_write(aten.copy_.default, (out, operation(*args, **kwargs | {"out": out.compute()})), {})
            return out
        if is_view_operation(operation):
            result = operation(*_on_meta(args), **kwargs)
            if any(view.dtype != first.dtype for view in tensors_in(result)):
                raise _unsupported(operation)
            return map_tensors(lambda view: _view_of(first.memory, view, first.device), result)
        if first_argument_is_written(operation) and isinstance(first, Deferred):
            _record_write(operation, args, kwargs)
            return first
        if first_argument_is_written(operation) and any(isinstance(t, Deferred) for t in tensors_in(first)):
            raise _unsupported(operation)
        if operation.overloadpacket in SHAPE_ONLY:
            return operation(*_on_meta(args), **kwargs | {"device": kwargs.get("device") or first.device})
        if operation.overloadpacket in REARRANGEMENTS:
            device = kwargs.get("device") or next(tensors_in(args)).device
            like = operation(*_on_meta(args), **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
            if device.type == "meta":
                return like
            return Deferred.of(
                functools.partial(_run, operation, _frozen((args, kwargs)), None), like, device
            )
        args, kwargs = map_tensors(lambda t: t.compute() if isinstance(t, Deferred) else t, (args, kwargs))
        return operation(*args, **kwargs)


def _view_of(memory: Memory, layout: torch.Tensor, device: torch.device) -> Deferred:
    view = wrapper_like(Deferred, layout, device)
    view.memory = memory
    return view


def _on_meta(args: Any) -> Any:
    def as_meta(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, Deferred):
            return tensor.to("meta")
        return tensor.memory.layout.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return map_tensors(as_meta, args)


def _frozen(arguments: Any) -> Any:
    return map_tensors(lambda t: FrozenView(t) if isinstance(t, Deferred) else t.detach().clone(), arguments)


def _run(operation: Any, arguments: Any, written: tuple[Memory, torch.Tensor] | None) -> Any:
    args, kwargs = _restore(arguments, written)
    return operation(*args, **kwargs)


def _restore(value: Any, written: tuple[Memory, torch.Tensor] | None) -> Any:
    if isinstance(value, FrozenView):
        return value.within(written[1]) if written and value.memory is written[0] else value.compute()
    if isinstance(value, list | tuple):
        return type(value)(_restore(item, written) for item in value)
    return {key: _restore(item, written) for key, item in value.items()} if isinstance(value, dict) else value


def _record_write(operation: Any, args: Any, kwargs: dict[str, Any]) -> None:
    target: Deferred = args[0]
    memory, device = target.memory, target.device
    operation(
        *_on_meta(args), **{key: value for key, value in _on_meta(kwargs).items() if key != "generator"}
    )
    seed = None
    if torch.Tag.nondeterministic_seeded in operation.tags:
        generator = kwargs.pop("generator", None)
        seed = int(
            torch.randint(2**62, (), generator=generator, device=generator.device if generator else "cpu")
        )
    reads_itself = any(isinstance(t, Deferred) and t.memory is memory for t in tensors_in(args[1:]))
    if (
        operation.overloadpacket in OVERWRITES
        and target.numel() == memory.layout.numel()
        and not reads_itself
    ):
        memory.recipe = InitOps(functools.partial(torch.empty_like, memory.layout, device=device))
    arguments = _frozen((args, kwargs))

    def write(values: torch.Tensor) -> None:
        if seed is None:
            _run(operation, arguments, (memory, values))
        else:
            with ForkedRng(seed, device).active():
                _run(operation, arguments, (memory, values))

    memory.recipe = InitOps(memory.recipe.start, (*memory.recipe.writes, write))


def _assign(target: torch.Tensor, source: torch.Tensor) -> None:
    """`target.data = source`, which is how `Module.to` converts a parameter."""
    if not isinstance(target, Deferred):
        target.data = source.compute()  # type: ignore[attr-defined]
        return
    if not isinstance(source, Deferred):
        dense = source.detach().contiguous()
        source = Deferred.of(dense.clone, dense, dense.device)
    with outside_subclasses():
        target.data = source
    target.memory = source.memory


def _unsupported(operation: Any) -> LockstepError:
    return LockstepError(
        f"{operation} can't be applied to a weight that init_context has not loaded yet. Build this model "
        "outside init_context."
    )
