"""What a stretch of code asks of a CUDA device: waits, copies to and from the host, and memory."""

import contextlib
import gc
import types
import warnings
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import gpus, simulated_cuda


@contextlib.contextmanager
def counting_waits():
    """Afterwards, `count` is how often the host waited for the device. A real GPU leaves out waits for events."""
    waits = types.SimpleNamespace(count=None)
    if gpus.IS_SIMULATED:
        before = simulated_cuda.waits()
        yield waits
        waits.count = simulated_cuda.waits() - before
        return
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits.count = sum("called a synchronizing CUDA operation" in str(warning.message) for warning in seen)


class Copy(NamedTuple):
    is_upload: bool
    is_pinned: bool
    elements: int


class HostCopies(TorchDispatchMode):
    """`copies` gets each copy between the host and a device."""

    def __init__(self):
        super().__init__()
        self.copies = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default):
            source = args[function is torch.ops.aten.copy_.default]
            if source.is_cuda != result.is_cuda:
                host = source if result.is_cuda else result
                self.copies.append(Copy(result.is_cuda, host.is_pinned(), host.numel()))
        return result


class AllocatorPins(TorchDispatchMode):
    """`size` adds up the bytes that PyTorch's pinned allocator hands out, which it rounds up to powers of two."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if "pin_memory" in function.__name__ or (kwargs or {}).get("pin_memory"):
            self.size += 1 << max(result.nbytes - 1, 0).bit_length()
        return result


def memory_in_use():
    gc.collect()
    return torch.cuda.memory_allocated()


def peak_growth(action):
    """The most device memory that `action` held at once, beyond what was in use before."""
    before = memory_in_use()
    torch.cuda.reset_peak_memory_stats()
    action()
    return torch.cuda.max_memory_allocated() - before
