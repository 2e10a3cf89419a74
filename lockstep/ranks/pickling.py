"""Objects from other ranks. A pickled CUDA tensor names the sender's GPU, which the receiver may not even see."""

import functools
import io
import pickle
from typing import Any

import torch

from lockstep.internals.torch import STORAGE_LOADER, move_storage


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: Any, device: torch.device) -> None:
        super().__init__(io.BytesIO(data))
        self._device = device

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == STORAGE_LOADER:
            return functools.partial(_load_storage, self._device)
        return super().find_class(module, name)


def _load_storage(device: torch.device, data: bytes) -> Any:
    locations = []

    def stay_on_host(storage: Any, location: str) -> Any:
        locations.append(location)
        return storage

    storage = torch.load(io.BytesIO(data), map_location=stay_on_host, weights_only=False)
    return storage if locations == ["cpu"] else move_storage(storage, device)


def loads(data: Any, device: torch.device) -> Any:
    """Like `pickle.loads`, but tensors that were on any GPU come to lie on `device`."""
    return _Unpickler(data, device).load()
