"""Cutting batches of tokens along the sequence, for the ranks that share it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional as F

from lockstep.data.batches import IGNORED_LABEL
from lockstep.data.origins import full_tensor, mark, origin_of
from lockstep.pytree import children, rebuild

# Known by name: a shape could agree by chance, in some batches only.
TOKEN_FIELDS = ("input_ids", "attention_mask", "position_ids", "token_type_ids", "labels", "shift_labels")


def slice_lengths(length: int, size: int) -> list[int]:
    """Slices differ by one token at most. Padding them would add tokens that every loss had to leave out."""
    return [length // size + (rank < length % size) for rank in range(size)]


def cut(full: torch.Tensor, rank: int, size: int, dim: int = 1) -> torch.Tensor:
    return full.tensor_split(size, dim)[rank].clone(memory_format=torch.contiguous_format)


def next_labels(labels: torch.Tensor) -> torch.Tensor:
    """The label that each position predicts."""
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)


def slice_batch(node: Any, rank: int, size: int) -> Any:
    """`node` with this rank's slice of each mapping in it that holds `input_ids`."""
    members = children(node) if size > 1 else None
    if members is None:
        return node
    ids = members.get("input_ids") if isinstance(node, Mapping) else None
    if not isinstance(ids, torch.Tensor):
        return rebuild(node, {key: slice_batch(member, rank, size) for key, member in members.items()})
    if ids.ndim != 2 or ids.shape[1] < size or origin_of(ids):
        return node
    given = {name: members[name] for name in TOKEN_FIELDS if _is_per_token(members.get(name), ids)}
    added = {"position_ids": torch.arange(ids.shape[1], device=ids.device).expand_as(ids)}
    if "labels" in given:
        added["shift_labels"] = next_labels(given["labels"])
    added = {name: full for name, full in added.items() if members.get(name) is None}
    for name, full in (given | added).items():
        members[name] = mark(cut(full, rank, size), full, is_added=name in added)
    return rebuild(node, members)


def full_batch(node: Any) -> Any:
    """`node` as it was before slicing. Parts without a slice stay the same objects."""
    if isinstance(node, torch.Tensor):
        return full_tensor(node)
    members = children(node) or {}
    restored = {key: full_batch(member) for key, member in members.items()}
    if all(restored[key] is member for key, member in members.items()):
        return node
    if not isinstance(node, Mapping):
        return rebuild(node, restored)
    for key, member in members.items():
        if (origin := origin_of(member)) and origin.is_added:
            del restored[key]
        elif key in TOKEN_FIELDS and isinstance(member, torch.Tensor):
            restored[key] = full_tensor(member, beside=members.get("input_ids"))
    return rebuild(node, restored)


def _is_per_token(value: object, ids: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 2 and value.shape[1] == ids.shape[1]
