"""Running the user's operations on sharded tensors as if they were plain ones.

An operation gets the full tensor, and what it writes goes back to the shards. What shares memory with the tensor in
plain PyTorch, as `p.data` or `p[0]` does, is an alias that is intercepted too, and so stays up to date.
"""

import dataclasses
from typing import Any

import numpy as np
import torch

from lockstep.errors import LockstepError
from lockstep.internals.tensor_data import raw_data, set_raw_data
from lockstep.internals.torch import (
    ASSIGNMENT_CHECK,
    NO_TORCH_FUNCTION,
    as_subclass,
    outside_torch_functions,
    storage_id,
    version,
)
from lockstep.pytree import replace_tensors, tensors_in
from lockstep.strategies.guards.interceptor import CONVERSIONS, MEMORY, Use, intercepting_subclass, words
from lockstep.strategies.guards.sharded_tensor import ShardedTensor
from lockstep.strategies.guards.writes import fingerprint

# Each element of the result depends on the same element of the operands alone, so shards will do.
ELEMENTWISE = words(
    """add_ sub_ mul_ div_ lerp_ addcmul_ addcdiv_ clamp_ clamp_min_ clamp_max_ copy_ fill_ zero_ masked_fill_
    __iadd__ __isub__ __imul__ __idiv__ __itruediv__"""
)
FOREACH = "_foreach_"
LINK = "_lockstep_link"


@dataclasses.dataclass(eq=False)
class Link:
    """What an intercepted tensor stands for."""

    source: ShardedTensor
    # The size, stride and offset of a view of it.
    geometry: tuple[Any, ...] | None = None
    # The full tensor that the alias is a view of, if it has values, and when that was read.
    full: torch.Tensor | None = None
    generation: object = None
    # Whether it has been cut off from the source, whose memory it would no longer share in plain PyTorch.
    is_loose: bool = False
    # Whether it is the tensor itself, as `p.grad` is, so that an assignment to its `data` changes the source.
    is_source: bool = False

    @property
    def is_current(self) -> bool:
        return self.full is not None and self.generation == self.source.generation

    def view_of(self, full: torch.Tensor) -> torch.Tensor:
        if self.geometry is None:
            return full
        size, stride, offset = self.geometry
        return full.contiguous().as_strided(size, stride, offset)

    def own_values(self, alias: torch.Tensor) -> torch.Tensor:
        if type(alias) is not _Lazy:
            return alias
        return self.source.blank() if self.full is None else self.view_of(self.full)

    def answer(self, tensor: torch.Tensor, use: Use) -> Any:
        """The result of a use that begins with `tensor`, where it takes no values. Otherwise `NotImplemented`."""
        if use.is_setter and use.name == "data" and self.is_source and self.source.is_alive:
            return self.source.ranks.write(self.source, use.values_of(use.args[1]))
        if use.is_setter and use.name == "data":
            self.is_loose, self.geometry, self.full = True, None, use.values_of(use.args[1])
            return set_raw_data(tensor, self.full)
        if self.full is not None or self.as_it_is(tensor, use) is not None:
            return NotImplemented
        if use.name in ("data", "detach"):
            return lazy_alias(self.source)
        if use.name in CONVERSIONS and not any(map(torch.is_tensor, use.args[1:])):
            probe = self.source.blank().new_empty(0)
            return tensor if use.function(probe, *use.args[1:], **use.kwargs) is probe else NotImplemented
        if use.name == "__repr__" and self.source.local_copy() is None:
            return f"<{self.source.name}: a sharded {self.source.dtype} tensor of shape {self.source.shape}>"
        return NotImplemented

    def as_it_is(self, tensor: torch.Tensor, use: Use) -> torch.Tensor | None:
        """What `use` gets in place of `tensor`, where that takes no read of the source."""
        is_copy = self.full is not None and not self.source.is_alive
        if use.concerns_object or use.name == "grad":
            return tensor
        if use.describes or self.is_loose or is_copy:
            return self.own_values(tensor)
        if not self.is_current and (computed := self.source.in_pass()) is not None:
            return self.view_of(computed.detach())
        return None

    def after_use(self, tensor: torch.Tensor, result: Any) -> None:
        """Of a use that got `tensor` as it is."""


class _Lazy(torch.Tensor):
    """A few functions, such as `torch.as_tensor`, go past `__torch_function__`. They get the values here."""

    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def values(tensor: torch.Tensor) -> torch.Tensor:
            link: Any = link_of(tensor) if isinstance(tensor, _Lazy) else None
            if link is None:
                return tensor
            if link.full is not None and (link.is_loose or link.is_current or not link.source.is_alive):
                return link.view_of(link.full)
            return link.source.blank() if function is ASSIGNMENT_CHECK else read(link.source, is_exact=False)

        args, kwargs = replace_tensors(values, (args, kwargs or {}))
        return function(*args, **kwargs)


