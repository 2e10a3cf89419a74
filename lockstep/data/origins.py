"""Telling a slice of a sequence from a whole one. The mark is on the tensor, so it survives any repacking."""

import dataclasses
from typing import Any

import torch

from lockstep.errors import ConfigError
from lockstep.internals.torch import version


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Origin:
    full: torch.Tensor
    # Whether slicing made this field, as it does `position_ids`, or the batch came with it.
    is_added: bool
    version: int


def mark(piece: torch.Tensor, full: torch.Tensor, *, is_added: bool = False) -> torch.Tensor:
    vars(piece)["lockstep_origin"] = Origin(full=full, is_added=is_added, version=version(piece))
    return piece


def origin_of(value: object) -> Origin | None:
    return vars(value).get("lockstep_origin") if isinstance(value, torch.Tensor) else None


def is_as_added(value: torch.Tensor) -> bool:
    """Whether slicing made this tensor, and nobody has changed it."""
    origin = origin_of(value)
    return origin is not None and origin.is_added and origin.version == version(value)


def full_tensor(tensor: torch.Tensor, *, beside: Any = None) -> torch.Tensor:
    """`beside` is its batch's `input_ids`. Where those are a slice, so is a tensor of their shape."""
    origin = origin_of(tensor)
    is_replaced = origin is None and origin_of(beside) is not None and tensor.shape == beside.shape
    if is_replaced or (origin is not None and origin.version != version(tensor)):
        raise ConfigError(
            "A slice of a sequence was changed or replaced, so the whole that it was cut from is out of "
            "date. Make the change in the loader's collate_fn, or join the slices with "
            "lockstep.sequence.gather."
        )
    return tensor if origin is None else origin.full
