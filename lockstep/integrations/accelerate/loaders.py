"""Accelerate's loaders run collectives of their own. A rank that saves or samples alone is served before those."""

from collections.abc import Iterator
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher

from lockstep.ranks.requests import RequestServer


def sync_before_collectives(loader: Any, requests: RequestServer) -> None:
    if type(loader) is DataLoaderDispatcher:
        # A loader's own `__class__` is a property, which names the class of the one that it wraps.
        vars(object)["__class__"].__set__(loader, _syncing_dispatcher(requests))
    elif getattr(loader, "rng_types", None) and not isinstance(loader.rng_types, _SyncingRngTypes):
        loader.rng_types = _SyncingRngTypes(loader.rng_types, requests)


def _syncing_dispatcher(requests: RequestServer) -> type:
    class SyncingDispatcher(DataLoaderDispatcher):
        """Each batch is broadcast."""

        def __iter__(self) -> Iterator[Any]:
            requests.sync()
            for batch in super().__iter__():
                yield batch
                requests.sync()

    return SyncingDispatcher


class _SyncingRngTypes(list):
    """An epoch begins with a broadcast of each of these RNGs' state."""

    def __init__(self, kinds: list[Any], requests: RequestServer) -> None:
        super().__init__(kinds)
        self._requests = requests

    def __iter__(self) -> Iterator[Any]:
        self._requests.sync()
        return super().__iter__()

    def __reduce__(self) -> Any:
        return list, (self[:],)
