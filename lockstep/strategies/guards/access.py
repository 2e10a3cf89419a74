"""What the user's code gets when it touches a parameter that is a shard or a copy: the whole weight, or an error."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lockstep.errors import LockstepError
from lockstep.internals.torch import is_view, local_storage_id, storage_id, version
from lockstep.models.hooks import ParamInterceptor
from lockstep.models.parameters import ParamInfo
from lockstep.pytree import replace_tensors, tensors_in
from lockstep.strategies.backends.base import Engine


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Uses that read no values. In a pass, the first kind describes the weight that the model computes with.
LOGICAL = _words("shape size dim ndim ndimension numel nelement dtype element_size is_floating_point __len__")
FLAGS = _words("device is_cuda is_cpu is_meta layout requires_grad requires_grad_ is_leaf grad_fn _version")
HOOKS = _words("register_hook register_post_accumulate_grad_hook")
DESCRIPTIONS = _words(
    """stride is_contiguous is_complex is_pinned is_shared is_inference get_device storage_offset untyped_storage
    data_ptr new_empty new_zeros new_ones new_full new_tensor _is_view _has_compatible_shallow_copy_type __repr__
    __dir__"""
)
# Attributes that hold values. The others describe.
VALUES = _words("data grad T mT H mH real imag")
# These leave a shard a shard.
ALIASES = _words("data detach to cpu cuda float")
IN_PLACE_OPERATORS = _words("__iadd__ __isub__ __imul__ __idiv__ __itruediv__ __setitem__")
TO_PYTHON = _words("item tolist numpy __array__ __float__ __int__ __bool__ __format__")

# Marks a view of a DTensor that has memory of its own.
GATHERED_VIEW = "_lockstep_is_gathered_view"

# Marks an alias of a parameter of which the model has only a part, as under tensor parallelism.
PART = "_lockstep_is_part"

EDIT = "Weights are changed in place inside `with strategy.edit(model):`."


class ParameterGuard:
    """Answers for the trapped parameters of one model."""

    def __init__(self, engine: Engine, *, hides_gradients: bool) -> None:
        # Inside `strategy.edit`, the whole master weights.
        self.editing: dict[ParamInfo, torch.Tensor] = {}
        self.has_gradients = self.has_lost_write = False
        self._engine = engine
        self._hides_gradients = hides_gradients
        self._copies = engine.copies()
        self._infos: dict[int, ParamInfo] = {}
        self._optimizer_shards: set[int] = set()
        self._subclass: Callable[[type], type] = functools.cache(functools.partial(_trapping_subclass, self))

    def trap(self, tensors: dict[ParamInfo, list[Any]], *, are_optimizers: bool = False) -> ParamInterceptor:
        """For the `tensors` that stand for each parameter, as far as they have no trap set."""
        pairs = {
            id(t): (info, t) for info, stand in tensors.items() for t in stand if not isinstance(t, _Trapped)
        }
        self._infos |= {key: info for key, (info, _) in pairs.items()}
        self._optimizer_shards.update(pairs if are_optimizers else ())
        return ParamInterceptor((tensor, self._subclass(type(tensor))) for _, tensor in pairs.values())

    def is_needed_for(self, info: ParamInfo) -> bool:
        return self.has_copy(info) or (self._hides_gradients and info.is_trained)

    def has_copy(self, info: ParamInfo) -> bool:
        weights = self._engine.compute_weights
        return info in self._copies or bool(weights and weights.covers(info))

    def stand_in(self, tensor: torch.Tensor, use: "Use") -> torch.Tensor:
        """What `use` gets in place of `tensor`."""
        info = self._infos.get(id(tensor))
        is_computing = self._engine.is_computing()
        if use.name == "grad" and not is_computing:
            self._check_gradient_use(info, use)
        if id(tensor) in self._optimizer_shards:
            return tensor
        if info in self.editing:
            return tensor if use.name in HOOKS or use.name.startswith("requires_grad") else self.editing[info]
        if info is None or info not in self._copies:
            return self._as_shard(tensor, "a parameter", use) if info is None else tensor
        if use.name in HOOKS:
            return self._copies[info]
        if is_computing and use.name in LOGICAL:
            return torch.empty(info.shape, dtype=info.compute_dtype, device="meta")
        if use.is_setter and use.name == "data" and not is_computing and use.is_change():
            raise LockstepError(f"{info.name} can't be given new memory on this backend. {EDIT}")
        if use.name in FLAGS or use.name == "grad" or not (is_computing or use.reads_values):
            return tensor
        full = self._engine.whole_weight(info)
        return self._as_shard(self._engine.parameter_at_rest(info), info.name, use) if full is None else full

    def _as_shard(self, tensor: torch.Tensor, name: str, use: "Use") -> torch.Tensor:
        """A DTensor knows that it is a shard, until it is turned into numbers. ZeRO-3's parameters are just empty."""
        if _is_dtensor(tensor) and use.writes_to_trapped and _misses_the_shard(tensor, use):
            raise _only_a_shard(name)
        if _is_dtensor(tensor) or use.name in ALIASES or not use.reads_values:
            return tensor
        if not use.writes_to_trapped or tensor.numel():
            raise _only_a_shard(name)
        # The write shows in the version counter, for which the next step raises on all ranks.
        self.has_lost_write = True
        return tensor

    def _check_gradient_use(self, info: ParamInfo | None, use: "Use") -> None:
        is_harmless = use.args[1] is None if use.is_setter else not self.has_gradients
        if self._hides_gradients and info is not None and info.is_trained and not is_harmless:
            raise LockstepError(
                f"On this backend the .grad of {info.name} is not its whole, unscaled gradient. Read that with "
                "strategy.full_gradient(parameter), clip with strategy.step(optimizer, max_grad_norm=...), whose "
                "result has grad_norm, mask with parameter.register_hook, and clear with strategy.zero_grad."
            )

    def tracks_writes(self, tensor: torch.Tensor) -> bool:
        info = self._infos.get(id(tensor))
        return info is not None and id(tensor) not in self._optimizer_shards and self.has_copy(info)

    def derived(self, result: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        """A `result` that was computed from the stand-in `source`."""
        if self._engine.is_computing() or result is source or isinstance(result, _Trapped):
            return result
        info = self._infos.get(id(source))
        if PART in vars(source) or (info is not None and self._engine.is_partial(info)):
            vars(result)[PART] = True
        is_empty = self._engine.shards_weights and not source.numel() and not result.numel()
        if _is_dtensor(result) or is_empty or PART in vars(result):
            if _is_dtensor(result) and _is_dtensor(source) and _is_gathered_view(result, source):
                vars(result)[GATHERED_VIEW] = True
            result.__class__ = self._subclass(type(result))
        elif self._engine.shards_weights and not result.requires_grad and self._is_transient(source, result):
            # It keeps the weight's version counter, so a write to it is still seen.
            result.data = result.data.clone()
        return result

    def _is_transient(self, source: torch.Tensor, result: torch.Tensor) -> bool:
        info = self._infos.get(id(source))
        return (
            info is not None and self._copies.get(info) is source and storage_id(result) == storage_id(source)
        )


class Use:
    """One call of a torch function, or one access to a tensor's attribute."""

    def __init__(self, function: Any, args: tuple[Any, ...]) -> None:
        self.args = args
        name = getattr(function, "__name__", "")
        self.is_setter = name in ("__set__", "__delete__")
        self.is_attribute = self.is_setter or name == "__get__"
        self.name: str = getattr(function.__self__, "__name__", "") if self.is_attribute else name
        describes = self.name in LOGICAL or self.name in FLAGS or self.name in DESCRIPTIONS
        self.reads_values = self.name in VALUES if self.is_attribute else not describes

        self.writes_to_trapped = False

    def is_in_place(self) -> bool:
        return self.name in IN_PLACE_OPERATORS or (self.name.endswith("_") and not self.name.endswith("__"))

    def is_change(self) -> bool:
        """For a setter: `module.to(device)` assigns each parameter to itself."""
        old, new = self.args
        return old is not new and (storage_id(old) != storage_id(new) or old.stride() != new.stride())


def _is_dtensor(tensor: torch.Tensor) -> bool:
    return hasattr(type(tensor), "device_mesh")


def _is_gathered_view(result: torch.Tensor, source: torch.Tensor) -> bool:
    if local_storage_id(result) == local_storage_id(source):
        return GATHERED_VIEW in vars(source)
    return is_view(result)


def _misses_the_shard(dtensor: torch.Tensor, use: Use) -> bool:
    """To index its rows, a DTensor all-gathers them, and a write then goes to that copy."""
    is_indexed = use.name == "__setitem__" and repr(use.args[1]) not in (repr(...), repr(slice(None)))
    return any(dtensor is t for t in tensors_in(use.args[0])) and (
        is_indexed or GATHERED_VIEW in vars(dtensor)
    )


def _only_a_shard(name: str) -> LockstepError:
    return LockstepError(
        f"Outside a call of the model, this rank holds only a shard of {name}. To compute with weights, read them "
        'in the forward pass, or in a method that you mark with strategy.mark_forward_method(model, "name"). To '
        f"look at them, use strategy.full_state_dict, strategy.export or `with strategy.gathered(model):`. {EDIT}"
    )


class _Trapped:
    __slots__ = ()
    guard: ParameterGuard
    plain_class: Any

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        trapped = {id(t): (t, type(t)) for t in tensors_in((args, kwargs)) if isinstance(t, _Trapped)}
        for tensor, subclass in trapped.values():
            tensor.__class__ = subclass.plain_class
        try:
            guarded = [(tensor, subclass.guard) for tensor, subclass in trapped.values()]
            return _apply(function, args, kwargs, guarded)
        finally:
            for tensor, subclass in trapped.values():
                tensor.__class__ = subclass


def _apply(
    function: Any, args: Any, kwargs: dict[str, Any], guarded: list[tuple[Any, ParameterGuard]]
) -> Any:
    use = Use(function, args)
    written = {id(tensor) for tensor in tensors_in(args[:1])} if use.is_in_place() else ()
    use.writes_to_trapped = any(id(tensor) in written for tensor, _ in guarded)
    stand_ins = {id(tensor): guard.stand_in(tensor, use) for tensor, guard in guarded}
    is_watched = use.name == "data" and any(guard.tracks_writes(tensor) for tensor, guard in guarded)
    if is_watched and not use.is_setter:
        # Unlike `data`, this shares the version counter.
        function = torch.Tensor.detach
    args, kwargs = replace_tensors(lambda tensor: stand_ins.get(id(tensor), tensor), (args, kwargs))
    shards: list[Any] = [tensor for tensor in stand_ins.values() if _is_dtensor(tensor)]
    if use.name in TO_PYTHON and any(not p.is_replicate() for shard in shards for p in shard.placements):
        raise _only_a_shard("this value")
    if is_watched and use.is_setter:
        if not use.is_change():
            return None
        torch.autograd.graph.increment_version(args[0])
    try:
        result = function(*args, **kwargs)
    except (RuntimeError, AssertionError, IndexError) as error:
        if shards or any(guard.has_lost_write for _, guard in guarded):
            raise _only_a_shard("a parameter") from error
        raise
    for tensor, guard in guarded if use.reads_values else ():
        result = replace_tensors(functools.partial(guard.derived, source=stand_ins[id(tensor)]), result)
    return result


def _trapping_subclass(guard: ParameterGuard, kind: Any) -> type:
    members = {
        "__slots__": (),
        "guard": guard,
        "plain_class": kind,
        # So that a copy is an ordinary tensor.
        "__new__": lambda _, *args, **kwargs: kind(*args, **kwargs),
        "__torch_function__": vars(_Trapped)["__torch_function__"],
    }
    return type(kind)(kind.__name__, (kind, _Trapped), members)


class DataWrites(TorchFunctionMode):
    """Finds a forward pass that writes to weights through `data`, which leaves no other trace."""

    def __init__(self, params: list[ParamInfo]) -> None:
        super().__init__()
        self._params = params
        self._aliases: list[tuple[ParamInfo, torch.Tensor]] = []
        self._assigned: list[ParamInfo] = []

    def written(self) -> list[ParamInfo]:
        return [*self._assigned, *(info for info, alias in self._aliases if version(alias))]

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling() or (use := Use(function, args)).name != "data":
            return function(*args, **kwargs or {})
        weights = [info for info in self._params if info.current() is args[0]]
        if use.is_setter and use.is_change():
            self._assigned += weights
        result = function(*args)
        self._aliases += [(info, result) for info in weights if not use.is_setter]
        return result
