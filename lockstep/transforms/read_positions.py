"""The positions at which a caller will read a model's output, where it has said so."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from lockstep.data.batches import IGNORED_LABEL
from lockstep.data.host_copies import read_on_host
from lockstep.data.slices import next_labels


class Reads(NamedTuple):
    """Told by a call's labels, or by `positions` on the host."""

    labels: Any = None
    shift_labels: Any = None
    positions: torch.Tensor | None = None
    # Whether the caller gets nothing else. With logits in its hands, it may read any position.
    are_all: bool = False

    @classmethod
    def of_call(cls, given: Mapping[str, Any], *, are_all: bool = False) -> "Reads":
        return cls(given.get("labels"), given.get("shift_labels"), are_all=are_all)

    def on_host(self, *, shifts: bool) -> torch.Tensor | None:
        """With `shifts`, each label is predicted from the position before it."""
        labels = self.labels if self.shift_labels is None else self.shift_labels
        if not torch.is_tensor(labels) or labels.ndim != 2:
            return self.positions
        labels = read_on_host(labels)
        return (next_labels(labels) if shifts and self.shift_labels is None else labels) != IGNORED_LABEL


current = contextvars.ContextVar[Reads | None]("reads", default=None)


@contextlib.contextmanager
def reading(reads: Reads) -> Iterator[None]:
    """The outermost caller's word holds."""
    token = current.set(current.get() or reads)
    try:
        yield
    finally:
        current.reset(token)
