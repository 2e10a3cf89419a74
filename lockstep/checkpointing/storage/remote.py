"""A folder behind fsspec."""

import contextlib
import posixpath
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from lockstep.checkpointing.storage.folder import PARTIAL_SUFFIX, Bytes, FileInfo, Folder

T = TypeVar("T")

# These have no real folders and no rename, but an object appears whole or not at all.
OBJECT_STORES = frozenset({"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "memory"})
# Up to this size a file goes up in one request, which leaves no orphaned parts if the writer dies.
SINGLE_UPLOAD_BYTES = 96 * 2**20
RETRY_PAUSES = (0.2, 1.0, 3.0)
# Clients retry too. A failure that took this long was no blip.
RETRY_WINDOW_SECONDS = 20.0
PERMANENT_ERRORS = (PermissionError, NotADirectoryError, IsADirectoryError, NotImplementedError, TypeError)


class RemoteFolder(Folder):
    read_size = 16 * 2**20
    concurrency = 4

    def __init__(self, filesystem: Any, path: str, location: str) -> None:
        super().__init__(location)
        self._filesystem = filesystem
        self._root = path.rstrip("/")
        self._is_object_store = bool(protocols(filesystem) & OBJECT_STORES)

    def locate(self, name: str) -> str:
        # In a chained URL such as zip://a::s3://b, the path is in the first link.
        first, separator, rest = self.location.partition("::")
        return (posixpath.join(first, name) if name else first) + separator + rest

    def child(self, name: str) -> Folder:
        return RemoteFolder(self._filesystem, self._path(name), self.locate(name))

    def entries(self, name: str = "") -> dict[str, FileInfo]:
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

    def stat(self, name: str) -> FileInfo:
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


def _entry(item: Mapping[str, Any]) -> FileInfo:
    stamp = [item.get(key) for key in ("ETag", "etag", "generation", "mtime", "created")]
    return FileInfo(item["type"] == "directory", item.get("size"), str(stamp))


def protocols(filesystem: Any) -> set[str]:
    return {filesystem.protocol} if isinstance(filesystem.protocol, str) else set(filesystem.protocol)
