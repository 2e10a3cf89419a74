"""Moving tensors: as bytes, and between host and GPU memory without making the host wait."""

import itertools
import math
import mmap
import os
import weakref
from collections.abc import Sequence

import torch

# cuBLAS picks slower kernels, which also round differently, for weights that are less aligned.
ALIGNMENT = 256
HOST_ALIGNMENT = 64
# Elements. A copy that changes both the device and the type needs scratch memory of this size on the GPU.
CHUNK = 2**25
# From here on, rounding a buffer up to whole pages adds less than 5%.
PIN_EXACTLY_FROM = 20 * mmap.PAGESIZE
CUDA_HOST_REGISTER_PORTABLE = 1


def aligned(length: int, dtype: torch.dtype, device: torch.device) -> int:
    """The room for `length` elements in a flat buffer, after which the next tensor starts as one of its own would."""
    step = (ALIGNMENT if device.type == "cuda" else HOST_ALIGNMENT) // dtype.itemsize
    return -(-length // step) * step


def wait_for_stream(device: torch.device) -> None:
    """Call this before the host touches pinned memory that a queued copy may still read or write."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def empty_on_host(shape: Sequence[int], dtype: torch.dtype, *, pinned: bool) -> torch.Tensor:
    """Like `torch.empty`, whose `pin_memory` rounds the size up to a power of two and never gives it back."""
    size = math.prod(shape) * dtype.itemsize
    if not pinned or size < PIN_EXACTLY_FROM:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu", pin_memory=pinned)
    # The mapping is shared, since forking a loader's worker would copy private pages that are pinned.
    return pin_pages(mmap.mmap(-1, size)).view(dtype).view(tuple(shape)).detach()


def pin_pages(pages: mmap.mmap) -> torch.Tensor:
    """The bytes of a mapping, which stay pinned for as long as the tensor or a view of it lives."""
    view = memoryview(pages)
    tensor = torch.frombuffer(view, dtype=torch.uint8)
    address, size, device = tensor.data_ptr(), len(pages), torch.cuda.current_device()
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, size, CUDA_HOST_REGISTER_PORTABLE))
    # The tensor's storage holds `view`, and the finalizer holds the pages until they are unpinned.
    weakref.finalize(view, _unpin, pages, address, device, os.getpid()).atexit = False
    return tensor


def _unpin(pages: mmap.mmap, address: int, device: int, process: int) -> None:
    if os.getpid() == process:
        with torch.cuda.device(device):
            # A queued copy may still use the pages.
            torch.cuda.synchronize()
            torch.cuda.cudart().cudaHostUnregister(address)


def pin(tensor: torch.Tensor) -> torch.Tensor:
    """Like `tensor.pin_memory()`, in the memory of `empty_on_host`."""
    return tensor if tensor.is_pinned() else pin_together([tensor.detach()])[0]


def pin_together(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copies in pinned memory, side by side for each type, so that `upload` needs one transfer for them."""
    pinned = list(tensors)
    for dtype in {tensor.dtype for tensor in tensors}:
        alike = {index: tensor for index, tensor in enumerate(tensors) if tensor.dtype == dtype}
        step = ALIGNMENT // dtype.itemsize
        *starts, end = itertools.accumulate((-(-t.numel() // step) * step for t in alike.values()), initial=0)
        buffer = empty_on_host([end], dtype, pinned=True)
        for (index, tensor), start in zip(alike.items(), starts, strict=True):
            strides = torch.empty_like(tensor, device="meta").stride()
            pinned[index] = buffer.as_strided(tensor.shape, strides, start).detach().copy_(tensor)
    return pinned


def upload(tensors: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Dense tensors on `device`. Neighbours in one host buffer take one transfer, and stay neighbours."""
    by_buffer: dict[int, list[int]] = {}
    for index, tensor in enumerate(tensors):
        if tensor.device != device:
            by_buffer.setdefault(tensor.untyped_storage().data_ptr(), []).append(index)
    uploaded = list(tensors)
    for indices in by_buffer.values():
        members = [tensors[index] for index in indices]
        for index, copy in zip(indices, _upload_from_one_buffer(members, device), strict=True):
            uploaded[index] = copy
    return uploaded


def _upload_from_one_buffer(tensors: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    start = min(int(tensor.storage_offset()) for tensor in tensors)
    length = max(int(tensor.storage_offset()) + tensor.numel() for tensor in tensors) - start
    # An input embedding and an output layer have the whole model between them.
    if length * tensors[0].itemsize > 2 * sum(tensor.nbytes + ALIGNMENT for tensor in tensors):
        return [tensor.to(device, non_blocking=True) for tensor in tensors]
    span = tensors[0].as_strided((length,), (1,), start).to(device, non_blocking=True)
    return [span.as_strided(t.shape, t.stride(), t.storage_offset() - start) for t in tensors]


def copy_flat(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy between flat tensors of any types and devices, in the order of the current stream."""
    size = CHUNK if target.device != source.device else max(len(source), 1)
    for into, chunk in zip(target.split(size), source.split(size), strict=True):
        into.copy_(chunk, non_blocking=True)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The elements in row-major order as a flat uint8 tensor. It is a view if `tensor` is contiguous."""
    if tensor.numel() == 0:
        return torch.empty(0, dtype=torch.uint8, device=tensor.device)
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # A single element counts as contiguous whatever its stride, which `view` would refuse.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
