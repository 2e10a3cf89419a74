"""Counting a batch's samples and labels: the weights for `accumulate`, and guesses at a loss's divisor."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

from lockstep.data.batches import IGNORED_LABEL
from lockstep.data.origins import full_tensor, is_as_added
from lockstep.data.slices import full_batch
from lockstep.errors import ConfigError
from lockstep.pytree import children, tensors_in


def count_targets(labels: Any, *, shifts: bool = False, ignore_index: int = IGNORED_LABEL) -> Any:
    """The divisor of a mean cross-entropy on these `labels`, as a scalar of their kind and device.

    `shifts` is for a causal model, which has no prediction for the first label of a row.
    """
    return ((labels[..., 1:] if shifts else labels) != ignore_index).sum()


def count_samples(batch: Any) -> int:
    """The rows of a batch's first array, or else the length of its first list. Not collective.

    As the weight for `accumulate`, it makes each batch count for its samples, whatever its loss is averaged over.

    Args:
        batch: An array, or any nesting of arrays and lists.

    Raises:
        ConfigError: The batch has neither.

    Examples:
        >>> count_samples({"labels": torch.tensor([[5, 6, 7, -100]])})
        1
    """
    count = _rows(batch)
    if count is None:
        count = _listed(batch)
    if count is None:
        raise ConfigError(
            f"Can't tell how many samples a batch of type {type(batch).__name__} holds. "
            "Pass accumulate(..., weight=fn), where fn(batch) returns the number."
        )
    return count


def guess_samples(batch: Any) -> int:
    """A batch of an unknown kind counts as one."""
    with contextlib.suppress(ConfigError):
        return count_samples(batch)
    return 1


def _rows(node: Any) -> int | None:
    if isinstance(node, PackedSequence):
        return int(node.batch_sizes[0])
    if len(getattr(node, "shape", ())):
        return int(node.shape[0])
    counts = (_rows(member) for member in (children(node) or {}).values())
    return next((count for count in counts if count is not None), None)


def _listed(node: Any) -> int | None:
    if isinstance(node, list | tuple):
        return len(node)
    if isinstance(node, int | float | str | torch.Tensor):
        return 1
    counts = [_listed(member) for member in (children(node) or {}).values()]
    return max((count for count in counts if count is not None), default=None)


def count_tokens(batch: Any) -> int:
    """The tokens that a causal language model's mean loss is taken over: the weight for `accumulate`.

    These are the `labels` after the first position that are not -100, or all such `shift_labels`. A batch
    without labels counts its unmasked `input_ids` after the first. Under sequence parallelism a slice counts as
    its whole sequence, which is what the loss covers. Not collective.

    Args:
        batch: A mapping or a record with those fields, or a bare tensor of ids.

    Raises:
        ConfigError: The batch has none of them.

    Examples:
        >>> count_tokens({"labels": torch.tensor([[5, 6, 7, -100]])})
        2
    """
    fields = {"labels": batch} if isinstance(batch, torch.Tensor) else children(batch) or {}
    if hasattr(batch, "_asdict"):
        fields = batch._asdict()
    for name in ("shift_labels", "labels", "attention_mask", "input_ids"):
        if fields.get(name) is not None and not ("labels" in fields and is_as_added(fields[name])):
            tokens = full_tensor(torch.as_tensor(fields[name]), beside=fields.get("input_ids"))
            ignored = 0 if name == "attention_mask" else IGNORED_LABEL
            return int(count_targets(tokens, shifts=name != "shift_labels", ignore_index=ignored))
    raise ConfigError(
        f"count_tokens found no 'labels' or 'input_ids' in a batch of type {type(batch).__name__}. Pass a "
        "weight of your own, such as `lambda batch: (batch[1] != -100).sum()`."
    )


def count_labels(batch: Any) -> int:
    """The `labels` that are not -100: the weight for a model that doesn't shift them, as T5 or BERT. Not collective.

    Args:
        batch: A mapping or a record with that field.

    Raises:
        ConfigError: The batch has none.

    Examples:
        >>> count_labels({"labels": torch.tensor([[5, 6, 7, -100]])})
        3
    """
    labels = _labels_of(batch)
    if labels is None:
        raise ConfigError(
            f"count_labels found no 'labels' in a batch of type {type(batch).__name__}. Pass a weight of your "
            "own, such as `lambda batch: (batch[1] != -100).sum()`."
        )
    return int(count_targets(torch.as_tensor(labels)))


def _labels_of(batch: Any) -> Any:
    return batch.get("labels") if isinstance(batch, Mapping) else getattr(batch, "labels", None)


class Counts(NamedTuple):
    samples: float
    # As `count_tokens` and `count_labels` would give, or 0 without integer labels on the host.
    tokens: float = 0.0
    labels: float = 0.0
    # Entries of -100 in any integer field, and all negative ones, which may be another `ignore_index`.
    ignored: float = 0.0
    negative: float = 0.0


def count_batch(batch: Any, samples: float) -> Counts:
    """It looks only at host memory, so that it never waits for the device."""
    signed = [each for each in tensors_in(batch) if _are_classes(each) and each.numel() and each.min() < 0]
    ignored = sum(int((each == IGNORED_LABEL).sum()) for each in signed)
    negative = sum(int((each < 0).sum()) for each in signed)
    labels = _labels_of(batch)
    if not _are_classes(labels):
        return Counts(samples, ignored=ignored, negative=negative)
    tokens = count_targets(torch.atleast_1d(labels), shifts=True)
    return Counts(samples, int(tokens), int(count_targets(labels)), ignored, negative)


def _are_classes(value: object) -> bool:
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested
    return is_dense and value.is_cpu and value.dtype == torch.int64  # type: ignore[attr-defined]


@dataclasses.dataclass(kw_only=True, eq=False)
class Estimate:
    """For a micro-batch whose weight is left to its loss."""

    host_batch: Any
    samples: float
    # Over all ranks: of its window, or the samples of its round of a plain loop.
    total: Counts
    # Set where `samples` holds a weight that the user gave, which only a transformers model's own loss overrules.
    is_given: bool = False
    ends_epoch: bool = False

    @functools.cached_property
    def own(self) -> Counts:
        return count_batch(full_batch(self.host_batch), self.samples)
