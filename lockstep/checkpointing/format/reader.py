"""Reading a checkpoint in one process: any range of any tensor, with every block checked."""

import contextlib
import math
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lockstep.checkpointing.format import boxes, layout, tensor_files, values, version1
from lockstep.checkpointing.format.faults import DamagedCheckpointError
from lockstep.checkpointing.format.index import Index
from lockstep.checkpointing.format.manifest import (
    DTYPES,
    HEAD_BYTES,
    MANIFEST,
    FileRecord,
    Manifest,
    PartRecord,
    TensorRecord,
    check_manifest_size,
    checked_version,
    decode_manifest,
    host_memory,
    stated_version,
)
from lockstep.checkpointing.storage import FileInfo, Folder
from lockstep.checkpointing.storage.folder import map_in_threads
from lockstep.errors import CheckpointError, CheckpointNotFoundError, suggest
from lockstep.host_memory import use_huge_pages
from lockstep.rng import CPU
from lockstep.shards import Box, box_shape
from lockstep.transfers import as_bytes

# Tensors and parts that Lockstep adds start with a dot, which no key of a state dict does.
SHARED_DOCUMENT = ".state"

# The most memory that resharding between different boxes takes at a time, unless one overlap is larger.
SCRATCH_BYTES = 2**28

OnBytes = Callable[[int], object]


def rank_document(rank: int) -> str:
    return f".rank{rank}"


class Request(NamedTuple):
    """Fill `out`, which is contiguous and of the stored type, with the elements of `box` from `start` on."""

    tensor: TensorRecord
    out: torch.Tensor
    start: int = 0
    box: Box = ()


class Slice(NamedTuple):
    """Bytes to fill, from `offset` in the run of `size` bytes that `rank` wrote of the tensor `key`."""

    rank: int
    key: int
    size: int
    offset: int
    target: torch.Tensor


def read_manifest(folder: Folder) -> bytes:
    try:
        size = folder.stat(MANIFEST).size or 0
        check_manifest_size(size, folder.locate(MANIFEST))
        if size > folder.read_size:
            stated_version(bytes(folder.read(MANIFEST, 0, HEAD_BYTES)), folder.locate(MANIFEST))
        return bytes(folder.read(MANIFEST, 0, size))
    except FileNotFoundError:
        pass
    ids = set(layout.save_ids(folder)) - layout.set_aside_ids(folder)
    if any(layout.was_committed(folder, save_id) for save_id in ids):
        raise DamagedCheckpointError(
            f"{folder.locate(MANIFEST)} is missing, though the checkpoint's data is there."
        )
    steps = sorted(name for name in folder.entries() if name.startswith("step-"))
    if ids:
        hint = "A save there is still being written, or was cut short before it wrote its manifest."
    elif steps:
        hint = f"It holds a series: name one of them, such as {folder.locate(steps[-1])}."
    else:
        hint = f"It has no {MANIFEST}."
    raise CheckpointNotFoundError(f"There is no checkpoint at {folder}. {hint}")


def _home(folder: Folder, save_id: str) -> Folder:
    """A save that was set aside, and whose step was saved again, keeps its manifest in its data folder."""
    parent, name = folder.split()
    return parent if name == layout.data_folder(save_id) else folder


def stat_files(folder: Folder, files: Sequence[FileRecord]) -> list[FileInfo]:
    """Check that each file is there with its size, by one listing of each folder."""
    listings = {parent: folder.entries(parent) for parent in {posixpath.dirname(file.path) for file in files}}
    entries = []
    for file in files:
        parent, name = posixpath.split(file.path)
        entry = listings[parent].get(name)
        try:
            # A listing can lag behind another machine's write, and some carry no sizes.
            if entry is None or entry.size != file.size:
                entry = folder.stat(file.path)
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{folder.locate(file.path)} is missing.") from None
        if entry.size != file.size:
            raise DamagedCheckpointError(
                f"{folder.locate(file.path)} is damaged: it has {entry.size} bytes, "
                f"and {file.size} were saved."
            )
        entries.append(entry)
    return entries


