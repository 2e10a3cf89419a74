"""The host's values of tensors that were sent to the device, so that reading them waits for nothing."""

import torch
from torch.utils.weak import WeakIdKeyDictionary

from lockstep.internals.torch import version

# The fields of a batch whose values steer the work on it.
STEERING_FIELDS = ("attention_mask", "labels", "position_ids", "shift_labels")

_copies = WeakIdKeyDictionary()


def remember(moved: object, source: object) -> None:
    if not isinstance(moved, torch.Tensor) or not isinstance(source, torch.Tensor):
        return
    # An inference tensor counts no writes, and a dataset may reuse its memory.
    if source.is_cpu and not moved.is_cpu and not moved.is_inference():
        _copies[moved] = source.detach().clone(), version(moved)


def host_copy(tensor: object) -> torch.Tensor | None:
    """None where only the device has the values."""
    if not isinstance(tensor, torch.Tensor):
        return None
    if tensor.is_cpu:
        return tensor
    copy, then = _copies.get(tensor, (None, None))
    return copy if then == version(tensor) else None


def read_on_host(tensor: torch.Tensor) -> torch.Tensor:
    """It waits for the device where there is no copy, and then keeps one."""
    if (copy := host_copy(tensor)) is None:
        remember(tensor, copy := tensor.detach().cpu())
    return copy
