"""All-gathers of a few bytes between the ranks of one machine, over Unix sockets.

Gloo hands each message to two other threads. Where the cores are busy, that makes a tiny collective take milliseconds.
"""

import contextlib
import os
import socket
import tempfile

import torch.distributed as dist

from lockstep.ranks.communicator import Communicator

# Rank 0 relays every message, so a larger group is better off with gloo.
MOST_RANKS = 64


class LocalSockets:
    """Rank 0 holds a connection to each other rank, in rank order, and they hold one to it."""

    def __init__(self, connections: list[socket.socket], *, rank: int, size: int, timeout: float) -> None:
        self._connections = connections
        self._rank, self._size = rank, size
        self._process = os.getpid()
        for connection in connections:
            connection.settimeout(timeout)

    @classmethod
    def connect(cls, comm: Communicator, timeout: float) -> "LocalSockets | None":
        """None, on all ranks, unless they are on one machine and each can reach rank 0's socket. Collective."""
        if not 1 < comm.size <= MOST_RANKS:
            return None
        may_be_local = comm.size <= comm.local_size and hasattr(socket, "AF_UNIX")
        with contextlib.ExitStack() as cleanup:
            own, path = None, None
            if may_be_local and comm.rank == 0:
                with contextlib.suppress(OSError):
                    own, path = _listen(cleanup)
            path = comm.broadcast_object(path)
            if may_be_local and path and comm.rank:
                with contextlib.suppress(OSError):
                    own = _introduce(cleanup, path, comm.rank)
            if not all(comm.allgather_object(own is not None)):
                return None
            assert own is not None
            if comm.rank:
                connections = [own.dup()]
            else:
                connections = [own.accept()[0] for _ in range(comm.size - 1)]
                connections.sort(key=lambda connection: connection.recv(1))
        return cls(connections, rank=comm.rank, size=comm.size, timeout=timeout)

    def allgather(self, mine: bytes) -> bytes:
        """Every rank's bytes, which are equally many, joined in rank order. Collective."""
        try:
            if self._rank:
                self._connections[0].sendall(mine)
                return _receive(self._connections[0], len(mine) * self._size)
            joined = b"".join([mine, *(_receive(each, len(mine)) for each in self._connections)])
            for connection in self._connections:
                connection.sendall(joined)
            return joined
        except OSError as error:
            # Ranks that wait for this one's relay must not wait out their timeout.
            self.close()
            raise dist.DistNetworkError(f"{type(error).__name__}: {error}") from error

    def close(self) -> None:
        for connection in self._connections:
            # A loader's forked workers hold the descriptor too, so closing it alone would tell the peer nothing.
            if os.getpid() == self._process:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
            connection.close()


def _listen(cleanup: contextlib.ExitStack) -> tuple[socket.socket, str]:
    """In a folder that only this user can enter, and that is gone once all have connected."""
    path = os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="lockstep-")), "socket")
    listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(path)
    listener.listen(MOST_RANKS)
    return listener, path


def _introduce(cleanup: contextlib.ExitStack, path: str, rank: int) -> socket.socket:
    connection = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    connection.connect(path)
    connection.sendall(bytes([rank]))
    return connection


def _receive(connection: socket.socket, size: int) -> bytes:
    received = b""
    while len(received) < size:
        if not (more := connection.recv(size - len(received))):
            raise ConnectionResetError("connection closed by peer")
        received += more
    return received
