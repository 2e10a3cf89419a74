"""A folder on a mounted disk."""

import contextlib
import copy
import errno
import os
import posixpath
import stat
from collections.abc import Iterator, Sequence

from lockstep.checkpointing.storage.direct import DirectReads
from lockstep.checkpointing.storage.folder import Bytes, FileInfo, Folder, final_name, partial_name
from lockstep.errors import CheckpointError


class LocalFolder(Folder):
    """fsspec's local files are never flushed to the disk, so this goes to the operating system itself."""

    read_size = 4 * 2**20
    concurrency = 4
    has_links = has_atomic_rename = True
    _direct: DirectReads | None = None
    _model: os.stat_result | None = None

    def __init__(self, path: str) -> None:
        # A background save must not follow a later change of working directory.
        super().__init__(os.path.abspath(path))

    def child(self, name: str) -> Folder:
        return LocalFolder(self.locate(name))

    def split(self) -> tuple[Folder, str]:
        parent, name = os.path.split(self.location)
        return LocalFolder(parent), name

    def resolved(self) -> Folder:
        return LocalFolder(os.path.realpath(self.location))

    def subfolders(self) -> list[str]:
        # Without a `stat` of each, since every save lists its series.
        found = []
        with contextlib.suppress(FileNotFoundError), self._explained("list", ""):
            found = [item.name for item in os.scandir(self.location) if item.is_dir()]
        if not found:
            _require_no_dead_link(self.location)
        return found

    def entries(self, name: str = "") -> dict[str, FileInfo]:
        found = {}
        with contextlib.suppress(FileNotFoundError), self._explained("list", name):
            for item in list(os.scandir(self.locate(name))):
                with contextlib.suppress(FileNotFoundError):
                    status = item.stat()
                    found[item.name] = FileInfo(item.is_dir(), status.st_size, str(status.st_mtime_ns))
        if not found:
            _require_no_dead_link(self.locate(name))
        return found

    def stat(self, name: str) -> FileInfo:
        with self._explained("read", name):
            status = os.stat(self.locate(name))
        return FileInfo(os.path.isdir(self.locate(name)), status.st_size, str(status.st_mtime_ns))

    def read(self, name: str, start: int, stop: int) -> Bytes:
        with self._explained("read", name), open(self.locate(name), "rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def for_sole_reader(self) -> Folder:
        twin = copy.copy(self)
        twin._direct = DirectReads()
        return twin

    def read_into(self, name: str, start: int, buffers: Sequence[memoryview]) -> int:
        if self._direct and (size := self._direct.read_into(self.locate(name), start, buffers)):
            return size
        with self._explained("read", name), open(self.locate(name), "rb") as file:
            file.seek(start)
            return sum(file.readinto(buffer) for buffer in buffers)

    def write(self, name: str, chunks: Sequence[Bytes]) -> None:
        for tries_left in reversed(range(3)):
            try:
                _make_folder(os.path.dirname(self.locate(name)))
                _write_durably(self.locate(name), "wb", chunks, self._access_for(name))
                return
            except OSError as error:
                # Another job may have removed the new folder while it was empty.
                if not (tries_left and isinstance(error, FileNotFoundError)):
                    raise self._failure("write", name, error) from error

    def replace(self, name: str, chunks: Sequence[Bytes]) -> None:
        partial = partial_name(name)
        try:
            self.write(partial, chunks)
            self.move(partial, name)
        except CheckpointError:
            with contextlib.suppress(CheckpointError):
                self.remove(partial)
            raise

    def move(self, source: str, name: str) -> None:
        with self._explained("write", name):
            os.replace(self.locate(source), self.locate(name))
        self.flush(posixpath.dirname(name))

    def replace_through(self, claim: str, name: str, chunks: Sequence[Bytes]) -> None:
        with self._explained("write", name):
            _write_durably(self.locate(claim), "r+b", chunks, _status(self.locate(name)))
        self.move(claim, name)

    def inherit_access(self, name: str) -> None:
        self._model = _status(self.locate(name))

    def _access_for(self, name: str) -> os.stat_result | None:
        """A file that will take another's place must be no more open to others, at any moment."""
        return _status(self.locate(final_name(name))) or self._model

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
        # One look, since another job may change the name between two.
        try:
            return os.readlink(self.locate(name))
        except OSError:
            return None

    def link(self, name: str, target: str) -> None:
        # Some disks have no links, and another job may have made this one a moment ago.
        with contextlib.suppress(OSError):
            os.symlink(target, self.locate(name))
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISLNK(os.lstat(self.locate(name)).st_mode):
                raise FileExistsError(self.locate(name))

    @contextlib.contextmanager
    def _explained(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except OSError as error:
            raise self._failure(verb, name, error) from error


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None


def _write_durably(path: str, mode: str, chunks: Sequence[Bytes], like: os.stat_result | None) -> None:
    """The file gets the group and permissions of `like`."""
    # A claim is written twice, so the owner keeps that right.
    permissions = like.st_mode & 0o777 | stat.S_IWUSR if like else 0o666
    with open(path, mode, opener=lambda path, flags: os.open(path, flags, permissions)) as file:
        if like:
            # Some disks have neither, and the user may not be in that group.
            with contextlib.suppress(OSError):
                os.fchmod(file.fileno(), permissions)
                os.fchown(file.fileno(), -1, like.st_gid)
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())


def _require_no_dead_link(path: str) -> None:
    """A link to a disk that is not mounted must not pass for a run that has yet to save."""
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    if os.path.islink(path) and not os.path.exists(path):
        raise CheckpointError(f"{path} is a link to nothing: {os.readlink(path)} is missing. Is it mounted?")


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
