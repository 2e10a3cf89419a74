"""A job's folder in this machine's shared memory, and telling the folders that no run needs.

It has two slots. Each is laid out as a checkpoint, with one data file of bare tensors for each rank whose shard this
machine holds. A snapshot goes to one slot while the other stays complete.
"""

import contextlib
import fcntl
import mmap
import os
import re
import secrets
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import psutil
import torch

from lockstep.checkpointing.format.manifest import MANIFEST, checksum
from lockstep.checkpointing.series import Series
from lockstep.checkpointing.storage import Folder
from lockstep.checkpointing.storage.local import LocalFolder
from lockstep.errors import CheckpointError
from lockstep.transfers import pin_pages

DIRECTORY_VARIABLE = "LOCKSTEP_SNAPSHOT_DIR"
# A run that has been neither running nor taking snapshots for this long is not going to be restarted.
STALE_SECONDS = 24 * 3600
SLOTS = (0, 1)

_NAME = re.compile(
    r"lockstep-(?P<root>[0-9a-f]{16})-(?P<token>[0-9a-f]{16})-(?P<generation>\d+)-[0-9a-f]{16}"
)
_OWNER = "root.json"


class Owner(msgspec.Struct):
    root: str
    is_local: bool


def shared_memory() -> Path:
    default = "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()
    return Path(os.environ.get(DIRECTORY_VARIABLE) or default)


def free_bytes() -> int:
    """A tmpfs may be set larger than the memory that is left for it."""
    return min(shutil.disk_usage(shared_memory()).free, psutil.virtual_memory().available)


def _digest(root: Folder) -> str:
    return checksum(os.fsencode(root.identity))


class Store:
    def __init__(self, name: str) -> None:
        match = _NAME.fullmatch(name)
        assert match
        self.name, self.path = name, shared_memory() / name
        self.root_digest, self.token, self.generation = (
            match["root"],
            match["token"],
            int(match["generation"]),
        )
        self._lock = contextlib.ExitStack()

    @staticmethod
    def new_name(root: Folder, token: str, generation: int) -> str:
        return f"lockstep-{_digest(root)}-{token}-{generation}-{secrets.token_hex(8)}"

    @classmethod
    def all(cls, root: Folder | None = None) -> Iterator["Store"]:
        """This user's, of one root or of all. Anybody can make a folder of such a name."""
        for path in sorted(shared_memory().glob(f"lockstep-{_digest(root) if root else ''}*")):
            if _NAME.fullmatch(path.name) and _is_private(path):
                yield cls(path.name)

    def slot(self, slot: int) -> Path:
        return self.path / f"slot-{slot}"

    def join(self, root: Folder, rank: int) -> None:
        """Make the folder unless another rank has, and mark it as in use until `leave` or the process's end."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(self.path):
            raise CheckpointError(
                f"{self.path} is open to others. Set {DIRECTORY_VARIABLE} to a tmpfs that isn't."
            )
        descriptor = os.open(self.path, os.O_RDONLY)
        self._lock.callback(os.close, descriptor)
        # Closing is not enough, since a loader's forked workers share the descriptor.
        self._lock.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        write(self.path / _OWNER, msgspec.json.encode(Owner(root.identity, isinstance(root, LocalFolder))))
        write(self.path / f"rank-{rank}", b"")

    def ranks(self) -> list[int]:
        """Those that share this memory, and have not ended normally."""
        with contextlib.suppress(FileNotFoundError):
            return sorted(int(name[5:]) for name in os.listdir(self.path) if name.startswith("rank-"))
        return []

    def sign_off(self, rank: int) -> None:
        (self.path / f"rank-{rank}").unlink(missing_ok=True)

    def leave(self) -> None:
        self._lock.close()

    def is_in_use(self) -> bool:
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as cleanup:
            cleanup.callback(os.close, descriptor := os.open(self.path, os.O_RDONLY))
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def owner(self) -> Owner | None:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode((self.path / _OWNER).read_bytes(), type=Owner)
        return None

    def is_stale(self) -> bool:
        """Whether its root has let go of it, or it has long been left alone. No remote store is asked."""
        with contextlib.suppress(OSError, CheckpointError):
            if self.is_in_use():
                return False
            touched = max(path.stat().st_mtime for path in [self.path, *self.path.glob("slot-*")])
            if time.time() - touched > STALE_SECONDS:
                return True
            if (owner := self.owner()) and owner.is_local:
                return Series(LocalFolder(owner.root)).run_file().token != self.token
        return False

    def size(self) -> int:
        with contextlib.suppress(OSError):
            return sum(path.stat().st_size for path in self.path.rglob("*") if path.is_file())
        return 0

    def manifest(self, slot: int) -> bytes | None:
        with contextlib.suppress(OSError):
            return (self.slot(slot) / MANIFEST).read_bytes()
        return None

    def remove(self, slot: int | None = None) -> None:
        shutil.rmtree(self.path if slot is None else self.slot(slot), ignore_errors=True)


def _is_private(path: Path) -> bool:
    with contextlib.suppress(OSError):
        status = path.lstat()
        return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077
    return False


def write(path: Path, data: bytes) -> None:
    """Atomically, and readable by this user alone."""
    descriptor, partial = tempfile.mkstemp(dir=path.parent)
    with open(descriptor, "wb") as file:
        file.write(data)
    os.replace(partial, path)


def allocate(path: Path, size: int, pinned_for: torch.device | None = None) -> torch.Tensor:
    """The bytes of a new file. All its pages exist, so that no later write can fault or find the memory full."""
    for folder in (path.parent.parent, path.parent):
        folder.mkdir(mode=0o700, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        os.ftruncate(descriptor, size)
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size)
        pages = mmap.mmap(descriptor, size, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
    finally:
        os.close(descriptor)
    # A buffer made under inference mode could not be written to outside it.
    with torch.inference_mode(False):
        if pinned_for is not None and pinned_for.type == "cuda":
            # Pageable memory works too, at a fraction of the speed.
            with contextlib.suppress(RuntimeError), torch.cuda.device(pinned_for):
                return pin_pages(pages)
            # CUDA reports that refusal again at the next launch, which must not be the user's.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=pinned_for)
        return torch.frombuffer(pages, dtype=torch.uint8)
