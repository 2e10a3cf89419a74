"""Moving tensors to pinned host memory and back, so that their views stay valid.

A storage is emptied and later refilled in place, since engines keep views of it, in C++ too.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from lockstep.internals.tensor_data import Intercepted, raw_data, set_raw_data
from lockstep.internals.torch import outside_torch_functions
from lockstep.transfers import ALIGNMENT, empty_on_host

Storage = torch.UntypedStorage


class HostMirror:
    """It keeps its pinned memory from one time to the next, and takes more only for a storage of a new size."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._slots: dict[int, list[Storage]] = collections.defaultdict(list)
        # Each storage that is empty now, with its size, and its values unless it was scratch memory.
        self._emptied: dict[Storage, tuple[int, Storage | None]] = {}
        # Each tensor that lies on the host now, with what it was on the device.
        self._moved: list[tuple[torch.Tensor, torch.Tensor]] = []

    def leave(self, tensors: Iterable[torch.Tensor], scratch: Iterable[torch.Tensor]) -> None:
        """Free the memory of both, and make host tensors of those `tensors` that require no gradient.

        The others would lose their nodes in autograd's graph. They, and views that are not named, have no memory
        until `come_back`.
        """
        if self._device.type != "cuda":
            return
        with torch.inference_mode(False), outside_torch_functions():
            movable = list({id(tensor): tensor for tensor in self._movable(tensors)}.values())
            copies = self._slots_for(list(dict.fromkeys(tensor.untyped_storage() for tensor in movable)))
            # Engines write to their memory on streams of their own.
            torch.cuda.synchronize(self._device)
            for storage, copy in copies.items():
                copy.copy_(storage, non_blocking=True)
            emptied = [*copies, *(tensor.untyped_storage() for tensor in self._movable(scratch))]
            self._emptied = {storage: (storage.nbytes(), copies.get(storage)) for storage in emptied}
            for tensor in movable:
                if not tensor.requires_grad:
                    self._moved.append((tensor, raw_data(tensor)))
                    set_raw_data(tensor, _view_like(tensor, copies[tensor.untyped_storage()]))
            torch.cuda.synchronize(self._device)
            self._empty()

    def come_back(self) -> None:
        """Where the device has no room, all stays on the host."""
        if not self._emptied:
            return
        try:
            for storage, (size, copy) in self._emptied.items():
                storage.resize_(size)
                if copy is not None:
                    storage.copy_(copy, non_blocking=True)
        except torch.OutOfMemoryError:
            self._empty()
            raise
        for tensor, on_device in self._moved:
            set_raw_data(tensor, on_device)
        self._emptied, self._moved = {}, []
        torch.cuda.synchronize(self._device)

    def release(self) -> None:
        self._slots.clear()

    def _empty(self) -> None:
        for storage in self._emptied:
            storage.resize_(0)
        # Another process, or an engine with an allocator of its own, can't use what PyTorch has cached.
        torch.cuda.empty_cache()

    def _movable(self, tensors: Iterable[Any]) -> Iterator[torch.Tensor]:
        """Single numbers, such as counts of steps, are not worth a copy."""
        for tensor in tensors:
            if hasattr(type(tensor), "__tensor_flatten__"):
                inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
                yield from self._movable(filter(torch.is_tensor, inner))
            elif tensor.is_cuda and tensor.layout == torch.strided and not isinstance(tensor, Intercepted):
                storage = tensor.untyped_storage()
                if storage.nbytes() > tensor.itemsize and storage.resizable() and not tensor.is_inference():
                    yield tensor

    def _slots_for(self, storages: list[Storage]) -> dict[Storage, Storage]:
        """Those that are missing are cut from one new buffer."""
        needed = collections.Counter(storage.nbytes() for storage in storages)
        missing = [size for size, count in needed.items() for _ in range(count - len(self._slots[size]))]
        if missing:
            *starts, end = itertools.accumulate(
                (-(-size // ALIGNMENT) * ALIGNMENT for size in missing), initial=0
            )
            buffer: Any = empty_on_host([end], torch.uint8, pinned=True).untyped_storage()
            for start, size in zip(starts, missing, strict=True):
                self._slots[size].append(buffer[start : start + size])
        free = {size: iter(self._slots[size]) for size in needed}
        return {storage: next(free[storage.nbytes()]) for storage in storages}


def _view_like(tensor: torch.Tensor, storage: Storage) -> torch.Tensor:
    blank = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return blank.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
