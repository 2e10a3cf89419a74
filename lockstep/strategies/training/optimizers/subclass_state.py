"""Optimizer state that is a tensor subclass, as torchao's 8-bit moments are, as plain values and back."""

from collections.abc import Iterator
from typing import Any

import torch

from lockstep.errors import CheckpointError

CLASS_KEY = "tensor_subclass"


def flatten_subclass(value: Any) -> Any:
    if not hasattr(type(value), "__tensor_flatten__"):
        return value
    names, context = value.__tensor_flatten__()
    tensors = {name: flatten_subclass(getattr(value, name)) for name in names}
    return {CLASS_KEY: _label(type(value)), "tensors": tensors, "context": context, "shape": value.shape}


def unflatten_subclass(value: Any) -> Any:
    """Only a class that is already imported is found, so a file can't make any code run."""
    if not isinstance(value, dict) or CLASS_KEY not in value:
        return value
    kind: Any = next((kind for kind in _subclasses(torch.Tensor) if _label(kind) == value[CLASS_KEY]), None)
    if not hasattr(kind, "__tensor_unflatten__"):
        raise CheckpointError(
            f"The optimizer's state is a {value[CLASS_KEY]!r}, which this program has not imported. Resume with "
            "the optimizer that saved it."
        )
    tensors = {name: unflatten_subclass(inner) for name, inner in value["tensors"].items()}
    strides = torch.empty(value["shape"], device="meta").stride()
    return kind.__tensor_unflatten__(tensors, value["context"], value["shape"], strides)


def _label(kind: type) -> str:
    """Without the inner modules, which a package may rearrange."""
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
