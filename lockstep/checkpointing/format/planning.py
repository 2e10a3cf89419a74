"""Which rank writes which elements into which file, and how the ranks' reports become one index.

A rank plans from its own shards alone, with no communication, so the work grows with their number.
"""

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import torch

from lockstep.checkpointing.format.manifest import (
    FileRecord,
    PartKind,
    PartRecord,
    Piece,
    TensorRecord,
    dtype_name,
)
from lockstep.errors import CheckpointError
from lockstep.shards import Shard

# Small enough to upload in one request and to retry cheaply. A power of two, as pinned allocations are.
FILE_BYTES = 64 * 2**20
# Replicas don't share out a run in slices smaller than this.
SLICE_BYTES = 2**20


class Item(NamedTuple):
    """This rank's shard of one tensor in the checkpoint."""

    part: str
    name: str
    shard: Shard
    # Bulk items get files of their own part, so that loading one part reads no other's data.
    bulk: bool = True


class WriteItem(NamedTuple):
    """Flat elements that this rank writes, from `start` in the item's tensor."""

    item: Item
    start: int
    data: torch.Tensor

    def entry(self) -> tuple[str, torch.Tensor]:
        """Its name and shape in a safetensors header."""
        name, shape = f"{self.item.part}/{self.item.name}", self.item.shard.shape
        if self.data.numel() == math.prod(shape):
            return name, self.data.reshape(shape)
        return f"{name}[{self.start}:{self.start + self.data.numel()}]", self.data


def own_range(item: Item) -> range:
    """The elements of the shard's data that this replica writes."""
    shard = item.shard
    count = shard.data.numel()
    if shard.replicas == 1:
        return range(count)
    slices = max(1, min(shard.replicas, shard.data.nbytes // SLICE_BYTES))
    # The name picks the first writer, so that small tensors are spread over the replicas too.
    turn = (shard.replica - zlib.crc32(item.name.encode())) % shard.replicas
    return range(count * turn // slices, count * (turn + 1) // slices) if turn < slices else range(0)


def plan_files(items: Iterable[Item]) -> list[list[WriteItem]]:
    """This rank's files, each as the slices that it holds."""
    streams: dict[str | None, list[Item]] = {}
    for item in items:
        streams.setdefault(item.part if item.bulk else None, []).append(item)
    files: list[list[WriteItem]] = []
    for stream in streams.values():
        room = 0
        for item in stream:
            mine = own_range(item)
            if not mine:
                continue
            # Training waits for this, and each call into torch counts: a model has thousands of tensors.
            flat = item.shard.data
            flat = (flat.detach() if flat.requires_grad else flat).flatten()
            width, count = flat.itemsize, flat.numel()
            while mine:
                if room < width:
                    files.append([])
                    room = FILE_BYTES
                taken = mine[: room // width]
                data = flat if len(taken) == count else flat[taken.start : taken.stop]
                files[-1].append(WriteItem(item, item.shard.start + taken.start, data))
                room -= len(taken) * width
                mine = mine[len(taken) :]
    return files


class Written(msgspec.Struct, array_like=True, gc=False):
    """Where one slice went. `start` counts bytes within its tensor."""

    part: str
    name: str
    start: int
    offset: int
    length: int


class WriteResult(msgspec.Struct, array_like=True):
    """What one rank tells the coordinator."""

    tensors: list[tuple[str, str, TensorRecord]]
    files: list[tuple[FileRecord, list[Written]]]


def declare(items: Iterable[Item], rank: int) -> list[tuple[str, str, TensorRecord]]:
    """The tensors whose type and shape this rank reports. Rank 0 reports all that it knows, in order."""
    return [
        (item.part, item.name, TensorRecord(dtype_name(item.shard.data.dtype), tuple(item.shard.shape), []))
        for item in items
        if rank == 0 or 0 in item.shard.shape or (item.shard.start == 0 and 0 in own_range(item))
    ]


def merge_reports(
    reports: Sequence[WriteResult], kinds: Mapping[str, PartKind]
) -> tuple[list[FileRecord], dict[str, PartRecord]]:
    parts = {name: PartRecord(kind, {}) for name, kind in kinds.items()}
    files: list[FileRecord] = []
    found: dict[tuple[str, str], list[tuple[int, Piece]]] = {}
    for report in reports:
        for part, name, record in report.tensors:
            if parts[part].tensors.setdefault(name, record) != record:
                raise _disagreement(part, name)
        for file, slices in report.files:
            for written in slices:
                piece = Piece(len(files), written.offset, written.length)
                found.setdefault((written.part, written.name), []).append((written.start, piece))
            files.append(file)
    for part, holder in parts.items():
        for name, record in holder.tensors.items():
            end = 0
            for start, piece in sorted(found.pop((part, name), []), key=lambda pair: pair[0]):
                if start != end:
                    raise _disagreement(part, name)
                record.pieces.append(piece)
                end += piece.length
            if end != record.nbytes:
                raise _disagreement(part, name)
    if found:
        raise _disagreement(*next(iter(found)))
    return files, parts


def _disagreement(part: str, name: str) -> CheckpointError:
    return CheckpointError(
        f"The ranks' shards of {name!r} in {part!r} don't make up one tensor, so nothing was committed. "
        "Every rank must hold the same model and optimizer."
    )
