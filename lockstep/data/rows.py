"""Taking padded batches apart into rows, and joining rows into other batches, without changing any row's loss."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from lockstep.data.batches import IGNORED_LABEL
from lockstep.data.counts import count_targets
from lockstep.data.origins import origin_of
from lockstep.data.slices import TOKEN_FIELDS
from lockstep.errors import ConfigError

PER_TOKEN = (*TOKEN_FIELDS, "assistant_masks", "completion_mask", "loss_mask", "special_tokens_mask")
LABELS = ("labels", "shift_labels")
# Families with nothing but attention between positions, and kernels that take packed rows apart at no cost.
PACKING_FAMILIES = ("gemma", "gemma2", "granite", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3")
PACKING_ATTENTION = ("flash_attention_2", "flash_attention_3", "flex_attention")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelTraits:
    """What is known of all the trained models. The defaults assume nothing."""

    # Moving a row to the left changes nothing, as with rotary positions.
    has_relative_positions: bool = False
    # The output at a position of left padding doesn't depend on other positions.
    isolates_padding: bool = False
    keeps_packed_rows_apart: bool = False
    has_two_sequences: bool = False
    # The results depend on the padding of batches that are wider than this, so their rows keep it.
    trims_up_to: float = math.inf
    # Padding may be added up to this width, where that is known.
    most_positions: int | None = None
    pad_token: int = 0


@dataclasses.dataclass(frozen=True)
class Row:
    # As arrays, whose pickles are small.
    tokens: dict[str, np.ndarray]
    others: dict[str, Any]

    def __len__(self) -> int:
        return len(self.tokens["attention_mask"])


def refuse(cause: str) -> NoReturn:
    raise ConfigError(
        f"accumulate(max_tokens=...) can't regroup these batches: {cause}, or leave max_tokens out."
    )


def split(batch: Any, traits: ModelTraits) -> tuple[list[Row], int | None]:
    """The rows without the padding that they can do without, and the token that it was made of."""
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2 or "input_ids" not in batch or not mask.numel():
        refuse("one is no mapping with input_ids and an attention_mask of two dimensions. Collate them so")
    if origin_of(mask):
        refuse("they are slices of sequences already. Pass the prepared loader itself")
    if traits.has_two_sequences:
        refuse(
            "the model is an encoder and a decoder, with two lengths for each row. Group by length in the sampler"
        )
    tokens, others = _sort_fields(batch, mask.shape)
    is_real = tokens["attention_mask"] != 0
    starts, stops = is_real.argmax(1), is_real.shape[1] - is_real[:, ::-1].argmax(1)
    stops[~is_real.any(1)] = 1
    for name in tokens.keys() & LABELS:
        if (tokens[name][~is_real] != IGNORED_LABEL).any():
            refuse(f"the padding has {name}, so the loss depends on how much there is. Set those to -100")
    if "labels" in tokens:
        # Such a label is predicted from the padding before it.
        starts -= (
            needs_padding := (starts > 0) & (tokens["labels"][range(len(starts)), starts] != IGNORED_LABEL)
        )
        if needs_padding.any() and not traits.isolates_padding and is_real.shape[1] <= traits.trims_up_to:
            refuse(
                "a row's first token has a label, which would be predicted from left padding. Set it to -100"
            )
    if not traits.has_relative_positions:
        starts[:] = 0
    if is_real.shape[1] > traits.trims_up_to:
        if traits.trims_up_to and "position_ids" in tokens:
            refuse("the model's rotary frequencies follow each batch's largest position_ids. Drop that field")
        starts[:], stops[:] = 0, is_real.shape[1]
    rows = [
        Row(
            {name: array[row, start:stop] for name, array in tokens.items()},
            {k: v[row] for k, v in others.items()},
        )
        for row, (start, stop) in enumerate(zip(starts, stops, strict=True))
    ]
    return rows, next(iter(tokens["input_ids"][~is_real][:1].tolist()), None)


def count_labels(row: Row) -> int:
    name = next((name for name in LABELS if name in row.tokens), None)
    return int(count_targets(row.tokens[name])) if name else 0


def is_left_padded(batch: Any) -> bool:
    return not batch["attention_mask"][:, 0].all()


def _sort_fields(batch: Mapping[str, Any], shape: torch.Size) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    tokens, others = {}, dict[str, Any]()
    for name, value in batch.items():
        is_tensor = (
            isinstance(value, torch.Tensor) and value.dtype != torch.bfloat16 and not value.requires_grad
        )
        if is_tensor and name in PER_TOKEN and value.shape == shape:
            tokens[name] = value.cpu().numpy()
        elif is_tensor and value.shape == shape[:1]:
            others[name] = value.cpu().numpy()
        elif isinstance(value, list) and len(value) == shape[0] and all(type(each) is str for each in value):
            others[name] = value
        else:
            refuse(
                f"{name!r} is neither one of {', '.join(PER_TOKEN)}, nor one number or text for each row. Drop it"
            )
    if "input_ids" not in tokens:
        refuse("input_ids has not the shape of attention_mask. Collate them alike")
    return tokens, others


def padded(rows: Sequence[Row], pad_token: int, at_least: int = 1) -> dict[str, Any]:
    """Padded on the right, which moves no token."""
    width, batch = max(at_least, *map(len, rows)), dict[str, Any]()
    fills = {"input_ids": pad_token} | dict.fromkeys(LABELS, IGNORED_LABEL)
    for name, first in rows[0].tokens.items():
        array = np.full((len(rows), width), fills.get(name, 0), first.dtype)
        for line, row in zip(array, rows, strict=True):
            line[: len(row)] = row.tokens[name]
        batch[name] = torch.from_numpy(array)
    for name, first in rows[0].others.items():
        values = [row.others[name] for row in rows]
        batch[name] = values if type(first) is str else torch.from_numpy(np.array(values))
    return batch


def can_be_packed(row: Row) -> bool:
    is_plain = not row.others and row.tokens.keys() == {"attention_mask", "input_ids", "labels"}
    return is_plain and bool(row.tokens["attention_mask"].all())


def packed(rows: Sequence[Row]) -> dict[str, Any]:
    """One long row. transformers tells its parts by their positions, where there is neither a mask nor a cache."""
    ids, labels = (np.concatenate([row.tokens[name] for row in rows]) for name in ("input_ids", "labels"))
    positions = np.concatenate([np.arange(len(row)) for row in rows])
    labels[positions == 0] = IGNORED_LABEL
    fields = {"input_ids": ids, "labels": labels, "position_ids": positions}
    batch = {name: torch.from_numpy(array)[None] for name, array in fields.items()}
    return batch | document_lengths(batch["position_ids"][0]) | {"use_cache": False}


def document_lengths(positions: torch.Tensor) -> dict[str, Any]:
    """FlashAttention's arguments for one packed row. Without them, each layer reads the positions from the device."""
    (starts,) = (positions.diff() != 1).nonzero(as_tuple=True)
    bounds = torch.tensor([0, *(starts + 1).tolist(), len(positions)], dtype=torch.int32, device="cpu")
    longest = int(bounds.diff().max())
    return {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
    }
