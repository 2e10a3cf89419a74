"""One save, as a transaction: files under a fresh name, then the manifest, then the old files go."""

import contextlib
import copy
import json
from collections.abc import Callable, Sequence
from typing import Protocol

import msgspec
import torch

from lockstep.checkpointing.fencing import Fence
from lockstep.checkpointing.format import layout
from lockstep.checkpointing.format.faults import DamagedCheckpointError
from lockstep.checkpointing.format.index import Index
from lockstep.checkpointing.format.manifest import (
    MANIFEST,
    FileRecord,
    encode_manifest,
    from_bytes,
    host_memory,
)
from lockstep.checkpointing.format.planning import (
    WriteResult,
)
from lockstep.checkpointing.format.reader import Reader, stat_files
from lockstep.checkpointing.format.tensor_files import describe_file
from lockstep.checkpointing.snapshot import Snapshot
from lockstep.checkpointing.storage import Bytes, Folder
from lockstep.errors import CheckpointError, CheckpointNotFoundError, warn
from lockstep.ranks.agreement import on_coordinator, raise_together, together
from lockstep.ranks.communicator import Communicator


class Exporter(Protocol):
    """What a save needs of an `Export`."""

    def file_names(self) -> list[str]: ...

    def write(self, comm: Communicator, write_file: Callable[[str, Sequence[Bytes]], None]) -> None: ...


class Save:
    """Writes a snapshot to a folder. `complete` does all that is left. Methods with a communicator are collective."""

    def __init__(self, folder: Folder, snapshot: Snapshot, rank: int, fence: Fence | None = None) -> None:
        # A folder of its own, which `inherit_access` changes.
        self.folder = copy.copy(folder)
        self.report = snapshot.report(rank)
        self._snapshot, self._header, self._rank = snapshot, snapshot.header, rank
        self._fence = fence
        self._paths = snapshot.paths(rank)
        self._export_files: list[FileRecord] = []
        self._begun_exports: list[str] = []
        self._failure: Exception | None = None
        self._has_begun = self._is_written = self._made_folder = False
        self._predecessors: list[str] = []

    def complete(self, comm: Communicator) -> None:
        self.begin(comm)
        self.write()
        self._commit(comm)

    def begin(self, comm: Communicator) -> None:
        """Claim the folder, unless this save has done so."""
        if not self._has_begun:
            # A checkpoint that was private stays so.
            self.folder.inherit_access(MANIFEST)
            together(comm, "save", lambda: self._claim_folder() if comm.rank == 0 else None)
            self._has_begun = True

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

    def write_export(self, comm: Communicator, export: Exporter) -> None:
        """Collective, and on the training thread: it gathers the live weights."""
        self.begin(comm)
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
        """Write this rank's files, once. A failure is kept for the commit, where all ranks learn of it."""
        if self._is_written:
            return
        try:
            self.report.record = self._snapshot.write(self.folder, self._rank, self._export_files)
            self.report.files = [FileRecord(file.path, file.size) for file in self._export_files]
            paths = [*self._paths, *(file.path for file in self._export_files)]
            for parent in {path.rpartition("/")[0] for path in paths}:
                self.folder.flush(parent)
        except Exception as error:
            self._failure = error
        self._snapshot.drop_tensors()
        self._is_written = True

    def _commit(self, comm: Communicator) -> None:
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
        manifest = self._snapshot.manifest(reports)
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
            paths = [*self._paths, *self._begun_exports]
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
