"""Which rank writes which elements into which file, and how the ranks' reports become one index.

A rank plans from its own shards alone, with no communication. Only the first rank of a regular split reports it, so
the coordinator's work grows with tensors plus ranks.
"""

import functools
import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import msgspec
import torch

from lockstep.checkpointing.format.manifest import (
    DTYPES,
    FileRecord,
    PartKind,
    PartRecord,
    Piece,
    RankRecord,
    TensorRecord,
    dtype_name,
    makes_up_a_tensor,
    tensor_key,
)
from lockstep.errors import CheckpointError
from lockstep.shards import Shard, box_shape

# Small enough to upload in one request and to retry cheaply. A power of two, as pinned allocations are.
FILE_BYTES = 64 * 2**20
# Replicas don't share out a run in slices smaller than this.
SLICE_BYTES = 2**20

_DTYPE_NUMBERS = {name: number for number, name in enumerate(DTYPES)}


class TensorSource(Protocol):
    """A tensor that is read a range at a time, so that it need never be in memory in full."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def read(self) -> Callable[[int, int], torch.Tensor]:
        """From `start` and `stop` to those of its elements, flat."""


class Item(NamedTuple):
    """This rank's shard of one tensor in the checkpoint."""

    part: str
    name: str
    shard: Shard
    # Bulk items get files of their own part, so that loading one part reads no other's data.
    bulk: bool = True
    # Where the values come from, if the shard is a meta tensor.
    source: TensorSource | None = None


class WriteItem(NamedTuple):
    """Flat elements that this rank writes, from `start` in the item's tensor."""

    item: Item
    start: int
    data: torch.Tensor

    def entry(self) -> tuple[str, torch.Tensor]:
        """Its name in a safetensors header, and its values in the shape that the header gives them."""
        name, shape = f"{self.item.part}/{self.item.name}", self.item.shard.shape
        stop = self.start + self.data.numel()
        data = self.item.source.read(self.start, stop) if self.item.source else self.data
        if data.numel() == math.prod(shape):
            return name, data.reshape(shape)
        if box := self.item.shard.box:
            name += f"[{','.join(f'{offset}:{offset + size}' for offset, size in box)}]"
        return f"{name}[{self.start}:{stop}]", data


def own_range(item: Item) -> range:
    """The elements of the shard's data that this replica writes."""
    shard = item.shard
    count = shard.data.numel()
    if shard.replicas == 1 or not count:
        return range(count)
    length, turn = _slicing(item)
    return range(min(count, turn * length), min(count, (turn + 1) * length))


def _slicing(item: Item) -> tuple[int, int]:
    """The length of the slices that replicas share out, and the number of this one's."""
    shard = item.shard
    slices = 1 if shard.chunk else max(1, min(shard.replicas, shard.data.nbytes // SLICE_BYTES))
    # The name picks the first writer, so that small tensors are spread over the replicas too.
    return -(-shard.data.numel() // slices), (shard.replica - zlib.crc32(item.name.encode())) % shard.replicas


def piece_of(item: Item, rank: int, size: int) -> tuple[Piece, int] | None:
    """The piece in which this rank writes a run, and that run's number."""
    shard, mine = item.shard, own_range(item)
    if not mine:
        return None
    total, start = math.prod(box_shape(shard.shape, shard.box)), shard.start + mine.start
    length, stride = shard.chunk, shard.rank_stride
    if not length and (shard.replica, shard.replicas, shard.data.numel()) == (rank, size, total):
        length, stride = _slicing(item)[0], 1
    if not length or start % length or len(mine) != min(length, total - start):
        return Piece(shard.box, start, len(mine), 1, rank, 0), 0
    number = start // length
    return Piece(shard.box, 0, length, -(-total // length), (rank - number * stride) % size, stride), number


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


class WriteResult(msgspec.Struct, array_like=True):
    """What one rank tells the coordinator."""

    tensors: list[tuple[str, str, TensorRecord]]
    # The sum of the hashes of all pieces in which it writes a run.
    digest: int
    record: RankRecord | None = None
    # Those that hold no tensors of a part.
    files: list[FileRecord] = []


def declare(items: Iterable[Item], rank: int, size: int) -> WriteResult:
    """A rank reports the pieces that it begins. Rank 0 also names all tensors that it knows, for their order."""
    tensors, digest = [], 0
    for item in items:
        shard, found = item.shard, piece_of(item, rank, size)
        record = TensorRecord(dtype_name(shard.data.dtype), tuple(shard.shape), [])
        if found:
            digest += _hash(tensor_key(item.part, item.name), record, found[0])
            record.pieces += [found[0]] if found[1] == 0 else []
        if record.pieces or rank == 0 or (0 in shard.shape and shard.replica == 0):
            tensors.append((item.part, item.name, record))
    return WriteResult(tensors, digest % 2**64)


def _hash(key: int, tensor: TensorRecord, piece: Piece) -> int:
    """Python hashes tuples of integers alike in every process."""
    return hash((key, _DTYPE_NUMBERS[tensor.dtype], tensor.shape, msgspec.structs.astuple(piece)))


def merge_reports(reports: Sequence[WriteResult], kinds: Mapping[str, PartKind]) -> dict[str, PartRecord]:
    parts = {name: PartRecord(kind, {}) for name, kind in kinds.items()}
    for report in reports:
        for part, name, record in report.tensors:
            known = parts[part].tensors.setdefault(name, record)
            if (known.dtype, known.shape) != (record.dtype, record.shape):
                raise _disagreement(f"{name!r} in {part!r}")
            known.pieces += record.pieces if known is not record else []
    expected, keys, is_tiled = 0, set(), functools.cache(makes_up_a_tensor)
    for part, holder in parts.items():
        for name, record in holder.tensors.items():
            record.pieces.sort()
            if (key := tensor_key(part, name)) in keys:
                raise CheckpointError(f"The name of {name!r} in {part!r} has another's hash. Rename it.")
            if not is_tiled(record.shape, tuple(record.pieces)):
                raise _disagreement(f"{name!r} in {part!r}")
            keys.add(key)
            expected += sum(piece.count * _hash(key, record, piece) for piece in record.pieces)
    # Only so did every rank of each regular split write its run.
    if (expected - sum(report.digest for report in reports)) % 2**64:
        raise _disagreement("some weight or state")
    return parts


def _disagreement(subject: str) -> CheckpointError:
    return CheckpointError(
        f"The ranks' shards of {subject} don't make up one tensor, so nothing was committed. "
        "Every rank must hold the same model and optimizer."
    )