def link_of(tensor: object) -> Link | None:
    return vars(tensor).get(LINK) if isinstance(tensor, torch.Tensor) else None


def lazy_alias(source: ShardedTensor, *, is_source: bool = False) -> torch.Tensor:
    """It has no values of its own, and reads the source at each use."""
    return _linked(as_subclass(_Lazy, source.blank(), False), Link(source, is_source=is_source))


def source_with_values(source: ShardedTensor, full: torch.Tensor) -> torch.Tensor:
    return _linked(full.detach(), Link(source, None, full, source.generation, is_source=True))


def _linked(tensor: torch.Tensor, link: Link) -> torch.Tensor:
    vars(tensor)[LINK] = link
    link.source.aliases[id(tensor)] = tensor
    tensor.__class__ = _ALIAS_CLASSES[type(tensor)]
    return tensor


def cut_aliases_loose(source: ShardedTensor) -> None:
    """Before the source gets new memory. They keep the old values, which a swap for an average puts back."""
    full = None
    for alias in list(source.aliases.values()):
        link: Any = link_of(alias)
        if not link.is_loose and not link.is_current:
            full = read(source, is_exact=True) if full is None else full
            link.full = full
            set_raw_data(alias, link.view_of(full))
        link.is_loose = True
    source.aliases.clear()


def move_aliases(old: ShardedTensor, new: ShardedTensor) -> None:
    for key, alias in old.aliases.items():
        link: Any = link_of(alias)
        link.source, link.generation, new.aliases[key] = new, None, alias


def read(source: ShardedTensor, *, is_exact: bool) -> torch.Tensor:
    """A local copy may be rounded, and so will not do for `is_exact`."""
    with torch.inference_mode(False), outside_torch_functions():
        local = None if is_exact and source.is_alive else source.local_copy()
    if local is None and not source.is_alive:
        raise LockstepError(
            f"{source.name} was sharded by a strategy that has released it, and this alias has no values of its own. "
            "Take a copy before that, with clone() or strategy.full_state_dict."
        )
    return source.ranks.read(source) if local is None else local


