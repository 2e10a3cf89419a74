"""A folder behind fsspec."""

import contextlib
import errno
import posixpath
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import fsspec

from lockstep.checkpointing.storage.folder import Bytes, FileInfo, Folder, partial_name
from lockstep.errors import CheckpointError, unless_secret, without_secrets

T = TypeVar("T")

# These have no real folders and no rename, but an object appears whole or not at all.
OBJECT_STORES = frozenset({"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "memory"})
# Up to this size a file goes up in one request, which leaves no orphaned parts if the writer dies.
SINGLE_UPLOAD_BYTES = 96 * 2**20
RETRY_PAUSES = (0.2, 1.0, 3.0)
# Counted from the first failure. Clients retry too, so one that lasts this long is no blip.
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
        first, *rest = chain_links(self.location)
        return "::".join([posixpath.join(first, name) if name else first, *rest])

    def child(self, name: str) -> Folder:
        return RemoteFolder(self._filesystem, self._path(name), self.locate(name))

    def split(self) -> tuple[Folder, str]:
        first, *rest = chain_links(self.location)
        parent, name = posixpath.split(self._root)
        location = "::".join([first.removesuffix(f"/{name}"), *rest])
        return RemoteFolder(self._filesystem, parent, location), name

    @property
    def identity(self) -> str:
        return without_secrets(self.location)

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
            else:
                self._upload_in_parts(path, chunks)

        try:
            self._retry("write", name, upload)
        except FileNotFoundError as error:
            raise self._failure("write", name, error) from unless_secret(error)

    def _upload_in_parts(self, path: str, chunks: Sequence[Bytes]) -> None:
        file = self._filesystem.open(path, "wb")
        try:
            for chunk in chunks:
                for start in range(0, len(chunk), self.read_size):
                    file.write(chunk[start : start + self.read_size])
            file.close()
        except BaseException:
            # Closing it would put the parts that have arrived in place of the old file.
            with contextlib.suppress(Exception):
                file.discard()
            with contextlib.suppress(AttributeError):
                file.closed = True
            raise

    def replace(self, name: str, chunks: Sequence[Bytes]) -> None:
        if self._is_object_store:
            self.write(name, chunks)
        else:
            partial = partial_name(name)
            self.write(partial, chunks)
            self.move(partial, name)

    def move(self, source: str, name: str) -> None:
        # `mv` would take a name with brackets for a pattern, and on an object store it only copies and removes.
        how = self._filesystem.cp_file if self._is_object_store else self._filesystem.mv
        self._retry("write", name, lambda: how(self._path(source), self._path(name)))
        self.remove(source)

    def require_reachable(self) -> None:
        """Only S3 tells a missing bucket from a missing folder."""
        bucket = self._root.lstrip("/").partition("/")[0]
        if not self._is_object_store or "memory" in protocols(self._filesystem):
            return
        try:
            self._fresh("find", "", lambda: self._filesystem.info(bucket))
        except FileNotFoundError:
            raise CheckpointError(
                f"Can't find the bucket or container {bucket!r} of {self}. Check its spelling, or create it."
            ) from None
        except CheckpointError:
            # Credentials may reach no further than the folder, whose listing did work.
            return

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
        deadline = None
        pauses = list(RETRY_PAUSES)
        while True:
            try:
                return action()
            except FileNotFoundError as error:
                # A misspelled bucket is not a run that has yet to save.
                if _s3_error_code(error) == "NoSuchBucket":
                    raise self._failure(verb, name, error) from unless_secret(error)
                raise FileNotFoundError(
                    errno.ENOENT, "No such file", without_secrets(self.locate(name))
                ) from unless_secret(error)
            except Exception as error:
                deadline = deadline or time.monotonic() + RETRY_WINDOW_SECONDS
                if isinstance(error, PERMANENT_ERRORS) or not pauses or time.monotonic() > deadline:
                    raise self._failure(verb, name, error) from unless_secret(error)
                time.sleep(pauses.pop(0))


def _s3_error_code(error: BaseException | None) -> str | None:
    """s3fs raises its errors from botocore's, which carry the server's response."""
    while error is not None:
        if isinstance(response := getattr(error, "response", None), Mapping):
            return response.get("Error", {}).get("Code")
        error = error.__cause__
    return None


def _entry(item: Mapping[str, Any]) -> FileInfo:
    stamp = [item.get(key) for key in ("ETag", "etag", "generation", "mtime", "created")]
    return FileInfo(item["type"] == "directory", item.get("size"), str(stamp))


def chain_links(url: str) -> list[str]:
    """The links of a chained URL such as simplecache::s3://bucket/run. Any other "::" belongs to a name."""
    links: list[str] = []
    for text in url.split("::"):
        starts_link = not links or re.match(r"[\w+-]+://", text) or links[-1] in fsspec.available_protocols()
        if starts_link:
            links.append(text)
        else:
            links[-1] += f"::{text}"
    return links


def protocols(filesystem: Any) -> set[str]:
    return {filesystem.protocol} if isinstance(filesystem.protocol, str) else set(filesystem.protocol)
