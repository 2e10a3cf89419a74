"""Whether all ranks hold the same dataset, told without loading a sample, which may open files or draw numbers."""

import dataclasses
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from lockstep.data.context import DataContext
from lockstep.errors import RankMismatchError
from lockstep.ranks.agreement import are_alike
from lockstep.ranks.communicator import name_ranks

# How far to look: levels of wrappers and containers, members of each, and characters of a text.
DEPTH, WIDTH, TEXT = 6, 16, 256
MOST_PARTS = 4096
OWN_SEED = "Each rank has its own RNG state, so give the split or shuffle one of its own"
OWN_PART = "If each rank is meant to have its own part, call prepare_loader(loader, sharded=True)."

Path = tuple[Any, ...]


def require_same_dataset(dataset: Any, context: DataContext, *, compares_rows: bool = True) -> None:
    """Collective."""
    comm = context.comm
    parts = list(itertools.islice(_parts(dataset, ("dataset",), DEPTH), MOST_PARTS))
    splits = [list(map(int, part.indices[: 64 * WIDTH])) for _, part in parts if _is_split(part)]
    mine = {
        path: fingerprint
        for path, part in parts
        if compares_rows and (fingerprint := _fingerprint(part)) is not None
    }
    first = comm.broadcast_object(mine)
    # What only one of them holds, such as a cache, says nothing.
    odd = [path for path in mine if path in first and not are_alike(mine[path], first[path])]
    rows = comm.roll_call("prepare_loader", [zlib.crc32(repr(splits).encode()), bool(odd)])
    if len({split for split, _ in rows}) > 1:
        raise RankMismatchError(
            "The ranks hold different subsets of the data, as after random_split, so one rank would train on "
            f"another's validation rows. {OWN_SEED}: random_split(..., generator=torch.Generator().manual_seed(0)). "
            f"{OWN_PART}"
        )
    if ranks := [rank for rank, (_, differs) in enumerate(rows) if differs]:
        place = ".".join(map(str, comm.broadcast_object(odd[:1], ranks[0])[0]))
        raise RankMismatchError(
            f"The dataset of {name_ranks(ranks)} holds different rows than rank 0's (at {place}), so a random split "
            f"would leak and the result would depend on the world size. {OWN_SEED}, as in train_test_split(..., "
            f"seed=0), or build the data after torch.manual_seed(0) on every rank. {OWN_PART} If the samples are the "
            "same and only something like their paths differs, pass sharded=False."
        )


def _is_split(part: Any) -> bool:
    return isinstance(part, Subset) and all(hasattr(index, "__index__") for index in part.indices[:1])


def _spread(length: int, count: int = WIDTH) -> list[int]:
    """From the first place to the last, since two samples of a sorted list may begin alike."""
    return sorted({place * (length - 1) // (count - 1) for place in range(count)}) if length else []


def _parts(node: Any, path: Path, depth: int) -> Iterator[tuple[Path, Any]]:
    yield path, node
    if depth:
        for key, member in _members(node).items():
            yield from _parts(member, (*path, key), depth - 1)


def _members(node: Any) -> dict[Any, Any]:
    if isinstance(node, list | tuple) or (
        isinstance(node, np.ndarray) and node.dtype.hasobject and node.ndim
    ):
        return {} if _is_flat(node) else {f"{n} of {len(node)}": node[n] for n in _spread(len(node))}
    if isinstance(node, dict):
        keys = sorted((key for key in node if isinstance(key, int | str)), key=str)
        return {keys[place]: node[keys[place]] for place in _spread(len(keys))}
    if hasattr(type(node), "cache_files") and hasattr(node, "num_rows") and hasattr(node, "with_format"):
        # Hugging Face's rows as they are stored: not decoded, and with no transform.
        return {"rows": node.with_format("arrow")[_spread(len(node))].to_pylist()}
    if hasattr(type(node), "iloc"):
        return {"rows": node.iloc[_spread(len(node))].to_numpy().tolist()}
    if hasattr(type(node), "__getitem__") and not isinstance(node, torch.Tensor):
        # A dataset's own numbers and texts may name the rank or its cache folder.
        return {
            k: v for k, v in getattr(node, "__dict__", {}).items() if not isinstance(v, int | float | str)
        }
    return (
        dict(getattr(node, "__dict__", {}))
        if dataclasses.is_dataclass(node) and not isinstance(node, type)
        else {}
    )


def _is_flat(node: Any) -> bool:
    return all(isinstance(node[place], int | float | str | bytes) for place in _spread(len(node)))


def _fingerprint(part: Any) -> Any:
    is_tensor = isinstance(part, torch.Tensor) and part.layout == torch.strided
    if (is_tensor and not (part.is_meta or part.is_nested)) or (
        isinstance(part, np.ndarray) and part.dtype != object
    ):
        # Rows may all begin alike, as with a start token, or end alike, with padding.
        for dim, length in enumerate(part.shape):
            step = max(1, -(-length // (WIDTH if dim < 2 else 3)))
            part = part[(slice(None),) * dim + (slice(None, None, step),)]
        return part.tolist()
    if isinstance(part, list | tuple | np.ndarray):
        is_flat = getattr(part, "ndim", 1) and len(part) and _is_flat(part)
        return [_fingerprint(part[place]) for place in _spread(len(part))] if is_flat else None
    if isinstance(part, str | bytes):
        return part[:TEXT], part[-TEXT:]
    return part if isinstance(part, int | float) else None