def handle(use: Use, found: list[tuple[torch.Tensor, Any]]) -> Any:
    operands = {id(tensor): (tensor, kind.link_for(tensor)) for tensor, kind in found}

    def values_of(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in operands:
            return tensor.detach()
        with torch.no_grad():
            return _run(Use(torch.Tensor.clone, (tensor,), {}), {id(tensor): operands[id(tensor)]})

    use.values_of = values_of
    return _run(use, operands)


Operands = dict[int, tuple[torch.Tensor, Link]]


def _run(use: Use, operands: Operands) -> Any:
    if use.args and id(use.args[0]) in operands:
        tensor, link = operands[id(use.args[0])]
        if (answer := link.answer(tensor, use)) is not NotImplemented:
            return answer
    if use.name.startswith(FOREACH) and use.args and len(use.args[0]) > 1:
        return _one_by_one(use, operands)
    given = {key: link.as_it_is(tensor, use) for key, (tensor, link) in operands.items()}
    sharded = {key: operands[key] for key, replacement in given.items() if replacement is None}
    if not sharded:
        result = _call(use, use.function, given)
        if use.written and use.args and result is given.get(id(use.args[0])):
            result = use.args[0]
        for tensor, link in operands.values():
            link.after_use(tensor, result)
        return result
    writes = not use.written.isdisjoint(sharded)
    if writes and _ran_on_shards(use, sharded, given):
        return use.args[0]
    fulls: dict[ShardedTensor, torch.Tensor] = {}
    for key, (tensor, link) in sharded.items():
        source = link.source
        if link.is_current and not writes and fulls.setdefault(source, link.full) is link.full:  # type: ignore[arg-type]
            given[key] = link.own_values(tensor)
            continue
        if source not in fulls:
            source.pass_on_writes()
            fulls[source] = read(source, is_exact=writes)
        if tensor.requires_grad and torch.is_grad_enabled():
            # As a leaf, it makes autograd refuse the write in PyTorch's own words.
            is_written = key in use.written
            full = (
                fulls[source].detach().requires_grad_() if is_written else source.with_gradient(fulls[source])
            )
            given[key] = link.view_of(full)
        else:
            given[key] = link.view_of(fulls[source])
    return _run_on_full(use, sharded, given, fulls)


def _run_on_full(
    use: Use, sharded: Operands, given: dict[int, Any], fulls: dict[ShardedTensor, torch.Tensor]
) -> Any:
    versions = list(map(version, fulls.values()))
    # Unlike `data`, `detach` shares the version counter.
    result = _call(use, torch.Tensor.detach if use.name == "data" else use.function, given)
    if use.is_collective and hasattr(result, "wait"):
        result.wait()
    for (source, full), before in zip(fulls.items(), versions, strict=True):
        if version(full) != before or (use.is_collective and not use.written.isdisjoint(sharded)):
            source.ranks.write(source, full)
    for tensor, link in sharded.values():
        # What asks for an alias's memory, as safetensors does, goes on to read it.
        if (
            link_of(tensor)
            and link.full is not fulls[link.source]
            and (link.full is not None or use.name in MEMORY)
        ):
            link.full, link.generation = fulls[link.source], link.source.generation
            set_raw_data(tensor, link.view_of(link.full))
    if isinstance(result, np.ndarray) and use.name in ("numpy", "__array__") and not result.flags.owndata:
        # No interceptor would see the write.
        result.flags.writeable = False
    keeps_values = use.name in ("cpu", "contiguous")
    same = {
        id(given[key]): tensor
        for key, (tensor, link) in sharded.items()
        if link.full is not None or not keeps_values
    }
    sources = {storage_id(full): (source, full) for source, full in fulls.items() if full.numel()}

    def relink(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in same or type(tensor) is not torch.Tensor or storage_id(tensor) not in sources:
            return same.get(id(tensor), tensor)
        source, full = sources[storage_id(tensor)]
        if tensor.dtype != full.dtype:
            # As from `view_as_complex`. A write to it is seen later.
            source.hand_out(full)
            return tensor
        geometry = (tensor.shape, tensor.stride(), tensor.storage_offset())
        is_all = geometry == (full.shape, full.stride(), full.storage_offset())
        alias = tensor.view_as(tensor) if tensor is full else tensor
        return _linked(alias, Link(source, None if is_all else geometry, full, source.generation))

    return replace_tensors(relink, result)


def _call(use: Use, function: Any, given: dict[int, Any]) -> Any:
    args, kwargs = replace_tensors(lambda tensor: given.get(id(tensor), tensor), (use.args, use.kwargs))
    return function(*args, **kwargs)


def _one_by_one(use: Use, operands: Operands) -> Any:
    """So that the full tensors of a whole model are never there at once."""
    results: list[Any] = []
    for index in range(len(use.args[0])):
        args = tuple([arg[index]] if isinstance(arg, list | tuple) else arg for arg in use.args)
        own = {id(t): operands[id(t)] for t in tensors_in((args, use.kwargs)) if id(t) in operands}
        results += _run(Use(use.function, args, use.kwargs), own) or ()
    return tuple(results) or None


def _ran_on_shards(use: Use, sharded: Operands, given: dict[int, Any]) -> bool:
    """An element-wise write, as to a target network, takes no all-gather where all ranks make it."""
    is_plain = all(link.geometry is None and link.full is None for _, link in sharded.values())
    tracks_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor, _ in sharded.values())
    if use.name.removeprefix(FOREACH) not in ELEMENTWISE or not is_plain or tracks_gradient:
        return False
    target = sharded[next(iter(use.written))][1].source
    for _, link in sharded.values():
        link.source.pass_on_writes()
    others = [t for t in tensors_in((use.args, use.kwargs)) if id(t) not in sharded]
    values = [given.get(id(tensor), tensor).detach() for tensor in others]
    with outside_torch_functions():
        shards: dict[int, Any] = {key: link.source.shard() for key, (_, link) in sharded.items()}
        own = target.writable_shard()
        can = own is not None and all(own.is_cut_like(shard) for shard in shards.values())
    numbers = replace_tensors(lambda tensor: None, (use.args, use.kwargs))  # type: ignore[arg-type,return-value]
    operands = sum(float(fingerprint(value)) for value in values)
    if not target.ranks.all_write_shards(target, (use.name, numbers), can=can, operands=operands):
        return False
    assert own is not None
    parts = {key: raw_data(shard.data) for key, shard in shards.items()}
    for tensor, value in zip(others, values, strict=True):
        part = own.cut(value.expand(own.shape)) if value.ndim else value
        parts[id(tensor)] = part.to(own.data.device)
    target.before_write()
    with torch.inference_mode(False), torch.no_grad():
        _call(use, use.function, parts)
    with outside_torch_functions():
        target.after_write()
    return True


def _copy(alias: torch.Tensor, *_: object) -> torch.Tensor:
    return alias.detach().clone()


_ALIAS_CLASSES = {
    kind: intercepting_subclass(
        kind,
        handle,
        link_for=staticmethod(link_of),
        __deepcopy__=_copy,
        __reduce_ex__=lambda alias, protocol: _copy(alias).__reduce_ex__(protocol),
    )
    for kind in (torch.Tensor, _Lazy)
}
