"""The iterator behind every `DataLoader`, whichever library's loop reads it."""

from collections.abc import Callable

from torch.utils.data.dataloader import _BaseDataLoaderIter

from lockstep import spans
from lockstep.internals.shared_patches import SharedPatches

_patches = SharedPatches()


def time_data_loaders() -> Callable[[], None]:
    """Until the result is called, fetching a batch is in the phase "data"."""

    def apply() -> None:
        fetch = _BaseDataLoaderIter.__next__
        _patches.on_undo(setattr, _BaseDataLoaderIter, "__next__", fetch)
        _BaseDataLoaderIter.__next__ = spans.DATA(fetch)  # type: ignore[method-assign]

    return _patches.acquire(apply)
