"""Paths into another library's checkpoint, on a disk or behind fsspec."""

import contextlib
import dataclasses
import fcntl
import fnmatch
import functools
import os
import posixpath
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lockstep.checkpointing.format.manifest import checksum
from lockstep.checkpointing.storage import FileInfo, Folder, Location, open_folder
from lockstep.checkpointing.storage.local import LocalFolder
from lockstep.errors import without_secrets
from lockstep.ranks.communicator import Communicator


@dataclasses.dataclass
class ForeignPath:
    """As much of a `Path` as the layouts need."""

    folder: Folder
    # Where files that have to be mapped are downloaded to.
    cache: Path | None = None

    def __str__(self) -> str:
        return without_secrets(self.folder.location)

    def __truediv__(self, name: str) -> "ForeignPath":
        return ForeignPath(self.folder.child(name), self.cache)

    @property
    def name(self) -> str:
        return self.folder.split()[1]

    @property
    def parent(self) -> "ForeignPath":
        return ForeignPath(self.folder.split()[0], self.cache)

    @functools.cached_property
    def _info(self) -> FileInfo | None:
        try:
            return self.folder.stat("")
        except FileNotFoundError:
            return None

    @functools.cached_property
    def _names(self) -> list[str]:
        return sorted(self.folder.entries()) if self.is_dir() else []

    def is_dir(self) -> bool:
        return self._info is not None and self._info.is_folder

    def is_file(self) -> bool:
        return self._info is not None and not self._info.is_folder

    def has(self, name: str) -> bool:
        """Whether this folder's listing has `name`."""
        return name in self._names

    def glob(self, pattern: str) -> list["ForeignPath"]:
        return [self / name for name in self._names if fnmatch.fnmatchcase(name, pattern)]

    def read_bytes(self, start: int = 0, stop: int | None = None) -> bytes:
        stop = (self.folder.stat("").size or 0) if stop is None else stop
        return bytes(self.folder.read("", start, stop))

    def on_disk(self) -> Path:
        """The file itself, or a copy that the ranks of this machine share."""
        if isinstance(self.folder, LocalFolder):
            return Path(self.folder.location)
        assert self.cache
        size, step = self.folder.stat("").size or 0, self.folder.read_size
        self.cache.mkdir(mode=0o700, exist_ok=True)
        copy = self.cache / (checksum(self.folder.location.encode()) + posixpath.splitext(self.name)[1])
        with copy.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            for start in range(os.fstat(file.fileno()).st_size, size, step):
                file.write(self.read_bytes(start, min(start + step, size)))
        return copy


@contextlib.contextmanager
def opened(
    comm: Communicator, location: Location, storage_options: Mapping[str, Any] | None = None
) -> Iterator[ForeignPath]:
    """Collective. No rank may leave the block while another still opens files."""
    cache = Path(tempfile.gettempdir(), comm.broadcast_object(f"lockstep-{secrets.token_hex(8)}"))
    try:
        yield ForeignPath(open_folder(location, storage_options), cache)
    finally:
        shutil.rmtree(cache, ignore_errors=True)
