"""A job's state at one moment, before it is written anywhere."""

import dataclasses
from collections.abc import Mapping, Sequence

import msgspec
import torch

from lockstep.checkpointing.format.manifest import Manifest, PartKind
from lockstep.checkpointing.format.planning import Item, WriteItem, WriteResult, merge_reports
from lockstep.transfers import empty_on_host


@dataclasses.dataclass
class Snapshot:
    """This rank's shards. They are live memory until `copy_into` has staged them."""

    header: Manifest
    kinds: Mapping[str, PartKind]
    items: Sequence[Item]


def merged_manifest(
    header: Manifest, kinds: Mapping[str, PartKind], reports: Sequence[WriteResult]
) -> Manifest:
    """The manifest of what all ranks have written."""
    return msgspec.structs.replace(
        header,
        ranks=[report.record for report in reports],
        files=reports[0].files,
        parts=merge_reports(reports, kinds),
    )


def copy_into(buffer: torch.Tensor, pieces: Sequence[WriteItem]) -> list[WriteItem]:
    """The pieces, copied end to end into the bytes of `buffer`. Call `wait_for_copies` before reading them."""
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


def wait_for_copies(pieces: Sequence[WriteItem]) -> None:
    for device in {piece.data.device for piece in pieces if piece.data.is_cuda}:
        torch.cuda.synchronize(device)


class Staging:
    """One buffer for each file, kept between saves: allocating and pinning cost more than copying."""

    def __init__(self) -> None:
        self._buffers: dict[int, torch.Tensor] = {}

    def copy(self, files: list[list[WriteItem]]) -> list[list[WriteItem]]:
        pieces = [piece for file in files for piece in file]
        pinned = any(piece.data.is_cuda for piece in pieces)
        staged = [copy_into(self._buffer(index, file, pinned), file) for index, file in enumerate(files)]
        wait_for_copies(pieces)
        return staged

    def release(self) -> None:
        self._buffers.clear()

    def _buffer(self, index: int, file: list[WriteItem], pinned: bool) -> torch.Tensor:
        size = sum(piece.data.nbytes for piece in file)
        if index not in self._buffers or len(self._buffers[index]) < size:
            self._buffers.pop(index, None)
            # A buffer made under inference mode could not be written to outside it.
            with torch.inference_mode(False):
                self._buffers[index] = empty_on_host([size], torch.uint8, pinned=pinned)
        return self._buffers[index]
