"""For models and losses of one's own. Without sequence parallelism, each function is the plain operation."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch.nn import functional as F

from lockstep.data.counts import count_targets
from lockstep.data.origins import full_tensor, is_as_added, mark, origin_of
from lockstep.data.slices import cut, full_batch, next_labels, slice_batch
from lockstep.errors import ConfigError
from lockstep.parallel.sequence import ulysses
from lockstep.parallel.sequence.group import SequenceGroup, current_group
from lockstep.ranks.agreement import batch_checksum

T = TypeVar("T")


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> torch.Tensor:
    """`scaled_dot_product_attention` over the whole sequence, from and to this rank's slice. Collective.

    Args:
        query: (batch, heads, slice, width).
        key: The same, with as many heads or fewer.
        value: Like `key`.
        attn_mask: A mask over the whole sequence.
        dropout_p: As in PyTorch.
        is_causal: As in PyTorch.
        scale: As in PyTorch.

    Raises:
        ConfigError: It is not self-attention, or the mask covers only a slice.

    Examples:
        >>> attention(*torch.ones(3, 1, 4, 5, 8), is_causal=True).shape
        torch.Size([1, 4, 5, 8])
    """
    options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
    if (group := current_group()) is None:
        return _attend(query, key, value, attn_mask, options)
    return _attend_across(group, query, key, value, attn_mask, options)


def split(x: T, dim: int = 1) -> T:
    """This rank's slice of a tensor `x` along `dim`, or of a batch as the loader would cut it. Not collective.

    A slice is not cut again.

    Raises:
        ConfigError: The sequence has fewer positions than the ranks that share it.
    """
    group = current_group()
    return x if group is None else _split(group, x, dim)


def gather(x: torch.Tensor, dim: int = 1) -> torch.Tensor:
    """All-gather the slices `x` along `dim`. Differentiable and collective.

    Raises:
        ConfigError: `x` is already whole.
    """
    group = current_group()
    return x if group is None else _gather(group, x, dim)


def total(x: torch.Tensor) -> torch.Tensor:
    """All-reduce `x` over the ranks that share the sequence. Differentiable and collective.

    Raises:
        ConfigError: `x` is already whole.
        RankMismatchError: Its size differs between ranks.
    """
    group = current_group()
    return x if group is None else _total(group, x)


def cross_entropy(
    logits: torch.Tensor, targets: torch.Tensor, *, label_smoothing: float = 0.0
) -> torch.Tensor:
    """The whole sequence's mean loss. Differentiable and collective.

    Args:
        logits: This rank's slice of them.
        targets: What each position predicts, as from `shift_labels`. Those of -100 are left out.
        label_smoothing: As in PyTorch.

    Raises:
        ConfigError: There is not one target for each position.
    """
    if logits.shape[:-1] != targets.shape:
        raise ConfigError(
            f"Logits of shape {tuple(logits.shape)} need one target for each position, but the targets are "
            f"{tuple(targets.shape)}. Pass slices of both, or cut the whole one with lockstep.sequence.split."
        )
    wide = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    summed = F.cross_entropy(wide, targets.flatten(), reduction="sum", label_smoothing=label_smoothing)
    count, group = count_targets(targets), current_group()
    return summed / count if group is None else _ratio_of_totals(group, summed, count)


def shift_labels(batch: Mapping[str, Any]) -> torch.Tensor:
    """The label that each of this rank's positions predicts, whether or not `batch` was cut. Not collective.

    Raises:
        ConfigError: The labels were changed after the loader cut them.
    """
    shifted = batch.get("shift_labels")
    if shifted is None:
        return next_labels(batch["labels"])
    if is_as_added(shifted) and "labels" in batch:
        full_tensor(batch["labels"], beside=shifted)  # Raises if the labels have changed since.
    return shifted


def position_ids(batch: Mapping[str, Any]) -> torch.Tensor:
    """The positions of the tokens of `batch` in their whole sequences. Not collective.

    Raises:
        ConfigError: Sequences are shared, and this batch is not cut into slices.
    """
    ids, given = batch["input_ids"], batch.get("position_ids")
    if current_group() is not None and not (origin_of(ids) or origin_of(given)):
        raise ConfigError(
            "This batch is not cut into slices. Pass it through lockstep.sequence.split, and pad sequences "
            "that have fewer tokens than sequence_parallel_size."
        )
    return torch.arange(ids.shape[1], device=ids.device).expand_as(ids) if given is None else given


def whole(batch: T) -> T:
    """A `batch`, or one tensor of it, as it was before the loader cut it. Not collective."""
    return full_batch(batch)


def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, options: Any) -> Any:
    is_grouped = key.shape[1] != query.shape[1]
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=is_grouped, **options)


@torch.compiler.disable
def _attend_across(
    group: SequenceGroup, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, options: Any
) -> torch.Tensor:
    if query.ndim != 4 or key.ndim != 4 or key.shape[2] != query.shape[2]:
        raise ConfigError(
            "lockstep.sequence.attention is self-attention on tensors of (batch, heads, slice, width), but "
            f"got a query of {tuple(query.shape)} and a key of {tuple(key.shape)}."
        )
    lengths = group.lengths("lockstep.sequence.attention", query.shape[2])
    if mask is not None and mask.shape[-1] != sum(lengths):
        raise ConfigError(
            f"attn_mask covers {mask.shape[-1]} keys, but the whole sequence has {sum(lengths)}. Build it "
            "from lockstep.sequence.gather(attention_mask)."
        )
    query, key, value = ulysses.to_heads(query, key, value, group, lengths)
    output = _attend(query, key, value, mask if mask is None else ulysses.own_heads(mask, -3, group), options)
    return ulysses.to_slices(output.transpose(1, 2), group, lengths).transpose(1, 2)


@torch.compiler.disable
def _split(group: SequenceGroup, x: Any, dim: int) -> Any:
    if not isinstance(x, torch.Tensor):
        return slice_batch(x, group.rank, group.size)
    if origin_of(x):
        return x
    if x.shape[dim] < group.size:
        raise ConfigError(
            f"A sequence of {x.shape[dim]} can't be split over {group.size} ranks. Pad it to {group.size}."
        )
    piece = cut(x, group.rank, group.size, dim)
    # A mark keeps the whole tensor alive, which activations can't afford.
    return piece if x.is_floating_point() else mark(piece, x)


@torch.compiler.disable
def _gather(group: SequenceGroup, x: torch.Tensor, dim: int) -> torch.Tensor:
    return group.all_gather(x, _sizes_of_slices(group, "lockstep.sequence.gather", x, x.shape[dim]), dim)


@torch.compiler.disable
def _total(group: SequenceGroup, x: torch.Tensor) -> torch.Tensor:
    if len(set(_sizes_of_slices(group, "lockstep.sequence.total", x, x.numel()))) > 1:
        raise group.mismatch("gave tensors of different sizes to total. Sum over the slice's tokens first.")
    return group.all_reduce(x)


@torch.compiler.disable
def _ratio_of_totals(group: SequenceGroup, summed: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    # This is also right for whole sequences, where both totals are N times too large.
    group.comm.roll_call("lockstep.sequence.cross_entropy")
    return group.all_reduce(summed) / group.all_reduce(count)


def _sizes_of_slices(group: SequenceGroup, call: str, x: torch.Tensor, size: int) -> list[int]:
    sizes, contents = group.columns(call, size, batch_checksum(x) if group.last_output_was_full else -1)
    if len(set(contents)) == 1 and contents[0] >= 0:
        raise ConfigError(
            f"{call} would count this tensor {group.size} times: the model was given whole sequences, and so "
            "returned whole outputs. Leave the call out, or if the loader left the batch whole, pad it to at "
            f"least {group.size} tokens."
        )
    return [int(theirs) for theirs in sizes]
