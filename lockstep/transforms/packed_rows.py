"""A padded batch as one row of its tokens, and the attention that keeps its rows apart."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from lockstep.data.batches import to_device
from lockstep.errors import ConfigError
from lockstep.internals.torch import assert_on_device
from lockstep.transforms import varlen

READS_PADDING = (
    "This loss depends on the model's outputs at padding, which max_tokens skips. Mask those positions in the loss, or "
    "leave max_tokens out."
)
# What the variable-length kernels lack.
EXTRAS = ("dropout", "position_bias", "s_aux", "softcap")
# cuDNN would plan anew for each shape.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class PackedRows:
    """It goes to the attention layers in place of their mask, so that a recomputed block has it too."""

    is_real: torch.Tensor
    # For each token its place in the flat padded batch, and for each such place a token. Padding has a neighbour's.
    places: torch.Tensor
    tokens: torch.Tensor
    lengths: tuple[int, ...]
    bounds: torch.Tensor
    longest: int
    has_gaps: bool
    # The model's own kind of attention, and which variable-length kernels the device has.
    implementation: str
    has_flash: bool
    has_reference: bool
    window: varlen.Window = varlen.CAUSAL
    # Whether the backward pass waits for the device, to raise an ordinary error if the loss has read padding.
    may_wait: bool = False

    @classmethod
    def of(cls, mask: torch.Tensor, device: torch.device, implementation: str) -> "PackedRows":
        """`mask` lies on the host, so that nothing waits for the device."""
        is_real = mask != 0
        lengths = tuple(filter(None, is_real.sum(1).tolist()))
        tensors = {
            "is_real": is_real,
            "places": is_real.flatten().nonzero()[:, 0],
            "tokens": (is_real.flatten().cumsum(0) - 1).clamp(min=0),
            "bounds": torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cpu"),
        }
        runs = is_real[:, 0].sum() + (is_real[:, 1:] > is_real[:, :-1]).sum()
        return cls(
            **to_device(tensors, device),
            lengths=lengths,
            longest=max(lengths),
            has_gaps=int(runs) > len(lengths),
            implementation=implementation,
            has_flash=varlen.flash_is_right(device),
            has_reference=varlen.uses_reference(device),
        )

    def pack(self, padded: torch.Tensor, dim: int = 0) -> torch.Tensor:
        """From rows and positions at `dim` and the next dimension, to one row."""
        return padded.flatten(dim, dim + 1).index_select(dim, self.places).unsqueeze(dim)

    def unpack(self, tokens: torch.Tensor) -> torch.Tensor:
        """From a result for each token to rows and positions. A gradient at padding is an error."""
        return _Unpack.apply(tokens, self).unflatten(0, tuple(self.is_real.shape))


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: torch.Tensor, rows: PackedRows) -> torch.Tensor:
        ctx.rows = rows
        return tokens.index_select(0, rows.tokens)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        rows = ctx.rows
        if len(rows.places) < len(gradient):
            size = torch.linalg.vector_norm(gradient.detach().flatten(1), torch.inf, dim=1)
            # An overflow is left to the step, which skips it.
            is_read = ((size > 0) & size.isfinite() & ~rows.is_real.flatten()).any()
            if not (is_read.is_cpu or rows.may_wait):
                assert_on_device(~is_read, READS_PADDING)
            elif is_read:
                raise ConfigError(READS_PADDING)
        return gradient.index_select(0, rows.places), None


def attend(
    usual: Callable[..., Any], layer: Any, query: Any, key: Any, value: Any, /, *args: Any, **options: Any
) -> Any:
    """A transformers attention function. Without `PackedRows` for a mask, it is the `usual` one."""
    rows = args[0] if args else options.get("attention_mask")
    if not isinstance(rows, PackedRows):
        return usual(layer, query, key, value, *args, **options)
    options.pop("attention_mask", None)
    if rows.implementation.startswith("flash_attention"):
        bounds = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), rows.bounds)
        longest = dict.fromkeys(("max_length_q", "max_length_k"), rows.longest)
        return usual(layer, query, key, value, None, *args[1:], **options | bounds | longest)
    kind = query.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype
    query, key, value = (each[0].transpose(0, 1).to(dtype) for each in (query, key, value))
    # A model's eager function may compute anything.
    is_plain = rows.implementation in ("sdpa", "flex_attention") and not args[1:]
    is_plain &= not any(torch.is_tensor(options.get(name)) or options.get(name) for name in EXTRAS)
    # A window counts the padding in a gap too.
    is_plain &= not (rows.has_gaps and rows.window[0] >= 0)
    scale = options.get("scaling")
    if is_plain and rows.has_flash and varlen.fits_flash(query, value, dtype):
        return varlen.flash_kernel(query, key, value, rows.bounds, rows.longest, rows.window, scale)[
            None
        ], None
    # A loop over the rows would be compiled anew for each list of lengths.
    if is_plain and rows.has_reference and not torch.compiler.is_compiling():
        return varlen.reference_kernel(query, key, value, rows.lengths, rows.window, scale)[None], None
    return _padded(usual, layer, (query, key, value), rows, args[1:], options), None


def _padded(usual: Any, layer: Any, tensors: Any, rows: PackedRows, args: Any, options: Any) -> torch.Tensor:
    """Padded again for the model's own function alone, as for dropout, soft-capping or attention sinks."""
    shape, first = rows.is_real.shape, tensors[0]
    padded = [each.index_select(0, rows.tokens).unflatten(0, shape).transpose(1, 2) for each in tensors]
    # Each query sees itself, so that those at padding give no NaN.
    seen = rows.is_real[:, None, None] | torch.eye(shape[1], dtype=torch.bool, device=first.device)
    mask = seen & varlen.window_mask(shape[1], rows.window, first.device)
    if rows.implementation != "sdpa":
        mask = torch.where(mask, 0.0, torch.finfo(first.dtype).min).to(first.dtype)
    with sdpa_kernel(WITHOUT_CUDNN) if first.is_cuda else contextlib.nullcontext():
        return rows.pack(usual(layer, *padded, mask, *args, **options)[0])