class Reader:
    def __init__(self, folder: Folder, manifest: Manifest, index: Index | None = None) -> None:
        self.folder = folder
        self.manifest = manifest
        self.index = index or Index(folder, manifest)
        # Once the coordinator has seen every file, one that a rank can't find is no sign of damage.
        self.is_known_complete = False

    @classmethod
    def open(cls, folder: Folder, raw: bytes | None = None) -> "Reader":
        """Read and check the manifest alone."""
        raw = read_manifest(folder) if raw is None else raw
        where = folder.locate(MANIFEST)
        if stated_version(raw, where) == 1:
            checked_version(raw, where)
            manifest, index = version1.decode_manifest(raw, where)
            return cls(_home(folder, manifest.id), manifest, index)
        manifest = decode_manifest(raw, where)
        return cls(_home(folder, manifest.id), manifest)

    def check_sizes(self) -> list[FileInfo]:
        return stat_files(self.folder, self.index.files())

    def verify(self, files: Sequence[FileRecord], progress: OnBytes = lambda size: None) -> None:
        """Check every byte of these files."""
        sizes = self.manifest.block_size, self.folder.read_size
        with self._missing_files_named():
            data = self.index.with_checksums(files)
            progress(sum(file.size for file in files) - sum(file.size for file in data))
            spans = [span for file in data for span in tensor_files.all_spans(file, *sizes)]
            map_in_threads(lambda span: progress(self._fetch(span)), spans, self.folder.concurrency)

    def part(self, name: str) -> PartRecord:
        if name not in self.manifest.parts:
            names = [name for name in self.manifest.parts if not name.startswith(".")]
            raise CheckpointError(
                f"The checkpoint at {self.folder} has no part {name!r}. {suggest(name, names)}"
            )
        return self.manifest.parts[name]

    def named_tensors(self, part: str) -> dict[str, TensorRecord]:
        """A model's weights or an optimizer's element-wise state."""
        return {name: tensor for name, tensor in self.part(part).tensors.items() if not name.startswith(".")}

    def read_full(self, tensors: Mapping[Any, TensorRecord]) -> dict[Any, torch.Tensor]:
        found = {
            key: torch.empty(tensor.shape, dtype=DTYPES[tensor.dtype], device="cpu")
            for key, tensor in tensors.items()
        }
        self.read(Request(tensors[key], out) for key, out in found.items())
        return found

    def read_documents(
        self, wanted: Mapping[str, str], devices: Mapping[str, torch.device] | None = None
    ) -> dict[str, Any]:
        """The value of one document from each of some parts, in one pass over the files.

        Tensors that were saved from a GPU go to the part's entry in `devices`, and without those to the CPU.
        """
        tensors = self.read_full(
            {
                (part, name.removeprefix(document)): tensor
                for part, document in wanted.items()
                for name, tensor in self.part(part).tensors.items()
                if name == document or name.startswith(f"{document}/")
            }
        )
        documents = {}
        for part in wanted:
            own = {place[1:]: tensor for (owner, place), tensor in tensors.items() if owner == part and place}
            device = devices[part] if devices else CPU
            try:
                documents[part] = values.decode(bytes(host_memory(tensors[part, ""])), own, device)
            except torch.OutOfMemoryError:
                # It is a RuntimeError, but says nothing about the checkpoint.
                raise
            except (ValueError, TypeError, LookupError, RuntimeError) as error:
                raise DamagedCheckpointError(
                    f"The state of {part!r} in {self.folder} is malformed: {type(error).__name__}: {error}"
                ) from error
        return documents

    def read(self, requests: Iterable[Request]) -> None:
        direct, scratch, room = [], [], SCRATCH_BYTES
        for request in requests:
            use_huge_pages(request.out)
            tensor, out, start, box = request
            saved = dict.fromkeys(piece.box for piece in tensor.pieces)
            if box in saved:
                direct.append(request)
                continue
            for other in saved:
                for overlap in boxes.overlaps(tensor.shape, other, box, start, out):
                    scratch.append(
                        (Request(tensor, out.new_empty(overlap.length), overlap.start, other), overlap)
                    )
                    if (room := room - overlap.length * out.itemsize) < 0:
                        self._read_overlaps(scratch)
                        scratch, room = [], SCRATCH_BYTES
        self._read_overlaps(scratch)
        self._read_runs(direct)

    def _read_overlaps(self, overlaps: list[tuple[Request, boxes.Overlap]]) -> None:
        self._read_runs([request for request, _ in overlaps])
        for request, overlap in overlaps:
            overlap.fill(request.out)

    def _read_runs(self, requests: list[Request]) -> None:
        with self._missing_files_named():
            map_in_threads(self._fetch, self.plan(requests), self.folder.concurrency)

    def plan(self, requests: Iterable[Request]) -> list[tensor_files.Span]:
        """The reads for `requests`, each of which is within a saved box."""
        slices = [each for request in requests for each in self._slices(request)]
        self.index.fetch({each.rank for each in slices})
        targets: dict[str, tuple[FileRecord, list[tensor_files.Target]]] = {}
        for rank, key, size, first, out in slices:
            position, last = 0, first + out.numel()
            for file, offset, length in self.index.extents(rank, key):
                begin, end = max(first, position), min(last, position + length)
                if begin < end:
                    target = out if end - begin == last - first else out[begin - first : end - first]
                    targets.setdefault(file.path, (file, []))[1].append((offset + begin - position, target))
                position += length
            if position != size:
                raise DamagedCheckpointError(
                    f"{self.folder.locate(MANIFEST)} is damaged: it doesn't fit the index of rank {rank}."
                )
        sizes = self.manifest.block_size, self.folder.read_size
        return [span for file, own in targets.values() for span in tensor_files.spans_for(file, own, *sizes)]

    def _slices(self, request: Request) -> Iterator[Slice]:
        """Reshard: the part of each saved run that overlaps the request."""
        tensor, out, first, box = request
        width, last, total = out.itemsize, first + out.numel(), math.prod(box_shape(tensor.shape, box))
        raw = as_bytes(out)
        for piece in tensor.pieces:
            if first == last or piece.box != box:
                continue
            since, until = (first - piece.start) // piece.length, -((piece.start - last) // piece.length)
            for number in range(max(since, 0), min(until, piece.count)):
                start = piece.start + number * piece.length
                stop = min(start + piece.length, total)
                begin, end = max(first, start), min(last, stop)
                target = (
                    raw
                    if end - begin == last - first
                    else raw[(begin - first) * width : (end - first) * width]
                )
                rank = self.index.rank_of(piece.rank + number * piece.stride)
                yield Slice(rank, tensor.key, (stop - start) * width, (begin - start) * width, target)

    def _fetch(self, span: tensor_files.Span) -> int:
        return tensor_files.fetch(self.folder, span)

    @contextlib.contextmanager
    def _missing_files_named(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            if self.is_known_complete:
                raise CheckpointError(
                    f"Can't find {error.filename}, which the coordinator has just seen. Give all ranks one path on a "
                    "disk that they share, or a URL such as s3://bucket/run."
                ) from None
            raise DamagedCheckpointError(f"{error.filename} is missing.") from None
