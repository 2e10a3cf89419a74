"""What the host can count in a batch, as guesses at what its loss will be averaged over."""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch

from lockstep.data.batches import IGNORED_LABEL, labels_of
from lockstep.data.slices import full_batch
from lockstep.pytree import tensors_in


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
    labels = labels_of(batch)
    if not _are_classes(labels):
        return Counts(samples, ignored=ignored, negative=negative)
    is_counted = torch.atleast_1d(labels) != IGNORED_LABEL
    return Counts(samples, int(is_counted[..., 1:].sum()), int(is_counted.sum()), ignored, negative)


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
