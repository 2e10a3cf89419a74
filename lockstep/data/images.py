"""Which of a batch's images and videos belong to which row, in the layouts of transformers' processors."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from lockstep.errors import ConfigError


class Medium(NamedTuple):
    pixels: str
    # The config's attribute with the token that stands for a part of one.
    token: str
    # Where there is a grid, `pixels` has an entry for each patch of each image, and otherwise for each image.
    grid: str
    # Further fields with an entry for each image.
    others: tuple[str, ...]


MEDIA = (
    Medium("pixel_values", "image_token_id", "image_grid_thw", ("image_sizes", "pixel_attention_mask")),
    Medium("pixel_values_videos", "video_token_id", "video_grid_thw", ("second_per_grid_ts",)),
)
FIELDS = frozenset(name for each in MEDIA for name in (each.pixels, each.grid, *each.others))


def split(batch: Mapping[str, Any], tokens: Mapping[str, int | None]) -> list[dict[str, torch.Tensor]]:
    """Each row's part of `FIELDS`. `tokens` has the value of each medium's token, where the model tells it."""
    ids = batch["input_ids"].cpu().numpy()
    rows: list[dict[str, torch.Tensor]] = [{} for _ in ids]
    for medium in MEDIA:
        names = [name for name in (medium.pixels, medium.grid, *medium.others) if batch.get(name) is not None]
        if not names:
            continue
        if medium.pixels not in names or not torch.is_tensor(batch[medium.pixels]) or ids.ndim != 2:
            raise _unknown(names[0])
        fields = {name: torch.as_tensor(batch[name]).detach().cpu() for name in names}
        has_grid = medium.grid in fields
        sizes = fields[medium.grid].prod(1).numpy() if has_grid else np.ones(len(fields[medium.pixels]), int)
        ends = _ends(ids == tokens.get(medium.token), sizes, fields)
        if ends is None or any(len(fields[name]) != len(sizes) for name in names[1:]):
            raise _unknown(medium.pixels)
        for name, values in fields.items():
            cuts = np.append(0, sizes.cumsum())[ends] if has_grid and name == medium.pixels else ends
            for row, part in zip(rows, values.tensor_split(cuts[:-1].tolist()), strict=True):
                # Pickling a view would send all of its base.
                row |= {name: part.clone()} if len(part) else {}
    return rows


def _ends(is_image: np.ndarray, sizes: np.ndarray, fields: Mapping[str, Any]) -> np.ndarray | None:
    """How many images the rows up to each one have."""
    counts = is_image.sum(1)
    is_padded_by_row = "pixel_attention_mask" in fields
    if len(sizes) == len(counts) and (is_padded_by_row or counts.all() or not counts.any()):
        return np.arange(len(counts)) + 1
    if is_padded_by_row or not counts.any():
        return None
    if "image_sizes" in fields:
        # Each image has a run of tokens, of a length that only the processor knows.
        ends = (is_image[:, 0] + (is_image[:, 1:] > is_image[:, :-1]).sum(1)).cumsum()
        return ends if ends[-1] == len(sizes) else None
    # An image's tokens are in proportion to its size.
    bounds, reached = np.append(0, sizes.cumsum()) * counts.sum(), counts.cumsum() * sizes.sum()
    return bounds.searchsorted(reached) if np.isin(reached, bounds).all() else None


def join(rows: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    joined = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        parts = [row[name] for row in rows if name in row]
        largest = np.max([part.shape for part in parts], 0)
        missing = [(largest - part.shape)[:0:-1].tolist() for part in parts]
        # Processors pad with zeros where they also tell each image's size.
        if any(map(any, missing)) and not any(row.keys() & MEDIA[0].others for row in rows):
            raise ConfigError(f"max_tokens can't join {name} of different shapes. Give all images one size.")
        padding = ([side for each in lacks for side in (0, each)] for lacks in missing)
        joined[name] = torch.cat([F.pad(part, sides) for part, sides in zip(parts, padding, strict=True)])
    return joined


def _unknown(name: str) -> ConfigError:
    return ConfigError(
        f"max_tokens can't tell which rows the entries of {name!r} belong to. Give each row one, as tensors from the "
        "model's own processor, or leave max_tokens out."
    )
