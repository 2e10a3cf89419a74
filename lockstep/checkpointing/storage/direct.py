"""Reading past the page cache. Filling it takes longer than the disk does, and a load reads each byte once."""

import mmap
import os
import threading
from collections.abc import Sequence

import numpy as np
import torch

from lockstep.host_memory import use_huge_pages

# A multiple of every disk's sector size.
ALIGNMENT = 4096
# Below this, the kernel's read-ahead is worth more.
FEWEST_BYTES = 2**20


class DirectReads:
    """Each thread reads into an aligned buffer of its own, since O_DIRECT can't fill memory at any address."""

    def __init__(self) -> None:
        self._own = threading.local()

    def read_into(self, path: str, start: int, buffers: Sequence[memoryview]) -> int | None:
        """The bytes read, or None where an ordinary read is better or has to report the error."""
        size = sum(buffer.nbytes for buffer in buffers)
        if size < FEWEST_BYTES or not hasattr(os, "RWF_NOWAIT"):
            return None
        try:
            if _is_cached(path, start + size - 1):
                return None
            data = self._read(path, start, size)
        except OSError:
            # Some file systems refuse O_DIRECT, or to say what is cached.
            return None
        if len(data) < size:
            return None
        for buffer in buffers:
            np.copyto(np.frombuffer(buffer, np.uint8), data[: buffer.nbytes])
            data = data[buffer.nbytes :]
        return size

    def _read(self, path: str, start: int, size: int) -> np.ndarray:
        skipped = start % ALIGNMENT
        length = -(-(skipped + size) // ALIGNMENT) * ALIGNMENT
        if len(getattr(self._own, "pages", b"")) < length:
            self._own.pages = mmap.mmap(-1, length, access=mmap.ACCESS_COPY)
            use_huge_pages(torch.frombuffer(self._own.pages, dtype=torch.uint8))
        scratch = np.frombuffer(self._own.pages, np.uint8, length)
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        try:
            return scratch[skipped : os.preadv(descriptor, [scratch.data], start - skipped)]
        finally:
            os.close(descriptor)


def _is_cached(path: str, offset: int) -> bool:
    with open(path, "rb", buffering=0) as file:
        # A miss would otherwise start to read ahead.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        try:
            os.preadv(file.fileno(), [bytearray(1)], offset, os.RWF_NOWAIT)
        except BlockingIOError:
            return False
    return True
