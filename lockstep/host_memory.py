"""Steering the pages behind large host tensors.

The C allocator reuses and keeps the pages of what was freed, so a rank would come to hold most of a model
that it only ever saw in pieces.
"""

import contextlib
import ctypes
import math
import mmap
from collections.abc import Sequence
from typing import Any

import torch

LARGE = 2**18
HUGE_PAGE = 2**21


def blank(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Like `torch.empty`. A large one on the host is zeros in pages of its own, which cost nothing until written."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < LARGE:
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    return (
        torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=dtype)
        .view(tuple(shape))
        .detach()
    )


class BlankBuffers(torch.overrides.TorchFunctionMode):
    """Inside, the flat host buffers of `torch.empty` and `torch.zeros` come from `blank`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if (
            function in (torch.empty, torch.zeros)
            and options.keys() == {"dtype", "device"}
            and len(args) == 1
        ):
            dtype, device = options["dtype"], torch.device(options["device"] or "meta")
            if (
                isinstance(args[0], int)
                and dtype
                and device.type == "cpu"
                and args[0] * dtype.itemsize >= LARGE
            ):
                return blank(args, dtype, device)
        return function(*args, **options)


def give_back_free_pages() -> None:
    # Only glibc has it.
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def use_huge_pages(tensor: torch.Tensor) -> None:
    """For a contiguous tensor that is about to be filled. Faulting in small pages takes longer than the filling."""
    start = -(-tensor.data_ptr() // HUGE_PAGE) * HUGE_PAGE
    size = (tensor.data_ptr() + tensor.nbytes - start) // HUGE_PAGE * HUGE_PAGE
    if tensor.device.type == "cpu" and size > 0 and hasattr(mmap, "MADV_HUGEPAGE"):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
