"""Folders on a local disk or behind fsspec, with the few operations that checkpoints need."""

import abc
import contextlib
import errno
import os
import posixpath
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import fsspec

from lockstep.errors import CheckpointError, ConfigError, require_extra

T = TypeVar("T")
Bytes = bytes | memoryview

PARTIAL_SUFFIX = ".partial"
# These have no real folders and no rename, but an object appears whole or not at all.
OBJECT_STORES = frozenset({"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "memory"})
# Up to this size a file goes up in one request, which leaves no orphaned parts if the writer dies.
SINGLE_UPLOAD_BYTES = 96 * 2**20
RETRY_PAUSES = (0.2, 1.0, 3.0)
# Clients retry too. A failure that took this long was no blip.
RETRY_WINDOW_SECONDS = 20.0
PERMANENT_ERRORS = (PermissionError, NotADirectoryError, IsADirectoryError, NotImplementedError, TypeError)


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


class LocalFolder(Folder):
    """fsspec's local files are never flushed to the disk, so this goes to the operating system itself."""

    read_size = 4 * 2**20
    concurrency = 4

    def __init__(self, path: str) -> None:
        # A background save must not follow a later change of working directory.
        super().__init__(os.path.abspath(path))

    def child(self, name: str) -> Folder:
        return LocalFolder(self.locate(name))

    def entries(self, name: str = "") -> dict[str, Entry]:
        found = {}
        with contextlib.suppress(FileNotFoundError), self._explained("list", name):
            for item in list(os.scandir(self.locate(name))):
                with contextlib.suppress(FileNotFoundError):
                    status = item.stat()
                    found[item.name] = Entry(item.is_dir(), status.st_size, str(status.st_mtime_ns))
        return found

    def stat(self, name: str) -> Entry:
        with self._explained("read", name):
            status = os.stat(self.locate(name))
        return Entry(os.path.isdir(self.locate(name)), status.st_size, str(status.st_mtime_ns))

    def read(self, name: str, start: int, stop: int) -> Bytes:
        with self._explained("read", name), open(self.locate(name), "rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def write(self, name: str, chunks: Sequence[Bytes]) -> None:
        try:
            _make_folder(os.path.dirname(self.locate(name)))
            with open(self.locate(name), "wb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise self._failure("write", name, error) from error

    def replace(self, name: str, chunks: Sequence[Bytes]) -> None:
        try:
            self.write(name + PARTIAL_SUFFIX, chunks)
            with self._explained("write", name):
                os.replace(self.locate(name + PARTIAL_SUFFIX), self.locate(name))
        except CheckpointError:
            with contextlib.suppress(CheckpointError):
                self.remove(name + PARTIAL_SUFFIX)
            raise
        self.flush(posixpath.dirname(name))

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._explained("remove", name):
            os.remove(self.locate(name))

    def remove_if_empty(self, name: str = "") -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.locate(name))

    def flush(self, name: str = "") -> None:
        with self._explained("flush", name):
            _flush_folder(self.locate(name))

    def link_target(self, name: str) -> str | None:
        return os.readlink(self.locate(name)) if os.path.islink(self.locate(name)) else None

    def link(self, name: str, target: str) -> None:
        if os.path.lexists(self.locate(name)):
            raise FileExistsError(self.locate(name))
        with contextlib.suppress(OSError):
            os.symlink(target, self.locate(name))

    @contextlib.contextmanager
    def _explained(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except OSError as error:
            raise self._failure(verb, name, error) from error


def _make_folder(path: str) -> None:
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        _make_folder(parent)
        os.makedirs(path, exist_ok=True)
        _flush_folder(parent)


def _flush_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems can't flush a folder, and need not.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


class RemoteFolder(Folder):
    read_size = 16 * 2**20
    concurrency = 4

    def __init__(self, filesystem: Any, path: str, location: str) -> None:
        super().__init__(location)
        self._filesystem = filesystem
        self._root = path.rstrip("/")
        self._is_object_store = bool(_protocols(filesystem) & OBJECT_STORES)

    def locate(self, name: str) -> str:
        # In a chained URL such as zip://a::s3://b, the path is in the first link.
        first, separator, rest = self.location.partition("::")
        return (posixpath.join(first, name) if name else first) + separator + rest

    def child(self, name: str) -> Folder:
        return RemoteFolder(self._filesystem, self._path(name), self.locate(name))

    def entries(self, name: str = "") -> dict[str, Entry]:
        path = self._path(name)
        try:
            listing = self._fresh("list", name, lambda: self._filesystem.ls(path, detail=True))
        except FileNotFoundError:
            return {}
        return {
            posixpath.basename(item["name"].rstrip("/")): _entry(item)
            for item in listing
            if item["name"].strip("/") != path.strip("/")
        }

    def stat(self, name: str) -> Entry:
        return _entry(self._fresh("read", name, lambda: self._filesystem.info(self._path(name))))

    def read(self, name: str, start: int, stop: int) -> Bytes:
        if start == stop:
            return b""
        return self._retry(
            "read", name, lambda: self._filesystem.cat_file(self._path(name), start=start, end=stop)
        )

    def write(self, name: str, chunks: Sequence[Bytes]) -> None:
        path = self._path(name)

        def upload() -> None:
            if not self._is_object_store:
                self._filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
            if sum(map(len, chunks)) <= SINGLE_UPLOAD_BYTES:
                self._filesystem.pipe_file(path, b"".join(chunks))
                return
            with self._filesystem.open(path, "wb") as file:
                for chunk in chunks:
                    for start in range(0, len(chunk), self.read_size):
                        file.write(chunk[start : start + self.read_size])

        try:
            self._retry("write", name, upload)
        except FileNotFoundError as error:
            raise self._failure("write", name, error) from error

    def replace(self, name: str, chunks: Sequence[Bytes]) -> None:
        if self._is_object_store:
            self.write(name, chunks)
        else:
            partial = name + PARTIAL_SUFFIX
            self.write(partial, chunks)
            self._retry("write", name, lambda: self._filesystem.mv(self._path(partial), self._path(name)))

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._retry("remove", name, lambda: self._filesystem.rm_file(self._path(name)))

    def remove_if_empty(self, name: str = "") -> None:
        # Some file systems' rmdir takes the content along.
        if not self._is_object_store and not self.entries(name):
            with contextlib.suppress(OSError):
                self._filesystem.rmdir(self._path(name))

    def _path(self, name: str) -> str:
        return posixpath.join(self._root, name) if name else self._root

    def _fresh(self, verb: str, name: str, action: Callable[[], T]) -> T:
        # Other ranks write here too, which a cached listing can't know.
        self._filesystem.invalidate_cache()
        return self._retry(verb, name, action)

    def _retry(self, verb: str, name: str, action: Callable[[], T]) -> T:
        deadline = time.monotonic() + RETRY_WINDOW_SECONDS
        pauses = list(RETRY_PAUSES)
        while True:
            try:
                return action()
            except FileNotFoundError as error:
                # A misspelled bucket is not a run that has yet to save.
                if "NoSuchBucket" in str(error.__cause__) or "bucket does not exist" in str(error):
                    raise self._failure(verb, name, error) from error
                raise
            except Exception as error:
                if isinstance(error, PERMANENT_ERRORS) or not pauses or time.monotonic() > deadline:
                    raise self._failure(verb, name, error) from error
                time.sleep(pauses.pop(0))


def _entry(item: Mapping[str, Any]) -> Entry:
    stamp = [item.get(key) for key in ("ETag", "etag", "generation", "mtime", "created")]
    return Entry(item["type"] == "directory", item.get("size"), str(stamp))


def _protocols(filesystem: Any) -> set[str]:
    return {filesystem.protocol} if isinstance(filesystem.protocol, str) else set(filesystem.protocol)


Location = str | os.PathLike[str] | Folder


def open_folder(
    path: Location, storage_options: Mapping[str, Any] | None = None, *, filesystem: Any = None
) -> Folder:
    """The folder at a path or fsspec URL, or at `path` within an fsspec `filesystem`. Nothing is touched."""
    if isinstance(path, Folder):
        return path
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ConfigError(f"Expected a folder's path or an fsspec URL, but got {path!r}.")
    location = inner = os.fspath(path)
    if filesystem is None and "://" not in location:
        if storage_options:
            raise ConfigError(
                f"storage_options are for URLs, and {location!r} is a local path. Leave them out."
            )
        return LocalFolder(os.path.expanduser(location))
    if filesystem is None:
        if location.startswith(("s3://", "s3a://")):
            require_extra("s3fs", "s3", "An s3:// path")
        try:
            filesystem, inner = fsspec.core.url_to_fs(location, **(storage_options or {}))
        except Exception as error:
            raise CheckpointError(f"Can't open {location}: {type(error).__name__}: {error}") from error
    if _protocols(filesystem) & {"file", "local"}:
        return LocalFolder(inner)
    return RemoteFolder(filesystem, inner, location.rstrip("/"))
