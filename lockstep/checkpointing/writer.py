"""One save, as a transaction: files under a fresh name, then the manifest, then the old files go."""

import contextlib
import itertools
import json
from collections.abc import Callable, Mapping, Sequence

import msgspec
import torch

from lockstep.checkpointing.export import Export
from lockstep.checkpointing.format import layout
from lockstep.checkpointing.format.faults import DamagedCheckpointError, raise_together, together
from lockstep.checkpointing.format.manifest import (
    MANIFEST,
    FileRecord,
    Manifest,
    PartKind,
    encode_manifest,
    from_bytes,
    host_memory,
)
from lockstep.checkpointing.format.planning import (
    Item,
    WriteItem,
    WriteResult,
    Written,
    declare,
    merge_reports,
    plan_files,
)
from lockstep.checkpointing.format.reader import Reader, stat_files
from lockstep.checkpointing.format.tensor_files import describe_file, lay_out
from lockstep.checkpointing.storage import Bytes, Folder
from lockstep.checkpointing.storage.folder import map_in_threads
from lockstep.errors import CheckpointError, CheckpointNotFoundError, warn
from lockstep.ranks.communicator import Communicator


class Staging:
    """One buffer for each file, kept between saves: allocating and pinning cost more than copying."""

    def __init__(self) -> None:
        self._buffers: dict[int, torch.Tensor] = {}

    def copy(self, files: list[list[WriteItem]]) -> list[list[WriteItem]]:
        devices = {piece.data.device for file in files for piece in file if piece.data.is_cuda}
        staged = [self._copy_file(index, file, pinned=bool(devices)) for index, file in enumerate(files)]
        for device in devices:
            torch.cuda.synchronize(device)
        return staged

    def release(self) -> None:
        self._buffers.clear()

    def _copy_file(self, index: int, file: list[WriteItem], pinned: bool) -> list[WriteItem]:
        size = sum(piece.data.nbytes for piece in file)
        if index not in self._buffers or len(self._buffers[index]) < size:
            self._buffers.pop(index, None)
            # A buffer made under inference mode could not be written to outside it.
            with torch.inference_mode(False):
                self._buffers[index] = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        by_type: dict[torch.dtype, list[WriteItem]] = {}
        for piece in file:
            by_type.setdefault(piece.data.dtype, []).append(piece)
        staged, rest = [], self._buffers[index]
        # Widest first, so that each slice is aligned.
        for dtype in sorted(by_type, key=lambda dtype: -dtype.itemsize):
            counts = [piece.data.numel() for piece in by_type[dtype]]
            room, rest = rest.tensor_split([sum(counts) * dtype.itemsize])
            for piece, target in zip(by_type[dtype], room.view(dtype).split(counts), strict=True):
                target.copy_(piece.data, non_blocking=piece.data.is_cuda)
                staged.append(WriteItem(piece.item, piece.start, target))
        return staged


