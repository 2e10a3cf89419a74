"""Telling from a user's loader which kind of source it is, and what seeds its order."""

from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lockstep.data.context import DataContext
from lockstep.data.sources import BatchSource, IndexedSource, StreamSource, sampler_chain
from lockstep.errors import ConfigError
from lockstep.rng import derive_seed


def is_already_sharded(loader: DataLoader) -> bool:
    return any(isinstance(sampler, DistributedSampler) for sampler in _samplers(loader))


def choose_source(loader: DataLoader, context: DataContext, sharded: bool | None) -> BatchSource:
    if not isinstance(loader, DataLoader):
        raise ConfigError(
            f"prepare_loader takes a torch DataLoader or a WebLoader, not a {type(loader).__name__}. Call it as "
            "prepare_loader(DataLoader(dataset, batch_size=...)), or pass this rank's own iterable to "
            "accumulate."
        )
    if not loader.in_order and not sharded:
        raise ConfigError(
            "A DataLoader with in_order=False can't be split between ranks. Leave in_order at True."
        )
    # Only the exact class is known to be a shard of one process's order: a subclass keeps its own sharding.
    is_custom_shard = is_already_sharded(loader) and not any(
        type(s) is DistributedSampler for s in _samplers(loader)
    )
    is_stream = (
        isinstance(loader.dataset, IterableDataset) or type(loader).__iter__ is not DataLoader.__iter__
    )
    if sharded or is_custom_shard or (is_stream and is_already_sharded(loader)):
        return StreamSource(loader, context, is_own=True)
    if not is_stream:
        return IndexedSource(loader, context)
    if sharded is None and context.size > 1:
        raise ConfigError(
            "An iterable dataset (or a loader with its own __iter__) on several ranks must say how it is "
            "split. Call prepare_loader(loader, sharded=True) if each rank already reads only its own part, "
            "or sharded=False if every rank reads the same whole stream."
        )
    return StreamSource(loader, context, is_own=False)


def order_seed(loader: DataLoader, seed: int | None) -> int:
    generators = [getattr(sampler, "generator", None) for sampler in _samplers(loader)]
    own = next((generator for generator in generators if isinstance(generator, torch.Generator)), None)
    if own is not None:
        return derive_seed(seed, own.initial_seed())
    return torch.initial_seed() if seed is None else seed


def _samplers(loader: DataLoader) -> list[Any]:
    return [*sampler_chain(loader.sampler), *sampler_chain(loader.batch_sampler)]
