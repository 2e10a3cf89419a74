"""sdpa under a boolean mask, a block of queries at a time.

sdpa turns the mask into a bias of length by length, which no rank's share of the heads makes smaller.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

MOST_BLOCKS = 8
# A smaller block would save little memory, and leave a GPU partly idle.
FEWEST_QUERIES = 512


class Block(NamedTuple):
    queries: slice
    # Those that any of the queries may see. Leaving out the others pays for computing each block twice.
    keys: slice


def is_worthwhile(mask: torch.Tensor) -> bool:
    return mask.shape[-2] == mask.shape[-1] > FEWEST_QUERIES


def find_blocks(mask: torch.Tensor) -> list[Block]:
    """It waits for the device once."""
    size = max(FEWEST_QUERIES, -(-mask.shape[-2] // MOST_BLOCKS))
    seen = torch.stack([rows.any((0, 1, 2)) for rows in mask.split(size, -2)]).cpu().numpy()
    # A block that sees no key gets them all, so that its result is what sdpa makes of such rows.
    return [
        Block(slice(index * size, (index + 1) * size), slice(keys.argmax(), len(keys) - keys[::-1].argmax()))
        for index, keys in enumerate(seen)
    ]


def attend(
    sdpa: Callable[..., torch.Tensor],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    blocks: list[Block],
) -> torch.Tensor:
    """`sdpa` takes these four, and returns (batch, queries, heads, width)."""
    outputs = []
    for queries, keys in blocks:
        parts = query[:, :, queries], key[:, :, keys], value[:, :, keys], mask[:, :, queries, keys]
        # Without checkpointing, all the blocks' biases would be kept until the backward pass.
        is_kept = torch.is_grad_enabled()
        outputs.append(checkpoint(sdpa, *parts, use_reentrant=False) if is_kept else sdpa(*parts))
    # Autocast has a rule for `cat`, which refuses the other half type.
    with torch.autocast(query.device.type, enabled=False):
        return torch.cat(outputs, 1)