class Save:
    """Call `begin`, `write` and `commit` in order. Those that take a communicator are collective."""

    def __init__(
        self,
        folder: Folder,
        header: Manifest,
        kinds: Mapping[str, PartKind],
        items: Sequence[Item],
        rank: int,
    ) -> None:
        self.folder = folder
        self.has_begun = False
        self._header = header
        self._kinds = kinds
        self._files = plan_files(items)
        self.report = WriteResult(declare(items, rank), [])
        self._paths = [layout.data_file(header.id, rank, index) for index in range(len(self._files))]
        self._failure: Exception | None = None
        self._made_folder = False

    def stage(self, staging: Staging) -> None:
        """Detach this save from the live state."""
        self._files = staging.copy(self._files)

    def begin(self, comm: Communicator) -> None:
        together(comm, "save", lambda: self._claim_folder() if comm.rank == 0 else None)
        self.has_begun = True

    def _claim_folder(self) -> None:
        self._made_folder = not self.folder.exists()
        ids = layout.save_ids(self.folder)
        # What dead saves left goes first, since it may be what fills the disk.
        try:
            current = Reader.open(self.folder).manifest.id
            layout.remove_saves(self.folder, [save_id for save_id in ids if save_id != current])
        except CheckpointNotFoundError:
            layout.remove_saves(self.folder, ids)
        except DamagedCheckpointError:
            if not ids:
                raise CheckpointError(
                    f"{self.folder.locate(MANIFEST)} is not Lockstep's, and saving here would replace it. "
                    "Save to another folder."
                ) from None
        self.folder.write(layout.marker_file(self._header.id), [])

    def write_export(self, comm: Communicator, export: Export) -> None:
        """Collective, and on the training thread: it gathers the live weights."""
        self._header.export = inner = layout.export_folder(self._header.id)

        def write(path: str, chunks: Sequence[Bytes]) -> None:
            self.folder.write(path, chunks)
            self.report.files.append((describe_file(path, chunks), []))

        listing = f"{layout.data_folder(self._header.id)}/{layout.EXPORT_LIST}"
        try:
            names = json.dumps(export.file_names()).encode()
            together(comm, "save", lambda: write(listing, [names]) if comm.rank == 0 else None)
            export.write(comm, lambda name, chunks: write(f"{inner}/{name}", chunks))
        except CheckpointError:
            self._abandon(comm)
            raise

    def write(self) -> None:
        """Write this rank's files. A failure is kept for `commit`, where all ranks learn of it."""
        try:
            jobs = list(zip(self._paths, self._files, strict=True))
            self.report.files += map_in_threads(
                lambda job: self._write_file(*job), jobs, self.folder.concurrency
            )
            for parent in {file.path.rpartition("/")[0] for file, _ in self.report.files}:
                self.folder.flush(parent)
        except Exception as error:
            self._failure = error
        self._files = []

    def _write_file(self, path: str, slices: list[WriteItem]) -> tuple[FileRecord, list[Written]]:
        entries = [piece.entry() for piece in slices]
        chunks, offsets = lay_out(dict(entries))
        record = describe_file(path, chunks)
        self.folder.write(path, chunks)
        return record, [
            Written(piece.item.part, piece.item.name, piece.start * data.itemsize, offsets[name], data.nbytes)
            for piece, (name, data) in zip(slices, entries, strict=True)
        ]

    def commit(self, comm: Communicator) -> None:
        try:
            raise_together(comm, "save", self._failure)
            reports = _gather(comm, self.report)
            manifest = together(
                comm, "save", lambda: self._build_manifest(reports) if comm.rank == 0 else b""
            )
        except CheckpointError as error:
            self._abandon(comm)
            raise CheckpointError(
                f"The save to {self.folder} failed, and any earlier checkpoint is intact. {error}"
            ) from error
        # From here on nothing is abandoned: a manifest whose write reported an error may have arrived.
        together(comm, "save", lambda: self._publish(manifest) if comm.rank == 0 else None)

    def _build_manifest(self, reports: list[WriteResult]) -> bytes:
        files, parts = merge_reports(reports, self._kinds)
        try:
            stat_files(self.folder, files)
        except DamagedCheckpointError as error:
            raise CheckpointError(
                f"The coordinator can't see every file that the ranks wrote: {error} Give all ranks one path "
                "on a disk that they share, or a URL such as s3://bucket/run."
            ) from None
        return encode_manifest(msgspec.structs.replace(self._header, files=files, parts=parts))

    def _publish(self, manifest: bytes) -> None:
        layout.remove_export_link(self.folder)
        self.folder.replace(MANIFEST, [manifest])
        if self._header.export:
            self._link_export(self._header.export)
        tidy_up(self._remove_predecessors)

    def _link_export(self, target: str) -> None:
        try:
            self.folder.link(layout.EXPORT_LINK, target)
        except FileExistsError:
            warn(
                f"{self.folder.locate(layout.EXPORT_LINK)} is not Lockstep's link, so it was left as it is. "
                f"This checkpoint's export is {self.folder.locate(target)}."
            )

    def _remove_predecessors(self) -> None:
        self.folder.remove(layout.marker_file(self._header.id))
        layout.remove_saves(self.folder, set(layout.save_ids(self.folder)) - {self._header.id})

    def _abandon(self, comm: Communicator) -> None:
        """Give the space back, if the storage allows. What stays is marked, and a later save removes it."""
        with contextlib.suppress(CheckpointError):
            for path in self._paths:
                self.folder.remove(path)
            self.folder.remove_if_empty(layout.data_folder(self._header.id))
        comm.roll_call("save")
        with contextlib.suppress(CheckpointError):
            if comm.rank == 0:
                layout.remove_saves(self.folder, [self._header.id])
                if self._made_folder:
                    self.folder.remove_if_empty()
        comm.roll_call("save")


def tidy_up(action: Callable[[], object]) -> None:
    """Housekeeping after a commit. The checkpoint is safe by then, so a failure doesn't stop training."""
    try:
        action()
    except (CheckpointError, FileNotFoundError) as error:
        warn(f"The checkpoint is saved, but old files remain. {error}")


def _gather(comm: Communicator, report: WriteResult) -> list[WriteResult]:
    """To the coordinator only: every report to every rank would grow with the square of their number."""
    mine = from_bytes(msgspec.msgpack.encode(report))
    ends = list(
        itertools.accumulate((int(size) for (size,) in comm.roll_call("save", [len(mine)])), initial=0)
    )
    joined = torch.empty(ends[-1] if comm.rank == 0 else 0, dtype=torch.uint8, device="cpu")
    comm.collect_runs(mine, ends[comm.rank], joined)
    if comm.rank:
        return []
    raw = host_memory(joined)
    return [
        msgspec.msgpack.decode(raw[start:stop], type=WriteResult) for start, stop in itertools.pairwise(ends)
    ]
