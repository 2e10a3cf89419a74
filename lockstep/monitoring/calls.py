"""What the arguments of one call of a model tell about its work. Nothing here waits for the device."""

import functools
import inspect
import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from lockstep.data.batches import PACKING_FIELDS
from lockstep.data.host_copies import host_copy
from lockstep.data.origins import origin_of
from lockstep.pytree import children

# Calls whose sizes are within this factor of each other are taken to cost the same for each element.
SIZE_STEP = 1.1


class Lengths(NamedTuple):
    """Of a call's rows, without padding."""

    rows: int = 0
    positions: int = 0
    # On the host, or on their way there: each row's length, or else the sum of a packed batch's `position_ids`.
    of_rows: torch.Tensor | None = None
    sum_of_positions: torch.Tensor | None = None
    is_in_flight: bool = False

    def sums(self) -> tuple[float, float]:
        """Those of the lengths of all documents, and of their squares."""
        if self.of_rows is not None:
            lengths = self.of_rows.tolist()
            return sum(lengths), sum(length**2 for length in lengths)
        squares = self.positions**2 / max(self.rows, 1)
        if self.sum_of_positions is not None:
            # The first n odd numbers add up to the square of n.
            squares = min(squares, 2 * int(self.sum_of_positions) + self.positions)
        return self.positions, squares


def unsliced(tensor: torch.Tensor) -> torch.Tensor:
    origin = origin_of(tensor)
    return tensor if origin is None else origin.full


def leaves(node: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each with the nearest key above it."""
    members = None if isinstance(node, torch.Tensor) else children(node)
    if members is None:
        yield name, node
    else:
        for key, member in members.items():
            yield from leaves(member, key if isinstance(key, str) else name)


@functools.lru_cache(maxsize=256)
def _argument_names(kind: type, method: str) -> list[str]:
    function = getattr(kind, method, None)
    return list(inspect.signature(function).parameters)[1:] if inspect.isfunction(function) else []


class Call:
    def __init__(self, module: nn.Module, method: str, args: Any, kwargs: dict[str, Any]) -> None:
        self.args = args
        self.kwargs = {name: value for name, value in kwargs.items() if name not in PACKING_FIELDS}
        names = _argument_names(type(module), method)  # type: ignore[arg-type]
        named = dict(zip(names, args, strict=False)) | self.kwargs, args[len(names) :]
        self.leaves = [(name, leaf) for name, leaf in leaves(named) if name not in PACKING_FIELDS]
        tensors = [(name, unsliced(leaf)) for name, leaf in self.leaves if _is_dense(leaf)]
        self.tensors = [tensor for _, tensor in tensors]
        self.elements = max(sum(tensor.numel() for tensor in self.tensors), 1)
        self._fields = dict(reversed(tensors))
        # The rows and the length, for a call on tokens.
        self.grid = self._find_grid()
        # Whether its cost follows from the lengths of its rows alone.
        self.is_by_rows = self.grid is not None and all(map(self._follows_grid, self.tensors))
        self.kind: Hashable = (
            id(module),
            method,
            frozenset((name, tensor.ndim, tensor.requires_grad) for name, tensor in tensors),
            frozenset(pair for pair in self.leaves if isinstance(pair[1], bool)),
            None if self.is_by_rows else round(math.log(self.elements, SIZE_STEP)),
        )

    def _find_grid(self) -> tuple[int, int] | None:
        if (embeddings := self._fields.get("inputs_embeds")) is not None and embeddings.ndim == 3:
            return embeddings.shape[0], embeddings.shape[1]
        ids = self._fields.get("input_ids", self.tensors[0] if self.tensors else None)
        if ids is None or ids.ndim != 2 or ids.dtype not in (torch.int64, torch.int32):
            return None
        return ids.shape[0], ids.shape[1]

    def _follows_grid(self, tensor: torch.Tensor) -> bool:
        assert self.grid is not None
        rows, length = self.grid
        return tensor.ndim <= 3 and tensor.shape[:2] in ((), (rows,), (1, length), (rows, length))

    def lengths(self) -> Lengths:
        if self.grid is None:
            return Lengths()
        rows, length = self.grid
        mask, positions = self._fields.get("attention_mask"), self._fields.get("position_ids")
        if mask is not None and mask.shape == self.grid:
            counts = _best_copy(mask).count_nonzero(1)
            return Lengths(rows, rows * length, _to_host(counts), is_in_flight=not counts.is_cpu)
        if positions is not None and positions.shape in (self.grid, (1, length)):
            total = _best_copy(positions).expand(self.grid).sum()
            return Lengths(rows, rows * length, None, _to_host(total), is_in_flight=not total.is_cpu)
        return Lengths(rows, rows * length)


def _is_dense(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested


def _best_copy(tensor: torch.Tensor) -> torch.Tensor:
    on_host = host_copy(tensor)
    return tensor if on_host is None else on_host


def _to_host(tensor: torch.Tensor) -> torch.Tensor:
    """It has arrived once the step has waited for the device."""
    return tensor.to("cpu", non_blocking=True)
