"""The few operations on a folder that checkpoints need."""

import abc
import posixpath
from collections.abc import Sequence
from typing import NamedTuple

from lockstep.errors import CheckpointError

Bytes = bytes | memoryview

PARTIAL_SUFFIX = ".partial"


class Entry(NamedTuple):
    is_folder: bool
    size: int | None
    # Changes when the file is rewritten.
    stamp: str


class Folder(abc.ABC):
    """Names are relative, with "/" between their parts.

    Reading what is absent raises `FileNotFoundError`. Every other failure is a `CheckpointError`, so that
    an outage is never taken for an empty folder.
    """

    # The most bytes to ask for in one read, and how many reads or writes to keep in flight.
    read_size: int
    concurrency: int

    def __init__(self, location: str) -> None:
        self.location = location

    def __str__(self) -> str:
        return self.location

    def locate(self, name: str) -> str:
        """The path or URL by which the user knows `name`."""
        return posixpath.join(self.location, name) if name else self.location

    @abc.abstractmethod
    def child(self, name: str) -> "Folder": ...

    @abc.abstractmethod
    def entries(self, name: str = "") -> dict[str, Entry]:
        """A fresh listing, which is empty where the folder does not exist."""

    @abc.abstractmethod
    def stat(self, name: str) -> Entry: ...

    @abc.abstractmethod
    def read(self, name: str, start: int, stop: int) -> Bytes:
        """Fewer bytes come back where the file ends early."""

    @abc.abstractmethod
    def write(self, name: str, chunks: Sequence[Bytes]) -> None:
        """Write a file and flush its content."""

    @abc.abstractmethod
    def replace(self, name: str, chunks: Sequence[Bytes]) -> None:
        """Write a file durably, so that a reader sees all of the old one or all of the new one."""

    @abc.abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file, if it is there."""

    @abc.abstractmethod
    def remove_if_empty(self, name: str = "") -> None: ...

    def read_into(self, name: str, start: int, buffers: Sequence[memoryview]) -> int:
        """Fill one buffer after the other. Returns the bytes read, which are fewer where the file ends early."""
        rest = data = memoryview(self.read(name, start, start + sum(map(len, buffers))))
        for buffer in buffers:
            piece, rest = rest[: len(buffer)], rest[len(buffer) :]
            buffer[: len(piece)] = piece
        return len(data)

    def exists(self, name: str = "") -> bool:
        try:
            self.stat(name)
        except FileNotFoundError:
            return False
        return True

    def flush(self, name: str = "") -> None:  # noqa: B027
        """Make the names in a folder durable."""

    def link_target(self, name: str) -> str | None:
        return None

    def link(self, name: str, target: str) -> None:  # noqa: B027
        """Make a symbolic link, where there are such things. A name in use raises `FileExistsError`."""

    def _failure(self, verb: str, name: str, error: Exception) -> CheckpointError:
        return CheckpointError(f"Can't {verb} {self.locate(name)}: {type(error).__name__}: {error}")
