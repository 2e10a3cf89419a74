"""Taking snapshots: training waits for one copy into shared memory, and a thread does the rest."""

import dataclasses
import logging
import threading
from collections.abc import Sequence

import torch

from lockstep.checkpointing.format import layout
from lockstep.checkpointing.format.index import Written, encode_index
from lockstep.checkpointing.format.manifest import MANIFEST, encode_manifest, host_memory, tensor_key
from lockstep.checkpointing.format.planning import WriteItem
from lockstep.checkpointing.format.tensor_files import describe_file
from lockstep.checkpointing.memory.store import (
    DIRECTORY_VARIABLE,
    SLOTS,
    Store,
    allocate,
    free_bytes,
    shared_memory,
    write,
)
from lockstep.checkpointing.snapshot import Snapshot
from lockstep.checkpointing.storage import Folder
from lockstep.checkpointing.writer import gather_reports
from lockstep.errors import CheckpointError, abridge
from lockstep.ranks.agreement import on_coordinator, together
from lockstep.ranks.communicator import Communicator

logger = logging.getLogger("lockstep")

# Room for documents, whose length changes from step to step.
SLACK_BYTES = 2**16
# A store's name and a slot.
Place = tuple[str, int]


def capacity_for(pieces: Sequence[WriteItem]) -> int:
    return SLACK_BYTES + sum(piece.data.nbytes * (1 if piece.item.bulk else 2) for piece in pieces)


def choose_peers(machines: Sequence[int]) -> dict[int, int]:
    """For each rank, the one on the next machine that holds the second copy of its shard."""
    groups = [[rank for rank, own in enumerate(machines) if own == each] for each in sorted(set(machines))]
    pairs = zip(groups, groups[1:] + groups[:1], strict=True) if len(groups) > 1 else []
    return {rank: after[place % len(after)] for group, after in pairs for place, rank in enumerate(group)}


@dataclasses.dataclass
class _Slot:
    id: str
    # By the rank whose shard it is.
    buffers: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)


