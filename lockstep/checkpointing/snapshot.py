"""A job's state at one moment. Every save writes one: blocking, in the background, streamed or to shared memory."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence

import msgspec
import torch

from lockstep.checkpointing.format import layout
from lockstep.checkpointing.format.index import Written, encode_index
from lockstep.checkpointing.format.manifest import FileRecord, Manifest, PartKind, RankRecord, tensor_key
from lockstep.checkpointing.format.planning import (
    Item,
    WriteItem,
    WriteResult,
    declare,
    merge_reports,
    plan_files,
)
from lockstep.checkpointing.format.tensor_files import describe_file, lay_out
from lockstep.checkpointing.storage import Folder
from lockstep.checkpointing.storage.folder import map_in_threads


@dataclasses.dataclass
class Snapshot:
    """This rank's shards. They are live memory until `stage` has copied them. No method is collective."""

    header: Manifest
    kinds: Mapping[str, PartKind]
    items: Sequence[Item]

    @functools.cached_property
    def files(self) -> list[list[WriteItem]]:
        """What this rank writes into each of its data files."""
        return plan_files(self.items)

    @property
    def pieces(self) -> list[WriteItem]:
        return [piece for file in self.files for piece in file]

    def join_files(self) -> None:
        """Plan a single file, as in shared memory."""
        self.files = [self.pieces]

    def stage(self, buffers: Iterable[torch.Tensor]) -> None:
        """Copy each file's pieces into a buffer of host memory, after which the live state may change."""
        gpus = {piece.data.device for piece in self.pieces if piece.data.is_cuda}
        self.files = [_copy_into(buffer, file) for buffer, file in zip(buffers, self.files, strict=True)]
        for device in gpus:
            torch.cuda.synchronize(device)

    def paths(self, rank: int) -> list[str]:
        """The data files that `write` creates, and then the index."""
        data = [layout.data_file(self.header.id, rank, number) for number in range(len(self.files))]
        return [*data, layout.index_file(self.header.id, rank)]

    def write(self, folder: Folder, rank: int, export_files: Sequence[FileRecord] = ()) -> RankRecord:
        """Write this rank's data files, and its index, which also keeps the checksums of `export_files`."""
        *paths, index_path = self.paths(rank)

        def write_file(number: int) -> tuple[FileRecord, list[Written]]:
            entries = [piece.entry() for piece in self.files[number]]
            chunks, offsets = lay_out(dict(entries))
            record = describe_file(paths[number], chunks)
            folder.write(record.path, chunks)
            return record, [
                Written(tensor_key(piece.item.part, piece.item.name), number, offsets[name], data.nbytes)
                for piece, (name, data) in zip(self.files[number], entries, strict=True)
            ]

        written = map_in_threads(write_file, range(len(paths)), folder.concurrency)
        rows = [row for _, own in written for row in own]
        index, record = encode_index([file for file, _ in written], export_files, rows)
        folder.write(index_path, [index])
        return record

    def drop_tensors(self) -> None:
        """Once it is written, it must keep neither a model nor a staging buffer alive."""
        self.items, self.files = (), []

    def report(self, rank: int) -> WriteResult:
        """What the coordinator needs from this rank for the manifest, other than its files' record."""
        return declare(self.items, rank, self.header.world_size)

    def manifest(self, reports: Sequence[WriteResult]) -> Manifest:
        """The manifest of what all ranks have written."""
        return msgspec.structs.replace(
            self.header,
            ranks=[report.record for report in reports],
            files=reports[0].files,
            parts=merge_reports(reports, self.kinds),
        )


def _copy_into(buffer: torch.Tensor, pieces: Sequence[WriteItem]) -> list[WriteItem]:
    """The pieces, copied end to end into the bytes of `buffer`. Copies from a GPU are only started."""
    by_type: dict[torch.dtype, list[WriteItem]] = {}
    for piece in pieces:
        by_type.setdefault(piece.data.dtype, []).append(piece)
    staged = []
    # Widest first, so that each slice is aligned.
    for dtype in sorted(by_type, key=lambda dtype: -dtype.itemsize):
        counts = [piece.data.numel() for piece in by_type[dtype]]
        room, buffer = buffer.tensor_split([sum(counts) * dtype.itemsize])
        for piece, target in zip(by_type[dtype], room.view(dtype).split(counts), strict=True):
            target.copy_(piece.data, non_blocking=piece.data.is_cuda)
            staged.append(WriteItem(piece.item, piece.start, target))
    return staged
