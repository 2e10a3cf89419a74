"""Writing a checkpoint in one process, from tensors that are read a range at a time."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from lockstep.checkpointing.format import values
from lockstep.checkpointing.format.manifest import PartKind, new_header
from lockstep.checkpointing.format.planning import Item, WriteItem
from lockstep.checkpointing.format.reader import SHARED_DOCUMENT, rank_document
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
    # Each has a `shape`, a `dtype` and `read(start, stop)`, which gives those of its elements, flat.
    tensors: dict[str, Any] = dataclasses.field(default_factory=dict)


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
            items.append(Item(name, key, Shard(shape=tensor.shape, data=blank)))
    header = new_header(step, written_by, world_size=1, data_parallel_size=1, seed=0)
    save = _StreamedSave(
        folder, Snapshot(header, {name: part.kind for name, part in parts.items()}, items), 0
    )
    save.parts, comm = parts, LocalCommunicator(CPU)
    save.begin(comm)
    save.write()
    save.commit(comm)


class _StreamedSave(Save):
    """It is planned on tensors with no memory, and reads each file's elements as it comes to it."""

    parts: Mapping[str, StreamedPart]

    def _with_data(self, piece: WriteItem) -> WriteItem:
        if not piece.data.is_meta:
            return piece
        source = self.parts[piece.item.part].tensors[piece.item.name]
        return piece._replace(data=source.read(piece.start, piece.start + piece.data.numel()))
