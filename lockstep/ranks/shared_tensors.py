"""Full tensors in host memory that the ranks of one machine share, so that a rank pays only for what it reads."""

import contextlib
import itertools
import math
import mmap
import os
import tempfile
import uuid
from collections.abc import Sequence
from typing import BinaryIO

import torch

from lockstep.ranks.communicator import Communicator
from lockstep.shards import Shard
from lockstep.transfers import ALIGNMENT, as_bytes


def gather_to_host(comm: Communicator, shards: Sequence[Shard], readers: Sequence[int]) -> list[torch.Tensor]:
    """The full tensors on the CPU of the ranks `readers`. A write to one is that rank's alone. Collective."""
    if len(readers) == 1:
        gathered = [comm.gather_full(shard, dst=readers[0]) for shard in shards]
        return [tensor for tensor in gathered if tensor is not None]
    sizes = [math.prod(shard.shape) * shard.data.itemsize for shard in shards]
    *offsets, total = itertools.accumulate((-(-size // ALIGNMENT) * ALIGNMENT for size in sizes), initial=0)
    name = f"lockstep-{uuid.uuid4().hex}"
    with contextlib.ExitStack() as files:
        own = files.enter_context(_unnamed_file(name))
        own.truncate(max(total, 1))
        offers = comm.allgather_object((comm.local_rank, f"/proc/{os.getpid()}/fd/{own.fileno()}", name))
        visible = (
            rank for rank, (local, path, theirs) in enumerate(offers) if not local and _leads_to(path, theirs)
        )
        writer = next(visible, comm.rank)
        file = own if writer == comm.rank else files.enter_context(open(offers[writer][1], "rb"))
        writers = set(comm.allgather_object(writer))
        for shard, offset in zip(shards, offsets, strict=True):
            full = comm.gather_full(shard, dst=writer if len(writers) == 1 else None)
            if full is not None and writer == comm.rank:
                own.seek(offset)
                own.write(as_bytes(full).cpu().numpy().data)
        own.flush()
        comm.roll_call("sharing full tensors")
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return [_tensor_at(pages, offset, shard) for shard, offset in zip(shards, offsets, strict=True)]


def _unnamed_file(name: str) -> BinaryIO:
    """It goes with its last user. Only Linux has one in memory, which other processes can open through /proc."""
    return open(os.memfd_create(name), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def _leads_to(path: str, name: str) -> bool:
    """False for a process on another machine, or in another container."""
    with contextlib.suppress(OSError):
        return name in os.readlink(path)
    return False


def _tensor_at(pages: mmap.mmap, offset: int, shard: Shard) -> torch.Tensor:
    count, dtype = math.prod(shard.shape), shard.data.dtype
    if not count:
        return torch.empty(shard.shape, dtype=dtype, device="cpu")
    return torch.frombuffer(pages, dtype=dtype, count=count, offset=offset).view(shard.shape).data
