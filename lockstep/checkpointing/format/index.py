"""Each rank's index: its files' block checksums, and where in them each tensor's run lies.

A reader fetches only the indexes of ranks whose runs it needs.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lockstep.checkpointing.format import layout
from lockstep.checkpointing.format.faults import DamagedCheckpointError
from lockstep.checkpointing.format.manifest import FileRecord, Manifest, RankRecord, checksum, parsing
from lockstep.checkpointing.storage import Folder
from lockstep.checkpointing.storage.folder import map_in_threads

WORD = np.dtype("<u8")

# A file, and the offset and length of some bytes in it.
Extent = tuple[FileRecord, int, int]


class Written(NamedTuple):
    """A row of an index. `file` counts among the rank's own."""

    key: int
    file: int
    offset: int
    length: int


def encode_index(
    own: Sequence[FileRecord], others: Sequence[FileRecord], rows: Iterable[Written]
) -> tuple[bytes, RankRecord]:
    """`others` are the manifest's `files`, whose checksums rank 0 keeps."""
    checksums = [int(digits, 16) for file in [*own, *others] for digits in file.checksums]
    raw = np.fromiter(itertools.chain(checksums, *sorted(rows)), WORD).tobytes()
    return raw, RankRecord([file.size for file in own], len(raw), checksum(raw))


class RankIndex(NamedTuple):
    files: list[FileRecord]
    keys: np.ndarray
    # For each key: a file's number, an offset and a length.
    places: np.ndarray


class Index:
    """Knows a checkpoint's files, and which bytes of them hold a run."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self._folder = folder
        self._manifest = manifest
        self._by_rank: dict[int, RankIndex] = {}

    def files(self) -> list[FileRecord]:
        """All but the manifest. They may lack their checksums."""
        return [file for _, file in self._files_by_path.values()]

    def with_checksums(self, files: Sequence[FileRecord]) -> list[FileRecord]:
        """Indexes are left out, since this has just checked them."""
        ranks = {self._files_by_path[file.path][0] for file in files}
        self.fetch(ranks)
        known = {file.path: file for rank in ranks for file in self._by_rank[rank].files}
        return [known[file.path] for file in files if file.path in known]

    def rank_of(self, number: int) -> int:
        return number % self._manifest.world_size

    def fetch(self, ranks: Iterable[int]) -> None:
        missing = [rank for rank in ranks if rank not in self._by_rank]
        self._by_rank.update(
            zip(missing, map_in_threads(self._read, missing, self._folder.concurrency), strict=True)
        )

    def extents(self, rank: int, key: int) -> list[Extent]:
        """The run that a fetched `rank` has of a tensor."""
        files, keys, places = self._by_rank[rank]
        word = np.uint64(key)
        rows = places[keys.searchsorted(word) : keys.searchsorted(word, "right")]
        return [(files[file], offset, length) for file, offset, length in rows.tolist()]

    @functools.cached_property
    def _files_by_path(self) -> dict[str, tuple[int, FileRecord]]:
        return {
            file.path: (rank, file)
            for rank in range(len(self._manifest.ranks))
            for file in [*self._listed_by(rank), self._index_file(rank)]
        }

    def _listed_by(self, rank: int) -> list[FileRecord]:
        save_id, sizes = self._manifest.id, self._manifest.ranks[rank].sizes
        own = [FileRecord(layout.data_file(save_id, rank, number), size) for number, size in enumerate(sizes)]
        return own + (self._manifest.files if rank == 0 else [])

    def _index_file(self, rank: int) -> FileRecord:
        return FileRecord(layout.index_file(self._manifest.id, rank), self._manifest.ranks[rank].index_size)

    def _read(self, rank: int) -> RankIndex:
        index = self._index_file(rank)
        raw, where = self._folder.read(index.path, 0, index.size), self._folder.locate(index.path)
        if checksum(raw) != self._manifest.ranks[rank].index_checksum:
            raise DamagedCheckpointError(f"{where} is damaged: its checksum does not match.")
        with parsing(where):
            words, files = np.frombuffer(raw, WORD), []
            for file in self._listed_by(rank):
                blocks = -(-file.size // self._manifest.block_size)
                if blocks > len(words):
                    raise ValueError(f"not every block of {file.path} has a checksum")
                files.append(FileRecord(file.path, file.size, [f"{w:016x}" for w in words[:blocks].tolist()]))
                words = words[blocks:]
            rows = words.reshape(-1, len(Written._fields))
            sizes = np.array([file.size for file in files], WORD)
            _, numbers, offsets, lengths = rows.T
            if (numbers >= len(files)).any() or (
                np.maximum.reduce([offsets, lengths, offsets + lengths]) > sizes[numbers]
            ).any():
                raise ValueError("it points outside the files")
        return RankIndex(files, np.ascontiguousarray(rows[:, 0]), rows[:, 1:])
