"""Offload under FSDP on a GPU.

FSDP would copy each parameter's gradient by itself, and wait for every copy once gradients accumulate.
"""

import contextlib

import torch

from lockstep.internals import fsdp as internals
from lockstep.internals.torch import pinning_with
from lockstep.transfers import empty_on_host, pin


def pinning_exactly() -> contextlib.AbstractContextManager[None]:
    """For `fully_shard`, which pins each offloaded shard with PyTorch's allocator."""
    return pinning_with(pin)


class HostGradients:
    """One group's reduce-scattered gradients, summed in one pinned buffer with no wait for the GPU."""

    def __init__(self, group: internals.ParamGroup) -> None:
        # By the id of the sharded parameter. The host may read them once the current stream has caught up.
        self.by_parameter: dict[int, torch.Tensor] = {}
        self._buffer = torch.empty(0, device="cpu")
        group.divert_reduced_gradients(self._add_all, self._locate)

    def clear(self) -> None:
        self.by_parameter.clear()

    def _add_all(self, reduced: torch.Tensor) -> None:
        if self.by_parameter:
            reduced += self._buffer.to(reduced.device, non_blocking=True)
        elif self._buffer.shape != reduced.shape:
            self._buffer = empty_on_host(reduced.shape, reduced.dtype, pinned=True)
        self._buffer.copy_(reduced, non_blocking=True)

    def _locate(self, parameter: torch.Tensor, start: int, length: int) -> None:
        self.by_parameter[id(parameter)] = self._buffer[start : start + length]
