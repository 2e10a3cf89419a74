"""What each field of a batch has a value for: each position of a sequence, each sample, or the whole batch."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from lockstep.data import images
from lockstep.data.origins import origin_of
from lockstep.errors import ConfigError
from lockstep.pytree import rebuild, tensors_in

MASK, IDS = "attention_mask", "input_ids"

# The keys that lead to a field, through nested mappings.
Path = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Field:
    # Of a tensor.
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] = ()
    # For a value at each position: its sequence's mask, and whether it lacks one position, as after a shift.
    mask: Path | None = None
    is_shifted: bool = False


@dataclasses.dataclass(frozen=True)
class Layout:
    """A sample may have several sequences, as a chosen and a rejected answer. All batches have one layout."""

    fields: dict[Path, Field]
    constants: dict[Path, Any]
    # For each sequence's mask, its dimensions between the samples and the positions.
    masks: dict[Path, tuple[int, ...]]

    def describe(self) -> str:
        return repr([sorted(map(repr, part.items())) for part in (self.fields, self.constants, self.masks)])


def refuse(cause: str) -> NoReturn:
    raise ConfigError(f"max_tokens can't regroup these batches: {cause}, or leave max_tokens out.")


def flatten(node: Any, path: Path = ()) -> dict[Path, Any]:
    if not isinstance(node, Mapping):
        return {path: node}
    return {
        inner: leaf for key, member in node.items() for inner, leaf in flatten(member, (*path, key)).items()
    }


def unflatten(like: Any, leaves: Mapping[Path, Any], path: Path = ()) -> Any:
    """In the containers of the batch `like`."""
    if path in leaves:
        return leaves[path]
    keys = dict.fromkeys(inner[len(path)] for inner in leaves if inner[: len(path)] == path)
    return rebuild(like, {key: unflatten(like.get(key), leaves, (*path, key)) for key in keys})


def beside(mask: Path, name: str) -> Path:
    """From `chosen_attention_mask` to `chosen_labels`, say."""
    return (*mask[:-1], mask[-1].replace(MASK, name))


def sequence_of(path: Path, masks: Mapping[Path, Any]) -> Path | None:
    """The mask in the same mapping whose prefix or suffix the field has too."""
    affixes = {mask: mask[-1].replace(MASK, "").strip("_") for mask in masks if mask[:-1] == path[:-1]}
    fitting = [mask for mask, affix in affixes.items() if affix in str(path[-1])]
    return max(fitting, key=lambda mask: len(affixes[mask]), default=None)


def layout_of(leaves: dict[Path, Any], *, encodes_and_decodes: bool) -> Layout:
    masks = {path: mask for path, mask in leaves.items() if _is_mask(path, leaves)}
    if not masks or len({len(mask) for mask in masks.values()}) > 1:
        refuse("one is no mapping with input_ids and an attention_mask of the same shape. Collate them so")
    if any(map(origin_of, masks.values())):
        refuse("they are slices of sequences already. Pass the prepared loader itself")
    if encodes_and_decodes:
        refuse(
            "the model is an encoder and a decoder, with two lengths for each row. Group by length in the sampler"
        )
    if len(masks) > 1 and any("prompt" in str(path) for path in masks):
        refuse("new padding could come between a prompt and its answer. Join each answer to its prompt")
    fields, constants = {}, {}
    for path, value in leaves.items():
        if isinstance(value, bool | int | float | str | None):
            constants[path] = value
        elif path[0] not in images.FIELDS or (IDS,) not in leaves:
            fields[path] = _field(path, value, masks)
    constants = {path: value for path, value in constants.items() if path[0] not in images.FIELDS}
    return Layout(fields, constants, {path: tuple(mask.shape[1:-1]) for path, mask in masks.items()})


def _is_mask(path: Path, leaves: dict[Path, Any]) -> bool:
    mask = leaves[path]
    if not (path and isinstance(path[-1], str) and MASK in path[-1] and torch.is_tensor(mask)):
        return False
    return (
        mask.ndim > 1
        and bool(mask.numel())
        and getattr(leaves.get(beside(path, IDS)), "shape", None) == mask.shape
    )


def _field(path: Path, value: Any, masks: dict[Path, torch.Tensor]) -> Field:
    count, own = len(next(iter(masks.values()))), sequence_of(path, masks)
    if isinstance(value, list) and len(value) == count and next(tensors_in(value), None) is None:
        return Field()
    if torch.is_tensor(value) and value.shape[:1] == (count,) and not value.requires_grad:
        *rows, width = masks[own].shape if own else (count, 0)
        found = (
            value.shape[len(rows)] if value.ndim > len(rows) and [*value.shape[: len(rows)]] == rows else None
        )
        if own and found is not None and (found == width or found == width - 1 > 1):
            return Field(value.dtype, tuple(value.shape[len(rows) + 1 :]), own, is_shifted=found < width)
        if value.numel() == count or [*value.shape] == rows:
            return Field(value.dtype, tuple(value.shape[1:]))
    refuse(
        f"{'.'.join(map(str, path))!r} has neither a value for each position of input_ids nor one for each row, or it "
        "requires a gradient. Pad it like input_ids, detach it, drop it"
    )
