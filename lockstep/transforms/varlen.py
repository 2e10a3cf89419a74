"""Attention within each of several rows that lie end to end. Tensors are (tokens, heads, width)."""

import functools
import inspect
import itertools
import math
from collections.abc import Sequence

import torch
from torch.nn import functional as F
from torch.nn.attention.varlen import varlen_attn

from lockstep.errors import warn
from lockstep.models.parameters import HALF_TYPES

# How many keys a query sees to its left and to its right, where -1 is all of them.
Window = tuple[int, int]
CAUSAL, BIDIRECTIONAL = (-1, 0), (-1, -1)

# Before torch 2.12, grouped queries needed no flag.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def flash_kernel(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bounds: torch.Tensor,
    longest: int,
    window: Window,
    scale: float | None,
) -> torch.Tensor:
    """PyTorch's own, for GPUs. `bounds` are the rows' cumulative lengths, on the device."""
    options = {"scale": scale, "window_size": window, **_GROUPED}
    return varlen_attn(query, key, value, bounds, bounds, longest, longest, **options)  # type: ignore[arg-type, return-value]


def reference_kernel(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    lengths: Sequence[int],
    window: Window,
    scale: float | None,
) -> torch.Tensor:
    """A row at a time, which on a CPU costs nothing."""
    outputs = []
    for row in zip(*(each.split(list(lengths)) for each in (query, key, value)), strict=True):
        mask = None if window in (CAUSAL, BIDIRECTIONAL) else window_mask(len(row[0]), window, query.device)
        heads = (each.transpose(0, 1)[None] for each in row)
        output = F.scaled_dot_product_attention(  # type: ignore[misc]
            *heads, attn_mask=mask, is_causal=window == CAUSAL, scale=scale, enable_gqa=True
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def window_mask(length: int, window: Window, device: torch.device) -> torch.Tensor:
    left, right = (length if side < 0 else side for side in window)
    return torch.ones(length, length, dtype=torch.bool, device=device).tril(right).triu(-left)


def uses_reference(device: torch.device) -> bool:
    return device.type == "cpu" or not torch.backends.cuda.is_flash_attention_available()


def fits_flash(query: torch.Tensor, value: torch.Tensor, dtype: torch.dtype) -> bool:
    width = query.shape[-1]
    return dtype in HALF_TYPES and width == value.shape[-1] <= 256 and not width % 8


@functools.cache
def flash_is_right(device: torch.device) -> bool:
    """Whether this device has the kernel, and it agrees with the reference, forward and backward."""
    if uses_reference(device) or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        error = flash_error(device)
    except RuntimeError as failure:
        problem = f"failed ({failure})"
    else:
        if error < 0.05:
            return True
        problem = f"differs from the reference by {error:.0%}"
    warn(f"PyTorch's variable-length attention {problem} on this device, so attention runs on padded rows.")
    return False


def flash_error(device: torch.device) -> float:
    """The largest relative error of its output and gradients."""
    lengths, generator, errors = [5, 1, 150, 36], torch.Generator().manual_seed(0), []
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        seed, *given = (
            torch.randn(sum(lengths), heads, 64, generator=generator, device="cpu").to(device, torch.bfloat16)
            for heads in (4, 4, 2, 2)
        )
        for window in (CAUSAL, BIDIRECTIONAL, (3, 0), (2, 2)):
            narrow = query, key, value = [each.clone().requires_grad_() for each in given]
            found = flash_kernel(query, key, value, bounds, max(lengths), window, 0.2)
            expected = reference_kernel(query.float(), key.float(), value.float(), lengths, window, 0.2)
            results = [
                (each, *torch.autograd.grad(each, narrow, seed.to(each.dtype))) for each in (found, expected)
            ]
            for ours, right in zip(*results, strict=True):
                errors.append((ours.float() - right.float()).norm() / right.float().norm())
    return float(torch.stack(errors).detach().nan_to_num(math.inf).max())
