"""One save, as a transaction: files under a fresh name, then the manifest, then the old files go."""

import contextlib
import copy
import json
from collections.abc import Callable, Sequence

import msgspec
import torch

from lockstep.checkpointing.export import Export
from lockstep.checkpointing.fencing import Fence
from lockstep.checkpointing.format import layout
from lockstep.checkpointing.format.faults import DamagedCheckpointError
from lockstep.checkpointing.format.index import Index, Written, encode_index
from lockstep.checkpointing.format.manifest import (
    MANIFEST,
    FileRecord,
    encode_manifest,
    from_bytes,
    host_memory,
    tensor_key,
)
from lockstep.checkpointing.format.planning import (
    WriteItem,
    WriteResult,
    declare,
    plan_files,
)
from lockstep.checkpointing.format.reader import Reader, stat_files
from lockstep.checkpointing.format.tensor_files import describe_file, lay_out
from lockstep.checkpointing.snapshot import Snapshot, Staging, merged_manifest
from lockstep.checkpointing.storage import Bytes, Folder
from lockstep.checkpointing.storage.folder import map_in_threads
from lockstep.errors import CheckpointError, CheckpointNotFoundError, warn
from lockstep.ranks.agreement import on_coordinator, raise_together, together
from lockstep.ranks.communicator import Communicator


