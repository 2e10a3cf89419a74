"""Joining the shards of several tensors by one all-gather, which can be under way while the caller works."""

import collections
import math
from collections.abc import Callable, Mapping

import torch

from lockstep.errors import LockstepError
from lockstep.ranks.communicator import Communicator
from lockstep.ranks.shard_layout import ShardLayout, box_between
from lockstep.shards import Shard, box_shape, cut_box
from lockstep.transfers import as_bytes

# An all-gather pads each rank's part to the longest. Where that would add more than this, each rank broadcasts its own.
MOST_PADDING = 1 / 8


def is_everywhere(comm: Communicator, shard: Shard) -> bool:
    return shard.replicas == comm.size or not math.prod(shard.shape)


def exchange_layouts(comm: Communicator, shards: Mapping[str, Shard]) -> dict[str, torch.Tensor]:
    """For each tensor that is sharded, a row for each rank with the layout of what it is to send. Collective."""
    own = {
        key: ShardLayout.of(shard).sent_by_all_replicas()
        for key, shard in shards.items()
        if not is_everywhere(comm, shard)
    }
    if not own:
        return {}
    tables = torch.stack(comm.allgather(torch.tensor(list(own.values()), device="cpu")), 1)
    lengths = tables[..., ShardLayout._fields.index("length")].sum(1).tolist()
    for key, held in zip(own, lengths, strict=True):
        if held != math.prod(shards[key].shape):
            raise LockstepError(
                f"The ranks' shards of {key}, of shape {shards[key].shape}, have {held} elements."
            )
    return dict(zip(own, tables, strict=True))


class BlockGather:
    """Building one starts the collective. `dtypes` names the tensors, each with the type to send it in."""

    def __init__(
        self,
        comm: Communicator,
        call: str,
        shards: Mapping[str, Shard],
        layouts: Mapping[str, torch.Tensor],
        dtypes: Mapping[str, torch.dtype],
    ) -> None:
        self.dtypes = dtypes
        self._comm = comm
        self._layouts = {
            key: [ShardLayout(*row) for row in layouts[key].tolist()] for key in dtypes if key in layouts
        }
        # For each tensor, the bytes from each rank.
        self._pieces: dict[str, tuple[torch.Tensor, ...]] = {}
        self._waits: list[Callable[[], None]] = []
        if self._layouts:
            comm.roll_call(f"{call}, at {next(iter(self._layouts))}")
            self._start(shards)

    def _start(self, shards: Mapping[str, Shard]) -> None:
        comm, device = self._comm, self._comm.bulk_device
        sizes = [
            [layouts[rank].length * self.dtypes[key].itemsize for key, layouts in self._layouts.items()]
            for rank in range(comm.size)
        ]
        lengths = list(map(sum, sizes))
        is_even = comm.size * max(lengths) <= (1 + MOST_PADDING) * sum(lengths)
        room = [max(lengths)] * comm.size if is_even else lengths
        arriving = torch.empty(sum(room), dtype=torch.uint8, device=device)
        rows = arriving.split(room)
        by_rank = [row[: sum(own)].split(own) for row, own in zip(rows, sizes, strict=True)]
        self._pieces = dict(zip(self._layouts, zip(*by_rank, strict=True), strict=True))
        for key, pieces in self._pieces.items():
            shard, own = shards[key], self._layouts[key][comm.rank]
            values = shard.data.detach().reshape(-1)[own.start - shard.start :][: own.length]
            # A conversion on the way to the GPU would run on the host.
            values = values.to(device, non_blocking=True) if values.is_cpu else values
            pieces[comm.rank].copy_(as_bytes(values.to(self.dtypes[key])))
        if is_even:
            self._waits = [comm.start_allgather(arriving, rows[comm.rank])]
        else:
            self._waits = [comm.start_broadcast(row, rank) for rank, row in enumerate(rows) if len(row)]

    def full(self, key: str, shard: Shard) -> torch.Tensor:
        """A new tensor on this rank's device, of which this rank has `shard`."""
        dtype, device = self.dtypes[key], self._comm.device
        if key not in self._pieces:
            data = shard.data.detach()
            return data.to(device).to(dtype, copy=data.device == device).reshape(shard.shape)
        while self._waits:
            self._waits.pop()()
        by_box = collections.defaultdict(list)
        for layout, piece in sorted(
            zip(self._layouts[key], self._pieces[key], strict=True), key=lambda pair: pair[0]
        ):
            if layout.length:
                by_box[layout.first, layout.last].append(piece)
        if len(by_box) == 1:
            (pieces,) = by_box.values()
            return torch.cat(pieces).view(dtype).view(shard.shape).to(device)
        full = torch.empty(shard.shape, dtype=dtype, device=device)
        for corners, pieces in by_box.items():
            box = box_between(shard.shape, *corners)
            cut_box(full, box).copy_(torch.cat(pieces).view(dtype).view(box_shape(shard.shape, box)))
        return full
