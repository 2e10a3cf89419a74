"""Working on the tensors of batches and model outputs, however they are nested.

PyTorch's own pytree takes an unregistered container, such as a tokenizer's `BatchEncoding` or a dataclass, for a leaf.
"""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch


def children(node: Any) -> dict[Any, Any] | None:
    """The members of a container by key, or None for a leaf."""
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, list | tuple) and not isinstance(node, torch.Size):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {f.name: getattr(node, f.name) for f in dataclasses.fields(node) if hasattr(node, f.name)}
    return None


def rebuild(node: Any, members: dict[Any, Any]) -> Any:
    """A new container of the same type as `node`, holding `members`."""
    if type(node) is dict:
        return members
    if isinstance(node, UserDict):
        # BatchEncoding's own copy would share its data, and its constructor would drop the encodings.
        clone = object.__new__(type(node))
        vars(clone).update(vars(node), data=members)
        return clone
    if isinstance(node, MutableMapping):
        filled = copy.copy(node)
        for key in [key for key in filled if key not in members]:
            del filled[key]
        for key, member in members.items():
            filled[key] = member
        return filled
    if isinstance(node, Mapping):
        return type(node)(members)  # type: ignore[call-arg]
    if isinstance(node, list | tuple):
        values = list(members.values())
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    record = copy.copy(node)
    for name, member in members.items():
        object.__setattr__(record, name, member)  # A dataclass may be frozen.
    return record


def map_tensors(function: Callable[[torch.Tensor], Any], node: Any) -> Any:
    """`node` in new containers, with `function` applied to each tensor."""
    if isinstance(node, torch.Tensor):
        return function(node)
    members = children(node)
    if members is None:
        return node
    return rebuild(node, {key: map_tensors(function, member) for key, member in members.items()})


def replace_tensors(function: Callable[[torch.Tensor], torch.Tensor], node: Any) -> Any:
    """Like `map_tensors`, but containers in which nothing changes stay the same objects."""
    if isinstance(node, torch.Tensor):
        return function(node)
    members = children(node) or {}
    replaced = {key: replace_tensors(function, member) for key, member in members.items()}
    return node if all(replaced[key] is members[key] for key in members) else rebuild(node, replaced)


def tensors_in(node: Any) -> Iterator[torch.Tensor]:
    if isinstance(node, torch.Tensor):
        yield node
    elif isinstance(node, torch.distributions.Distribution):
        yield from tensors_in(vars(node))
    else:
        for member in (children(node) or {}).values():
            yield from tensors_in(member)


# mypy can't order these two bases.
_Dict: Any = dict


class DictLike(MutableMapping[str, Any], _Dict):
    """A mapping of one's own that passes `isinstance(state, dict)`, as libraries ask it."""