class Save:
    """Call `begin`, `write` and `commit` in order. Those that take a communicator are collective."""

    def __init__(self, folder: Folder, snapshot: Snapshot, rank: int, fence: Fence | None = None) -> None:
        # A folder of its own, which `inherit_access` changes.
        self.folder = copy.copy(folder)
        self.has_begun = False
        self._header = header = snapshot.header
        self._kinds = snapshot.kinds
        self._fence = fence
        self._files = plan_files(snapshot.items)
        self.report = declare(snapshot.items, rank, header.world_size)
        self._paths = [layout.data_file(header.id, rank, index) for index in range(len(self._files))]
        self._index_path = layout.index_file(header.id, rank)
        self._export_files: list[FileRecord] = []
        self._begun_exports: list[str] = []
        self._failure: Exception | None = None
        self._made_folder = False
        self._predecessors: list[str] = []

    def stage(self, staging: Staging) -> None:
        """Detach this save from the live state."""
        self._files = staging.copy(self._files)

    def begin(self, comm: Communicator) -> None:
        # A checkpoint that was private stays so.
        self.folder.inherit_access(MANIFEST)
        together(comm, "save", lambda: self._claim_folder() if comm.rank == 0 else None)
        self.has_begun = True

    def _claim_folder(self) -> None:
        if self._fence:
            self._fence.admit(self._header)
        self._made_folder = not self.folder.exists()
        self._predecessors = layout.save_ids(self.folder)
        is_damaged = False
        try:
            with contextlib.suppress(CheckpointNotFoundError):
                Reader.open(self.folder)
        except DamagedCheckpointError:
            is_damaged = True
        if is_damaged and not layout.save_ids(self.folder) and self.folder.exists(MANIFEST):
            raise CheckpointError(
                f"{self.folder.locate(MANIFEST)} is not Lockstep's, and saving here would replace it. "
                "Save to another folder."
            )
        # What dead saves left goes first, since it may be what fills the disk. Another job's save ends here too.
        layout.remove_saves(self.folder, [] if is_damaged else self._predecessors)
        self.folder.write(layout.marker_file(self._header.id), [])
        self.folder.write(layout.claim_file(self._header.id), [])

    def write_export(self, comm: Communicator, export: Export) -> None:
        """Collective, and on the training thread: it gathers the live weights."""
        self._header.export = inner = layout.export_folder(self._header.id)

        def write(path: str, chunks: Sequence[Bytes]) -> None:
            self._begun_exports.append(path)
            self.folder.write(path, chunks)
            self._export_files.append(describe_file(path, chunks))

        listing = f"{layout.data_folder(self._header.id)}/{layout.EXPORT_LIST}"
        try:
            names = json.dumps(export.file_names()).encode()
            together(comm, "save", lambda: write(listing, [names]) if comm.rank == 0 else None)
            export.write(comm, lambda name, chunks: write(f"{inner}/{name}", chunks))
        except CheckpointError as error:
            if self._abandon(comm):
                raise _overtaken(self.folder) from error
            raise

    def write(self) -> None:
        """Write this rank's files. A failure is kept for `commit`, where all ranks learn of it."""
        try:
            written = map_in_threads(self._write_file, range(len(self._files)), self.folder.concurrency)
            rows = [row for _, own in written for row in own]
            index, self.report.record = encode_index([file for file, _ in written], self._export_files, rows)
            self.report.files = [FileRecord(file.path, file.size) for file in self._export_files]
            self.folder.write(self._index_path, [index])
            paths = [self._index_path, *(file.path for file in self._export_files)]
            for parent in {path.rpartition("/")[0] for path in paths}:
                self.folder.flush(parent)
        except Exception as error:
            self._failure = error
        self._files = []

    def _with_data(self, piece: WriteItem) -> WriteItem:
        return piece

    def _write_file(self, number: int) -> tuple[FileRecord, list[Written]]:
        entries = [self._with_data(piece).entry() for piece in self._files[number]]
        chunks, offsets = lay_out(dict(entries))
        record = describe_file(self._paths[number], chunks)
        self.folder.write(record.path, chunks)
        return record, [
            Written(tensor_key(piece.item.part, piece.item.name), number, offsets[name], data.nbytes)
            for piece, (name, data) in zip(self._files[number], entries, strict=True)
        ]

    def commit(self, comm: Communicator) -> None:
        try:
            raise_together(comm, "save", self._failure)
            reports = gather_reports(comm, self.report)
            manifest = together(comm, "save", lambda: self._seal(reports) if comm.rank == 0 else b"")
        except CheckpointError as error:
            problem = _overtaken(self.folder) if self._abandon(comm) else error
            raise CheckpointError(
                f"The save to {self.folder} failed, and any earlier checkpoint is intact. {problem}"
            ) from error
        # A manifest whose write reported an error may have arrived, so after one nothing is abandoned.
        if not on_coordinator(comm, "save", lambda: self._publish(manifest)):
            self._abandon(comm)
            raise _overtaken(self.folder)

    def _seal(self, reports: list[WriteResult]) -> bytes:
        manifest = self.build_manifest(reports)
        if self._fence:
            self._fence.confirm(self._header)
        layout.preserve_manifest(self.folder)
        return manifest

    def build_manifest(self, reports: list[WriteResult]) -> bytes:
        manifest = merged_manifest(self._header, self._kinds, reports)
        try:
            stat_files(self.folder, Index(self.folder, manifest).files())
        except DamagedCheckpointError as error:
            raise CheckpointError(
                f"The coordinator can't see every file that the ranks wrote: {error} Give all ranks one path "
                "on a disk that they share, or a URL such as s3://bucket/run."
            ) from None
        return encode_manifest(manifest)

    def _publish(self, manifest: bytes) -> bool:
        """False where another job has ended this save."""
        # After a kill, a missing link is better than one to the wrong export.
        layout.remove_export_link(self.folder)
        try:
            layout.commit(self.folder, self._header.id, manifest)
        except FileNotFoundError:
            return False
        finally:
            tidy_up(self._link_export)
        if self._fence:
            self._fence.note_commit(self._header)
        tidy_up(self._remove_predecessors)
        return True

    def _link_export(self) -> None:
        try:
            layout.update_export_link(self.folder)
        except FileExistsError:
            warn(
                f"{self.folder.locate(layout.EXPORT_LINK)} is not Lockstep's link, so it was left as it is. "
                f"This checkpoint's export is {self.folder.locate(layout.export_folder(self._header.id))}."
            )

    def _remove_predecessors(self) -> None:
        self.folder.remove(layout.claim_file(self._header.id))
        self.folder.remove(layout.marker_file(self._header.id))
        layout.remove_saves(self.folder, self._predecessors)

    def _abandon(self, comm: Communicator) -> bool:
        """Give the space back, if the storage allows. What stays is marked, and a later save removes it.

        Returns whether another job had taken the claim away.
        """
        was_overtaken = False
        with contextlib.suppress(CheckpointError):
            was_overtaken = comm.rank == 0 and not self.folder.exists(layout.claim_file(self._header.id))
            # By name, since another job may have removed the list of the export's files.
            paths = [*self._paths, self._index_path, *self._begun_exports]
            for path in paths:
                self.folder.remove(path)
            for parent in sorted({path.rpartition("/")[0] for path in paths}, reverse=True):
                self.folder.remove_if_empty(parent)
        was_overtaken = bool(comm.roll_call("save", [was_overtaken])[0][0])
        with contextlib.suppress(CheckpointError):
            if comm.rank == 0:
                layout.remove_saves(self.folder, [self._header.id])
                if self._made_folder:
                    self.folder.remove_if_empty()
        comm.roll_call("save")
        return was_overtaken


def _overtaken(folder: Folder) -> CheckpointError:
    return CheckpointError(
        f"Another job began to save to {folder}, so this save was dropped. End one of the jobs, such as an "
        "earlier run that is still alive, or give each a folder of its own."
    )


def tidy_up(action: Callable[[], object]) -> None:
    """Housekeeping after a commit. The checkpoint is safe by then, so a failure doesn't stop training."""
    try:
        action()
    except (CheckpointError, FileNotFoundError) as error:
        warn(f"The checkpoint is saved, but old files remain. {error}")


def gather_reports(comm: Communicator, report: WriteResult) -> list[WriteResult]:
    """To the coordinator only: every report to every rank would grow with the square of their number."""
    mine = from_bytes(msgspec.msgpack.encode(report))
    sizes = [int(size) for (size,) in comm.roll_call("save", [len(mine)])]
    reports = [] if comm.rank else [torch.empty(size, dtype=torch.uint8, device="cpu") for size in sizes]
    comm.gather_into(reports, mine, dst=0)
    return [msgspec.msgpack.decode(host_memory(raw), type=WriteResult) for raw in reports]
