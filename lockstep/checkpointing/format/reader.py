"""Reading a checkpoint in one process: any range of any tensor, with every block checked."""

import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lockstep.checkpointing.format import layout, tensor_files, values
from lockstep.checkpointing.format.faults import DamagedCheckpointError
from lockstep.checkpointing.format.manifest import (
    DTYPES,
    MANIFEST,
    FileRecord,
    Manifest,
    PartRecord,
    TensorRecord,
    check_manifest_size,
    decode_manifest,
    host_memory,
)
from lockstep.checkpointing.storage import FileInfo, Folder
from lockstep.checkpointing.storage.folder import map_in_threads
from lockstep.errors import CheckpointError, CheckpointNotFoundError, suggest
from lockstep.host_memory import use_huge_pages
from lockstep.randomness import CPU
from lockstep.transfers import as_bytes

# Tensors and parts that Lockstep adds start with a dot, which no key of a state dict does.
SHARED_DOCUMENT = ".state"

OnBytes = Callable[[int], object]


def rank_document(rank: int) -> str:
    return f".rank{rank}"


class Request(NamedTuple):
    """Fill `out`, which is contiguous and of the stored type, with the elements from `start` on."""

    tensor: TensorRecord
    out: torch.Tensor
    start: int = 0


def read_manifest(folder: Folder) -> bytes:
    try:
        size = folder.stat(MANIFEST).size or 0
        check_manifest_size(size, folder.locate(MANIFEST))
        return bytes(folder.read(MANIFEST, 0, size))
    except FileNotFoundError:
        pass
    ids = layout.save_ids(folder)
    if any(layout.was_committed(folder, save_id) for save_id in ids):
        raise DamagedCheckpointError(
            f"{folder.locate(MANIFEST)} is missing, though the checkpoint's data is there."
        )
    steps = sorted(name for name in folder.entries() if name.startswith("step-"))
    if ids:
        hint = "A save there was cut short before it wrote its manifest."
    elif steps:
        hint = f"It holds a series: name one of them, such as {folder.locate(steps[-1])}."
    else:
        hint = f"It has no {MANIFEST}."
    raise CheckpointNotFoundError(f"There is no checkpoint at {folder}. {hint}")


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
    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        # Once the coordinator has seen every file, one that a rank can't find is no sign of damage.
        self.is_known_whole = False

    @classmethod
    def open(cls, folder: Folder, raw: bytes | None = None) -> "Reader":
        """Read and check the manifest alone."""
        raw = read_manifest(folder) if raw is None else raw
        return cls(folder, decode_manifest(raw, folder.locate(MANIFEST)))

    def check_sizes(self) -> list[FileInfo]:
        return stat_files(self.folder, self.manifest.files)

    def verify(self, files: Iterable[FileRecord], progress: OnBytes = lambda size: None) -> None:
        """Check every byte of these files."""
        sizes = self.manifest.block_size, self.folder.read_size
        spans = [span for file in files for span in tensor_files.all_spans(file, *sizes)]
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

    def read_whole(self, tensors: Mapping[Any, TensorRecord]) -> dict[Any, torch.Tensor]:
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
        tensors = self.read_whole(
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
        targets: dict[int, list[tensor_files.Target]] = {}
        for request in requests:
            use_huge_pages(request.out)
            for file, offset, target in _locate(request):
                targets.setdefault(file, []).append((offset, target))
        sizes = self.manifest.block_size, self.folder.read_size
        spans = [
            span
            for file, own in targets.items()
            for span in tensor_files.spans_for(self.manifest.files[file], own, *sizes)
        ]
        map_in_threads(self._fetch, spans, self.folder.concurrency)

    def _fetch(self, span: tensor_files.Span) -> int:
        try:
            return tensor_files.fetch(self.folder, span)
        except FileNotFoundError:
            where = self.folder.locate(span.file.path)
            if self.is_known_whole:
                raise CheckpointError(
                    f"Can't find {where}, which the coordinator has just seen. Give all ranks one path on a "
                    "disk that they share, or a URL such as s3://bucket/run."
                ) from None
            raise DamagedCheckpointError(f"{where} is missing.") from None


def _locate(request: Request) -> Iterable[tuple[int, int, torch.Tensor]]:
    """Reshard: for each saved piece that overlaps the request, its file, an offset and the bytes to fill."""
    out = as_bytes(request.out)
    first, start = request.start * request.out.itemsize, 0
    for piece in request.tensor.pieces:
        begin, end = max(first, start), min(first + len(out), start + piece.length)
        if begin < end:
            yield piece.file, piece.offset + begin - start, out[begin - first : end - first]
        start += piece.length
