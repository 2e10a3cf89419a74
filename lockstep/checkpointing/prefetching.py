"""A live model's full tensors on every rank: all-gathered a block at a time, with the next block under way."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping

import torch

from lockstep.checkpointing.parts.live import LiveModel
from lockstep.internals.torch import plain_prefix
from lockstep.models.blocks import repeated_blocks
from lockstep.ranks.block_gather import BlockGather, exchange_layouts
from lockstep.ranks.communicator import Communicator
from lockstep.shards import Shard


class BlockPrefetcher:
    def __init__(self, comm: Communicator, call: str, model: LiveModel) -> None:
        self._comm, self._call, self._model = comm, call, model
        self._shards, self._is_offloaded = self._find_shards(), model.is_offloaded
        self._gathers: Iterator[BlockGather] = iter(())
        self._current: BlockGather | None = None
        self._next: BlockGather | None = None

    def _find_shards(self) -> dict[str, Shard]:
        shards = self._model.shards()
        # Buffers may differ between ranks, and the coordinator's count.
        for key in self._model.buffer_names:
            data = shards[key].data.reshape(-1)
            shards[key] = dataclasses.replace(
                shards[key], data=data[:0] if self._comm.rank else data, replica=0, replicas=1
            )
        return shards

    def _live_shards(self) -> dict[str, Shard]:
        """The caller may have entered or left `offloaded` between two tensors."""
        if self._is_offloaded != self._model.is_offloaded:
            self._shards, self._is_offloaded = self._find_shards(), self._model.is_offloaded
        return self._shards

    def expect(self, requests: Iterable[Mapping[str, torch.dtype | None]]) -> None:
        """The keys that `fetch` will be asked for, in groups and in order. Collective.

        One that will only be rounded to a type comes with that type.
        """
        model, shards = self._model, self._shards
        found = set(repeated_blocks(model.module))
        prefixes = {plain_prefix(path) for path, module in model.module.named_modules() if module in found}

        def block_of(request: Mapping[str, object]) -> str:
            """Outside the blocks, each layer is one."""
            outer = ["", *itertools.accumulate(f"{name}." for name in next(iter(request)).split(".")[:-1])]
            return next((prefix for prefix in outer if prefix in prefixes), outer[-1])

        # Extra state, which every rank has, is no shard.
        sharded = ({k: v for k, v in each.items() if model.aliases.get(k, k) in shards} for each in requests)
        blocks: list[dict[str, torch.dtype]] = []
        for _, alike in itertools.groupby(filter(None, sharded), block_of):
            block: dict[str, torch.dtype] = {}
            blocks.append(block)
            for name, wanted in itertools.chain.from_iterable(request.items() for request in alike):
                own = shards[key := model.aliases.get(name, name)].data.dtype
                sent = wanted if wanted and wanted.itemsize < own.itemsize else own
                block[key] = sent if block.get(key, sent) == sent else own
        layouts = exchange_layouts(self._comm, shards)
        self._gathers = (
            BlockGather(self._comm, self._call, self._live_shards(), layouts, each) for each in blocks
        )

    def fetch(self, key: str) -> torch.Tensor:
        """A new full tensor on this rank's device. Collective."""
        while self._current is None or key not in self._current.dtypes:
            self._current = self._next or next(self._gathers)
            self._next = next(self._gathers, None)
        return self._current.full(key, self._live_shards()[key])
