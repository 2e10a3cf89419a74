"""Whether all ranks hold the same dataset, told without loading a sample, which may open files or draw numbers."""

import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from lockstep.data.context import DataContext
from lockstep.errors import RankMismatchError

# How far to look: levels of wrappers and containers, and members of each.
DEPTH, WIDTH = 5, 16
OWN_SEED = "Each rank has its own RNG state, so give the split or shuffle one of its own"


def require_same_dataset(dataset: Any, context: DataContext) -> None:
    """Collective."""
    parts = list(_parts(dataset, DEPTH))
    splits = [list(map(int, part.indices[: 64 * WIDTH])) for part in parts if _is_split(part)]
    contents = [text for text in map(_glimpse, parts) if text]
    rows = context.comm.roll_call(
        "prepare_loader", [zlib.crc32(repr(x).encode()) for x in (splits, contents)]
    )
    if len({split for split, _ in rows}) > 1:
        raise RankMismatchError(
            "The ranks hold different subsets of the data, as after random_split, so one rank would train on "
            f"another's validation rows. {OWN_SEED}: random_split(..., generator=torch.Generator().manual_seed(0)). "
            "If each rank is meant to have its own part, call prepare_loader(loader, sharded=True)."
        )
    if len({content for _, content in rows}) > 1 and context.comm.rank == 0:
        context.warn_once(
            "The ranks' datasets seem to hold different rows, so the result depends on the world size, and a "
            f"random split would leak. {OWN_SEED}, or call prepare_loader(loader, sharded=True) if each rank is "
            "meant to have its own part."
        )


def _is_split(part: Any) -> bool:
    return isinstance(part, Subset) and all(hasattr(index, "__index__") for index in part.indices[:1])


def _parts(node: Any, depth: int) -> Iterator[Any]:
    yield node
    members: Any = ()
    if isinstance(node, list | tuple):
        members = node
    elif isinstance(node, dict):
        members = node.values()
    elif hasattr(type(node), "__getitem__") and not isinstance(node, torch.Tensor):
        # A dataset's own numbers and texts may name the rank or its cache folder.
        members = [m for m in getattr(node, "__dict__", {}).values() if not isinstance(m, int | float | str)]
        members = [] if hasattr(node, "cache_files") else members
    for member in itertools.islice(members, WIDTH) if depth else ():
        yield from _parts(member, depth - 1)


def _glimpse(part: Any) -> str:
    if (
        isinstance(part, torch.Tensor)
        and part.layout == torch.strided
        and not (part.is_meta or part.is_nested)
    ):
        return repr(part[(slice(2),) * part.ndim].tolist())
    if isinstance(part, np.ndarray) and not part.dtype.hasobject:
        return repr(part.flat[:WIDTH].tolist())
    return repr(part) if isinstance(part, int | float | str) else ""
