"""Reading format version 1, whose manifest lists every piece of every tensor and every block checksum."""

from collections.abc import Iterable, Sequence

import msgspec

from lockstep.checkpointing.format import manifest as current
from lockstep.checkpointing.format.index import Extent, Index
from lockstep.checkpointing.format.manifest import DTYPES, Count, FileRecord, PartKind, Positive, Shape


class TensorRecord(msgspec.Struct, gc=False):
    dtype: str
    shape: Shape
    # Each is a file's number, an offset and a length in bytes.
    pieces: list[tuple[Count, Count, Positive]]


class PartRecord(msgspec.Struct):
    kind: PartKind
    tensors: dict[str, TensorRecord]


class Manifest(current.Header, kw_only=True):
    files: list[FileRecord]
    parts: dict[str, PartRecord]


class ListedIndex(Index):
    """Each piece counts as the run of a rank of its own."""

    def __init__(self, files: list[FileRecord]) -> None:
        self._files = files
        self._extents: list[Extent] = []

    def add(self, tensor: TensorRecord) -> current.TensorRecord:
        pieces, start = [], 0
        width = DTYPES[tensor.dtype].itemsize if tensor.dtype in DTYPES else 1
        for file, offset, length in tensor.pieces:
            if file >= len(self._files) or offset + length > self._files[file].size or length % width:
                raise ValueError("a piece doesn't fit the files")
            pieces.append(current.Piece((), start, length // width, 1, len(self._extents), 0))
            self._extents.append((self._files[file], offset, length))
            start += length // width
        return current.TensorRecord(tensor.dtype, tensor.shape, pieces)

    def files(self) -> list[FileRecord]:
        return self._files

    def with_checksums(self, files: Sequence[FileRecord]) -> list[FileRecord]:
        return list(files)

    def rank_of(self, number: int) -> int:
        return number

    def fetch(self, ranks: Iterable[int]) -> None:
        pass

    def extents(self, rank: int, key: int) -> list[Extent]:
        return [self._extents[rank]]


def decode_manifest(raw: bytes, where: str) -> tuple[current.Manifest, Index]:
    """`raw` has passed `checked_version`."""
    with current.parsing(where):
        old = msgspec.json.decode(raw, type=Manifest)
        for file in old.files:
            if len(file.checksums) != -(-file.size // old.block_size):
                raise ValueError(f"not every block of {file.path} has a checksum")
        index = ListedIndex(old.files)
        parts = {
            name: current.PartRecord(part.kind, {key: index.add(each) for key, each in part.tensors.items()})
            for name, part in old.parts.items()
        }
        fields = msgspec.structs.asdict(old)
        fields["parts"] = parts
        manifest = current.Manifest(**fields)
        current.check_contents(manifest)
    return manifest, index
