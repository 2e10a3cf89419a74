"""Parts whose tensors are read a range at a time: saving them in one process, and loading from them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch

from lockstep.checkpointing.format import values
from lockstep.checkpointing.format.manifest import (
    PartKind,
    PartRecord,
    Piece,
    TensorRecord,
    dtype_name,
    new_header,
)
from lockstep.checkpointing.format.planning import Item, TensorSource
from lockstep.checkpointing.format.reader import SHARED_DOCUMENT, Reader, Request, rank_document
from lockstep.checkpointing.parts.base import document_items
from lockstep.checkpointing.parts.objects import LOSS_SCALER, RNG_STATE
from lockstep.checkpointing.series import Series
from lockstep.checkpointing.snapshot import Snapshot
from lockstep.checkpointing.storage import Folder
from lockstep.checkpointing.writer import Save
from lockstep.errors import ConfigError
from lockstep.ranks.communicator import LocalCommunicator
from lockstep.rng import CPU
from lockstep.shards import Shard


@dataclasses.dataclass
class StreamedPart:
    kind: PartKind
    document: Any
    tensors: Mapping[str, TensorSource] = dataclasses.field(default_factory=dict)


def write_streamed(folder: Folder, step: int, written_by: str, parts: Mapping[str, StreamedPart]) -> None:
    if Series(folder).entries():
        raise ConfigError(f"{folder} is the root of a series, which this would hide. Name another folder.")
    parts = {**parts, LOSS_SCALER: StreamedPart("object", {}), RNG_STATE: StreamedPart("per_rank", None)}
    items = []
    for name, part in parts.items():
        document = rank_document(0) if part.kind == "per_rank" else SHARED_DOCUMENT
        items += document_items(name, document, values.encode(part.document, name))
        for key, tensor in part.tensors.items():
            values.check_storable(tensor.read(0, 0), f"{name}[{key!r}]")
            blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            items.append(Item(name, key, Shard(shape=tensor.shape, data=blank), source=tensor))
    header = new_header(step, written_by, world_size=1, data_parallel_size=1, seed=0)
    snapshot = Snapshot(header, {name: part.kind for name, part in parts.items()}, items)
    Save(folder, snapshot, rank=0).complete(LocalCommunicator(CPU))


class StreamedReader(Reader):
    """Presents parts as a checkpoint that one rank saved. `folder` only names their origin in messages."""

    def __init__(self, folder: Folder, step: int, parts: Mapping[str, StreamedPart]) -> None:
        self._parts = parts
        self._sources: list[TensorSource] = []
        manifest = new_header(step, "streamed", world_size=1, data_parallel_size=1, seed=0)
        manifest.parts = {
            name: PartRecord(part.kind, {key: self._record(source) for key, source in part.tensors.items()})
            for name, part in parts.items()
        }
        super().__init__(folder, manifest)

    def _record(self, source: TensorSource) -> TensorRecord:
        self._sources.append(source)
        piece = Piece(box=(), start=0, length=math.prod(source.shape), count=1, rank=0, stride=0)
        return TensorRecord(dtype_name(source.dtype), source.shape, [piece], key=len(self._sources) - 1)

    def read_documents(
        self, wanted: Mapping[str, str], devices: Mapping[str, torch.device] | None = None
    ) -> dict[str, Any]:
        return {part: self._parts[part].document for part in wanted}

    def _read_runs(self, requests: list[Request]) -> None:
        for tensor, out, start, _ in requests:
            if out.numel():
                out.view(-1).copy_(self._sources[tensor.key].read(start, start + out.numel()))
