"""Measuring memory: tensors as operations allocate them, and a process's pages on Linux."""

import contextlib
import ctypes
import os
import re
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _storages(value: Any) -> set[torch.UntypedStorage]:
    return {leaf.untyped_storage() for leaf in tree_leaves(value) if torch.is_tensor(leaf)}


class Allocations(TorchDispatchMode):
    """The bytes that operations allocate inside. The profiler would miss the buffers that gloo's threads free."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._sizes: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()

    @property
    def live(self) -> int:
        return sum(self._sizes.values())

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for storage in _storages(result) - _storages((args, kwargs)):
            self._sizes[storage] = storage.nbytes()
        self.peak = max(self.peak, self.live)
        return result


class LiveStorage(TorchDispatchMode):
    """Every storage that an operation has returned, at its present size: FSDP frees one by resizing it."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.most = 0

    def probe(self) -> None:
        self.most = max(self.most, sum(each.nbytes() for each in self._seen if each.device.type == "cpu"))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        result = function(*args, **(kwargs or {}))
        self._seen.update(_storages(result))
        return result


def trim_heap() -> None:
    """Memory that the allocator has kept would hide a rise."""
    ctypes.CDLL(None).malloc_trim(0)


def resident_peak(*, reset: bool = False) -> int:
    """The kernel's high-water mark of this process. After a `reset`, that is the present resident memory."""
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


@contextlib.contextmanager
def resident_rise(figures: dict[str, float], name: str) -> Iterator[None]:
    """Store the rise of this process's resident memory in `figures`. Sampling takes time, so time nothing inside."""
    trim_heap()
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample() -> None:
        while not done.wait(0.002):
            samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    yield
    done.set()
    sampler.join()
    figures[name] = max(*samples, process.memory_info().rss) - samples[0]


def empty_page_cache(folder: Path) -> None:
    """Put the folder on the disk and out of the page cache. Some peers' saves return with neither done."""
    if dist.is_initialized():
        dist.barrier()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def fill_page_cache(folder: Path) -> None:
    """Put the folder in the page cache, which a load may have read past."""
    buffer = bytearray(2**22)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            while file.readinto(buffer):
                pass
