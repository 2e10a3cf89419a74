"""Finding a run's snapshots on the machines that are left, and reading one as if it were a checkpoint."""

import contextlib
import queue
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, as_completed
from pathlib import Path
from typing import NamedTuple

import torch

from lockstep.checkpointing.format import layout
from lockstep.checkpointing.format.faults import DamagedCheckpointError
from lockstep.checkpointing.format.manifest import HEADER_BYTES, Lineage, checksum, head_of
from lockstep.checkpointing.format.reader import Reader, stat_files
from lockstep.checkpointing.memory.store import SLOTS, Store
from lockstep.checkpointing.storage import Bytes, Folder
from lockstep.checkpointing.storage.local import LocalFolder
from lockstep.errors import CheckpointError
from lockstep.ranks.agreement import together
from lockstep.ranks.communicator import Communicator, name_ranks

# How long a rank with nothing to ask keeps the others waiting.
POLL_SECONDS = 0.002


class StoredSnapshot(NamedTuple):
    step: int
    lineage: Lineage
    store: str
    slot: int
    # Of its manifest.
    digest: str


def find_snapshots(comm: Communicator, root: Folder, token: str) -> list[StoredSnapshot]:
    """Those that were once complete, newest first. Collective."""
    mine = []
    for store in Store.all(root):
        for slot in SLOTS:
            raw = store.manifest(slot) if store.token == token else None
            if raw and (head := head_of(raw[:HEADER_BYTES])) and head.lineage:
                mine.append(StoredSnapshot(head.step, head.lineage, store.name, slot, checksum(raw)))
    everyone = {found for theirs in comm.allgather_object(mine) for found in theirs}
    return sorted(
        everyone, key=lambda each: (each.lineage.generation, each.lineage.time, each.digest), reverse=True
    )


@contextlib.contextmanager
def open_snapshot(comm: Communicator, found: StoredSnapshot) -> Iterator[Reader]:
    """Raises `DamagedCheckpointError` unless each rank's shard is intact on some machine. Collective."""
    store = Store(found.store)
    is_here = any(each.name == found.store for each in Store.all())
    raw = store.manifest(found.slot) if is_here else None
    has_manifest = comm.allgather_object(raw is not None and checksum(raw) == found.digest)
    if not any(has_manifest):
        raise DamagedCheckpointError("A job that is running has written over it.")
    raw = comm.broadcast_object(raw, has_manifest.index(True))
    local = together(comm, "resume", lambda: Reader.open(LocalFolder(str(store.slot(found.slot))), raw))
    holders = _intact_copies(comm, local, is_here)
    if all(len(ranks) == comm.size for ranks in holders.values()):
        yield local
        return
    if (background := comm.for_background()) is None:
        raise DamagedCheckpointError(
            "It lies on several machines, and this strategy has no background communicator."
        )
    servers = {
        name: ranks[comm.rank % len(ranks)]
        for source, ranks in holders.items()
        for name in _files_of(local, source)
        if comm.rank not in ranks
    }
    folder = PeerFolder(local.folder.location, servers)
    thread = threading.Thread(target=folder.serve, args=(background,), name="lockstep-snapshot")
    thread.start()
    try:
        yield Reader(folder, local.manifest)
    finally:
        folder.is_done = True
        thread.join()


def _files_of(reader: Reader, rank: int) -> list[str]:
    return [layout.data_file(reader.manifest.id, rank, 0), layout.index_file(reader.manifest.id, rank)]


def _intact_copies(comm: Communicator, reader: Reader, is_here: bool) -> dict[int, list[int]]:
    """For each rank that wrote, those that now see an intact copy of its shard. One of them has checked it."""
    sources, files = range(reader.manifest.world_size), {file.path: file for file in reader.index.files()}
    seen = {}
    if is_here:
        for source in sources:
            with contextlib.suppress(OSError):
                status = Path(reader.folder.locate(_files_of(reader, source)[1])).stat()
                seen[source] = status.st_dev, status.st_ino, status.st_mtime_ns
    copies: dict[tuple[int, object], list[int]] = {}
    for rank, theirs in enumerate(comm.allgather_object(seen)):
        for copy in theirs.items():
            copies.setdefault(copy, []).append(rank)
    checked = []
    for (source, _), ranks in copies.items():
        if ranks[source % len(ranks)] == comm.rank:
            with contextlib.suppress(CheckpointError):
                own = [files[name] for name in _files_of(reader, source)]
                stat_files(reader.folder, own)
                reader.verify(own)
                checked.append((source, ranks))
    holders: dict[int, list[int]] = {source: [] for source in sources}
    for source, ranks in (each for theirs in comm.allgather_object(checked) for each in theirs):
        holders[source] += ranks
    if lost := [source for source, ranks in holders.items() if not ranks]:
        raise DamagedCheckpointError(
            f"No machine of this job has an intact copy of the shard of {name_ranks(lost)}."
        )
    return holders


class _Request(NamedTuple):
    name: str
    start: int
    out: torch.Tensor
    done: Future[None]


class PeerFolder(LocalFolder):
    """A slot, whose files on other machines are read through the ranks there."""

    read_size = 32 * 2**20

    def __init__(self, path: str, servers: dict[str, int]) -> None:
        super().__init__(path)
        self.is_done = False
        self._servers = servers
        self._requests: queue.SimpleQueue[_Request] = queue.SimpleQueue()
        # Gets the error of a lost rank, after which no request is answered.
        self._stopped: Future[None] = Future()

    def for_sole_reader(self) -> Folder:
        return self

    def read(self, name: str, start: int, stop: int) -> Bytes:
        if name not in self._servers:
            return super().read(name, start, stop)
        request = _Request(name, start, torch.empty(stop - start, dtype=torch.uint8, device="cpu"), Future())
        self._requests.put(request)
        next(as_completed([request.done, self._stopped])).result()
        return request.out.numpy().data

    def read_into(self, name: str, start: int, buffers: Sequence[memoryview]) -> int:
        kind = Folder if name in self._servers else LocalFolder
        return kind.read_into(self, name, start, buffers)

    def serve(self, comm: Communicator) -> None:
        """Exchange requests and bytes in rounds, until all ranks are done. Collective."""
        try:
            while not all(is_done for (is_done,) in comm.roll_call("resume", [self.is_done])):
                self._round(comm)
        except BaseException as error:
            self._stopped.set_exception(error)

    def _round(self, comm: Communicator) -> None:
        requests = []
        with contextlib.suppress(queue.Empty):
            while True:
                requests.append(self._requests.get(timeout=POLL_SECONDS))
        wanted: list[list[tuple[str, int, int]]] = [[] for _ in range(comm.size)]
        for name, start, out, _ in requests:
            wanted[self._servers[name]].append((name, start, len(out)))
        asked = comm.alltoall_object(wanted)
        answers = [(rank, self._answer(*each)) for rank, theirs in enumerate(asked) for each in theirs]
        comm.send_and_receive(answers, [(self._servers[each.name], each.out) for each in requests])
        for request in requests:
            request.done.set_result(None)

    def _answer(self, name: str, start: int, size: int) -> torch.Tensor:
        """What can't be read goes out as zeros, which the reader's checksum refuses."""
        out, count = torch.empty(size, dtype=torch.uint8, device="cpu"), 0
        with contextlib.suppress(OSError, CheckpointError):
            count = LocalFolder.read_into(self, name, start, [out.numpy().data])
        out[count:] = 0
        return out