class SnapshotWriter:
    """One store, with slots of a fixed size. Building it is collective, and raises where memory is short.

    The snapshot at `earlier` stays until this one has a complete snapshot of its own.
    """

    def __init__(
        self,
        comm: Communicator,
        background: Communicator | None,
        root: Folder,
        name: str,
        capacity: int,
        earlier: Place | None,
    ) -> None:
        self.store, self.capacity, self.newest = Store(name), capacity, earlier
        # Set where the folder was removed under it. The next snapshot then needs a new writer.
        self.is_broken = False
        self._comm, self._background, self._root = comm, background, root
        self._slots = [_Slot(f"{slot:016x}") for slot in SLOTS]
        self._turn = 0
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        try:
            together(comm, "snapshot", lambda: self.store.join(root, comm.rank))
            # Ranks that see each other's marks share their memory, whatever their host names say.
            first = together(comm, "snapshot", lambda: self.store.ranks()[0])
            machines, self._capacities = zip(*comm.allgather_object((first, capacity)), strict=True)
            self._leads, self._peers = first == comm.rank, choose_peers(machines)
            self._guests = [rank for rank, peer in self._peers.items() if peer == comm.rank]
            here = [
                rank
                for rank, own in enumerate(machines)
                if first in (own, machines[self._peers.get(rank, rank)])
            ]
            together(comm, "snapshot", lambda: self._make_room(here) if self._leads else None)
            together(comm, "snapshot", lambda: self._allocate(0))
        except CheckpointError:
            self.store.leave()
            self.store.remove()
            raise

    def _make_room(self, ranks: list[int]) -> None:
        kept = self._remove_earlier(self.newest)
        others = [store for store in Store.all() if store.root_digest != self.store.root_digest]
        for store in filter(Store.is_stale, others):
            store.remove()
        each, free = sum(self._capacities[rank] for rank in ranks), free_bytes()
        if (needed := max(len(SLOTS) * each, each + kept)) > free + kept:
            from rich.filesize import decimal

            roots = sorted({owner.root for store in others if (owner := store.owner())})
            advice = (
                f" Snapshots of {abridge(roots)} lie there: see `lockstep checkpoint clean`." if roots else ""
            )
            raise CheckpointError(
                f"Snapshots need {decimal(needed)} ({needed:,} bytes) of shared memory on this machine, and "
                f"{shared_memory()} has {decimal(free + kept)} for them. Make it larger, as with Docker's --shm-size, "
                f"or set {DIRECTORY_VARIABLE} to another tmpfs.{advice}"
            )

    def _remove_earlier(self, kept: Place | None) -> int:
        """This root's other snapshots. Returns the bytes that stay."""
        size = 0
        for store in Store.all(self._root):
            is_later = store.generation > self.store.generation and store.is_in_use()
            if kept and store.name == kept[0]:
                store.remove(1 - kept[1])
                size = store.size()
            elif store.name != self.store.name and not is_later:
                store.remove()
        return size

    def _allocate(self, turn: int) -> None:
        slot, comm = self._slots[turn], self._comm
        for rank in [comm.rank, *self._guests]:
            path = self.store.slot(turn) / layout.data_file(slot.id, rank, 0)
            slot.buffers[rank] = allocate(
                path, self._capacities[rank], comm.device if rank == comm.rank else None
            )

    def take(self, snapshot: Snapshot) -> None:
        """Collective, after `wait`. The slot that it overwrites is the older one on every machine."""
        slot = self._slots[self._turn]
        snapshot.header.id = slot.id
        (self.store.slot(self._turn) / MANIFEST).unlink(missing_ok=True)
        snapshot.join_files()
        snapshot.stage([slot.buffers[self._comm.rank]])
        if self._background is None:
            self._complete(self._comm, snapshot)
        else:
            arguments = self._background, snapshot
            self._thread = threading.Thread(target=self._complete, args=arguments, name="lockstep-snapshot")
            self._thread.start()

    def wait(self) -> None:
        """Until the last snapshot is complete. Raises where a rank was lost meanwhile."""
        if self._thread:
            self._thread.join()
        failure, self._failure, self._thread = self._failure, None, None
        if failure:
            raise failure

    def close(self) -> None:
        """What is in shared memory stays there."""
        try:
            self.wait()
        finally:
            self._slots.clear()
            self.store.leave()

    def _complete(self, comm: Communicator, snapshot: Snapshot) -> None:
        try:
            self._commit(comm, snapshot)
            self.newest, self._turn = (self.store.name, self._turn), 1 - self._turn
            if not self._slots[self._turn].buffers:
                together(comm, "snapshot", lambda: self._leads and self._remove_earlier(None))
                together(comm, "snapshot", lambda: self._allocate(self._turn))
        except CheckpointError as error:
            self.is_broken = True
            if comm.rank == 0:
                logger.warning("A snapshot failed, so the next one sets shared memory up again: %s", error)
        except BaseException as error:
            self.is_broken, self._failure = True, error

    def _commit(self, comm: Communicator, snapshot: Snapshot) -> None:
        slot, folder = self._slots[self._turn], self.store.slot(self._turn)
        own, peer = slot.buffers[comm.rank], self._peers.get(comm.rank)
        rows = [
            Written(tensor_key(item.part, item.name), 0, data.data_ptr() - own.data_ptr(), data.nbytes)
            for item, _, data in snapshot.pieces
        ]
        report = snapshot.report(comm.rank)
        index, report.record = encode_index([describe_file("", [host_memory(own)])], [], rows)
        indexes = {comm.rank: index}
        if peer is not None:
            sent = comm.alltoall_object([index if rank == peer else b"" for rank in range(comm.size)])
            indexes |= {rank: sent[rank] for rank in self._guests}
            comm.send_and_receive([(peer, own)], [(rank, slot.buffers[rank]) for rank in self._guests])

        def write_indexes() -> None:
            for rank, data in indexes.items():
                write(folder / layout.index_file(slot.id, rank), data)

        together(comm, "snapshot", write_indexes)
        reports = gather_reports(comm, report)
        manifest = on_coordinator(comm, "snapshot", lambda: encode_manifest(snapshot.manifest(reports)))
        together(comm, "snapshot", lambda: write(folder / MANIFEST, manifest) if self._leads else None)
