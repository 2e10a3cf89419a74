"""Data that can only be read in order. It resumes from its own state where it has one, and else is read again."""

import copy
import dataclasses
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from lockstep.data.iterators import Peekable
from lockstep.errors import warn
from lockstep.internals.datasets import has_shuffle_buffer
from lockstep.patches import patched
from lockstep.pytree import children
from lockstep.rng import ForkedRng

# Of each array and text in a batch, the elements that go into its checksum.
FINGERPRINT_SIZE = 64


def is_stateful(target: object) -> bool:
    return all(callable(getattr(target, name, None)) for name in ("state_dict", "load_state_dict"))


def owner_of_state(loader: DataLoader) -> tuple[DataLoader, Any]:
    """The loader to read from, and the object whose state dict is its position, or None."""
    if has_shuffle_buffer(loader.dataset):
        return loader, None
    if is_stateful(loader):
        return loader, loader
    is_plain = type(loader).__iter__ is DataLoader.__iter__
    if not (is_plain and isinstance(loader.dataset, IterableDataset) and is_stateful(loader.dataset)):
        return loader, None
    if not loader.num_workers:
        return loader, loader.dataset
    # Each worker has its own copy of the dataset, and runs ahead of the batches that it has delivered.
    from torchdata.stateful_dataloader import StatefulDataLoader

    names = "batch_size num_workers collate_fn pin_memory drop_last timeout worker_init_fn multiprocessing_context"
    names += " generator prefetch_factor persistent_workers in_order"
    stateful = StatefulDataLoader(loader.dataset, **{name: getattr(loader, name) for name in names.split()})
    return stateful, stateful


@dataclasses.dataclass
class StreamState:
    """Where one rank is in a stream, between two windows."""

    # Of all batches so far in this epoch, and of the next one. That is None at the end.
    checksum: int
    next_checksum: int | None
    # What the stream returned from `state_dict`, if it has one, and what that belongs with.
    own: Any
    rng: Any
    workers: int
    # False in a checkpoint whose run may itself have gone on in another order, with a warning.
    is_exact: bool = False


class Stream(Peekable):
    """An iterator over one epoch, which knows its state as of the last batch that was taken."""

    def __init__(self, loader: DataLoader, state_owner: Any, seed: int, saved: StreamState | None) -> None:
        self._state_owner, self._workers, self._saved = state_owner, loader.num_workers, saved
        self._rng = ForkedRng(seed)
        self._checksum = 0
        self._own: Any = None
        self._rng_state: Any = None
        self.has_jumped = bool(
            saved and state_owner is not None and saved.own is not None and saved.workers == self._workers
        )
        items: Iterable[Any] = loader
        if saved and self.has_jumped and saved.next_checksum is None:
            # Some streams would start again after their end.
            items, self._state_owner = (), None
        elif saved and self.has_jumped:
            with self._rng.active():
                state_owner.load_state_dict(copy.deepcopy(saved.own))
        super().__init__(items, self._rng)
        if saved and self.has_jumped:
            self._checksum, self._own = saved.checksum, saved.own
            self._rng.state = self._rng_state = saved.rng

    def seek(self, count: int) -> list[Any]:
        """Go to where `count` batches are gone. Returns the last of them, if it had to be read."""
        if self.has_jumped or not count:
            return []
        if self._saved and self._saved.own is not None and self._saved.workers != self._workers:
            warn(
                "The stream's saved state doesn't fit this loader, which has another number of workers. So the "
                "stream is read again from the start of the epoch."
            )
        with patched(self, "_items", map(self._noted, self._items)):
            last = self.skip(count)
        self._note_state()
        return last

    def is_where_saved(self) -> bool:
        """After `seek`: whether the batches so far, and the next one, are those of the run that saved."""
        saved = self._saved
        return not saved or (saved.checksum, saved.next_checksum) == (
            self._checksum,
            self.state().next_checksum,
        )

    def _noted(self, batch: Any) -> Any:
        self._checksum = fingerprint(batch, self._checksum)
        return batch

    def take(self, count: int) -> list[Any]:
        taken = list(map(self._noted, super().take(count)))
        # Now, since `has_more` reads one ahead.
        if taken:
            self._note_state()
        return taken

    def _note_state(self) -> None:
        if self._state_owner is not None:
            self._own, self._rng_state = copy.deepcopy(self._state_owner.state_dict()), self._rng.state

    def state(self) -> StreamState:
        following = fingerprint(self._ahead[0]) if self.has_more() else None
        return StreamState(
            self._checksum, following, self._own, self._rng_state, self._workers, is_exact=True
        )


def fingerprint(node: Any, checksum: int = 0) -> int:
    """A cheap checksum of a batch, which tells it from most others. Checkpoints hold it, so it can't change."""
    if isinstance(node, torch.Tensor) and node.layout == torch.strided and not node.is_nested and node.is_cpu:
        node = node.detach().reshape(-1)
        node = node[:: max(1, len(node) // FINGERPRINT_SIZE)].tolist()
    elif isinstance(node, np.ndarray) and not node.dtype.hasobject:
        node = node.flat[:: max(1, node.size // FINGERPRINT_SIZE)].tolist()
    elif isinstance(node, str | bytes):
        node = node[:FINGERPRINT_SIZE], node[-FINGERPRINT_SIZE:]
    elif not isinstance(node, int | float):
        # WebDataset's path of a shard may differ between runs.
        members = [
            member
            for key, member in (children(node) or {}).items()
            if key not in ("__url__", "__local_path__")
        ]
        for member in members[:FINGERPRINT_SIZE]:
            checksum = fingerprint(member, checksum)
        return checksum
    return zlib.crc32(ascii(node).encode(), checksum)
