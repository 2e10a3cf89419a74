"""Moving a batch to the device, and counting its samples and labels."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from lockstep.data.host_copies import STEERING_FIELDS, remember
from lockstep.data.origins import full_tensor, is_as_added
from lockstep.errors import ConfigError
from lockstep.pytree import children, rebuild

IGNORED_LABEL = -100


def to_device(node: Any, device: torch.device) -> Any:
    if isinstance(node, torch.Tensor):
        # Only a copy towards the GPU is safe to use without waiting for it.
        return node.to(device, non_blocking=device.type == "cuda")
    if callable(getattr(type(node), "to_device", None)) and not hasattr(node, "__array_namespace__"):
        moved = node.to_device(device)
        return node if moved is None else moved
    members = None if isinstance(node, PackedSequence) else children(node)
    if members is not None:
        moved = {key: to_device(member, device) for key, member in members.items()}
        for key in members.keys() & STEERING_FIELDS:
            remember(moved[key], members[key])
        return rebuild(node, moved)
    return node.to(device) if callable(getattr(type(node), "to", None)) else node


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
            predicted = tokens if name == "shift_labels" else tokens[..., 1:]
            return int((predicted != (0 if name == "attention_mask" else IGNORED_LABEL)).sum())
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
    labels = labels_of(batch)
    if labels is None:
        raise ConfigError(
            f"count_labels found no 'labels' in a batch of type {type(batch).__name__}. Pass a weight of your "
            "own, such as `lambda batch: (batch[1] != -100).sum()`."
        )
    return int((torch.as_tensor(labels) != IGNORED_LABEL).sum())


def labels_of(batch: Any) -> Any:
    return batch.get("labels") if isinstance(batch, Mapping) else getattr(batch, "labels", None)
