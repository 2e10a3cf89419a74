"""The few operations on a folder that checkpoints need."""

import abc
import contextlib
import posixpath
import re
import secrets
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from lockstep.errors import CheckpointError, without_secrets

Bytes = bytes | memoryview

PARTIAL_SUFFIX = ".partial"


def partial_name(name: str) -> str:
    """For a file until it is complete. Two jobs may be writing the same one."""
    return f"{name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}"


def final_name(name: str) -> str:
    """The inverse of `partial_name`. Any other name stays as it is."""
    return re.sub(r"\.[0-9a-f]{8}\.partial$", "", name)


class FileInfo(NamedTuple):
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
    has_links = has_atomic_rename = False

    def __init__(self, location: str) -> None:
        self.location = location

    def __str__(self) -> str:
        return without_secrets(self.location)

    def locate(self, name: str) -> str:
        """The path or URL by which the user knows `name`."""
        return posixpath.join(self.location, name) if name else self.location

    @abc.abstractmethod
    def child(self, name: str) -> "Folder": ...

    @abc.abstractmethod
    def split(self) -> "tuple[Folder, str]":
        """The folder that holds this one, and this one's name there."""

    def resolved(self) -> "Folder":
        """The same folder, by a path without links."""
        return self

    @property
    def identity(self) -> str:
        """The same for each spelling of the path."""
        return self.resolved().location

    def subfolders(self) -> list[str]:
        return [name for name, entry in self.entries().items() if entry.is_folder]

    @abc.abstractmethod
    def entries(self, name: str = "") -> dict[str, FileInfo]:
        """A fresh listing, which is empty where the folder does not exist."""

    @abc.abstractmethod
    def stat(self, name: str) -> FileInfo: ...

    @abc.abstractmethod
    def read(self, name: str, start: int, stop: int) -> Bytes:
        """Fewer bytes come back where the file ends early."""

    @abc.abstractmethod
    def write(self, name: str, chunks: Sequence[Bytes]) -> None:
        """Write a file and flush its content."""

    @abc.abstractmethod
    def replace(self, name: str, chunks: Sequence[Bytes]) -> None:
        """Write a file durably, so that a reader sees all of the old one or all of the new one."""

    def move(self, source: str, name: str) -> None:
        """Give a file another name, in place of any file that has it."""
        self.replace(name, [self.read(source, 0, self.stat(source).size or 0)])
        self.remove(source)

    def replace_through(self, claim: str, name: str, chunks: Sequence[Bytes]) -> None:
        """Like `replace`, by filling and renaming the file `claim`, which fails once that has been removed."""
        raise NotImplementedError

    def inherit_access(self, name: str) -> None:  # noqa: B027
        """From now on, give new files the permissions of the file `name`, where files have any."""

    def require_reachable(self) -> None:  # noqa: B027
        """Raise where an empty listing is that of a misspelled bucket."""

    @abc.abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file, if it is there."""

    @abc.abstractmethod
    def remove_if_empty(self, name: str = "") -> None: ...

    def for_sole_reader(self) -> "Folder":
        """The same folder, for bytes that no other process on this machine is going to read."""
        return self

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
        """Make a symbolic link, unless one is there. A file or folder of that name raises `FileExistsError`."""

    def _failure(self, verb: str, name: str, error: Exception) -> CheckpointError:
        return CheckpointError(f"Can't {verb} {self.locate(name)}: {type(error).__name__}: {error}")


T = TypeVar("T")
R = TypeVar("R")


def map_in_threads(function: Callable[[T], R], items: Sequence[T], width: int) -> list[R]:
    """Results in order. The first failure stops what has not begun, and is raised once all threads end."""
    queue = deque(enumerate(items))
    results: dict[int, R] = {}
    failures: list[BaseException] = []

    def work() -> None:
        while not failures:
            try:
                index, item = queue.popleft()
            except IndexError:
                return
            try:
                results[index] = function(item)
            except BaseException as error:
                failures.append(error)

    helpers = []
    # Some Python versions start no threads during exit. The caller's own then does all the work.
    with contextlib.suppress(RuntimeError):
        for _ in range(min(width, len(items)) - 1):
            helper = threading.Thread(target=work, name="lockstep-io")
            helper.start()
            helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
    return [results[index] for index in range(len(items))]
