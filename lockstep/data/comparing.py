"""Whether two ranks hold the same thing."""

import math
import zlib
from typing import Any

import numpy as np
import torch

from lockstep.pytree import children, tensors_in

# Kernels that add in no fixed order make equal computations differ by less than this.
ROUNDING = 1e-5


def are_alike(one: Any, other: Any) -> bool:
    """Equal, up to rounding. Objects of unknown types count as equal."""
    if isinstance(one, np.ndarray | np.generic) and isinstance(other, np.ndarray | np.generic):
        return are_alike(one.tolist(), other.tolist())
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        if one.shape != other.shape or one.dtype != other.dtype:
            return False
        if one.is_floating_point():
            return torch.allclose(one, other, rtol=ROUNDING, equal_nan=True)
        return torch.equal(one, other)
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=ROUNDING) or (math.isnan(one) and math.isnan(other))
    mine, theirs = children(one), children(other)
    if mine is not None and theirs is not None:
        return mine.keys() == theirs.keys() and all(are_alike(mine[key], theirs[key]) for key in mine)
    if isinstance(one, int | str | bytes) or isinstance(other, int | str | bytes):
        return bool(one == other)
    return type(one) is type(other)


def checksum(node: Any) -> int:
    """Of the shapes and values of all dense tensors in `node`."""
    value = 0
    for tensor in tensors_in(node):
        if tensor.layout == torch.strided and not tensor.is_nested:
            flat = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
            value = zlib.crc32(repr(tuple(tensor.shape)).encode(), value)
            value = zlib.crc32(flat.view(torch.uint8).numpy().data, value)
    return value
