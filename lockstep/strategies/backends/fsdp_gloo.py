"""FSDP's collectives on CPU ranks, in place.

Gloo's all-gather and reduce-scatter each copy the whole buffer, as does `chunk_cat` on a CPU, three times. Faulting in
the pages of a large copy takes longer than the collective.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from lockstep.host_memory import use_huge_pages
from lockstep.models.parameters import ParamInfo
from lockstep.strategies.backends.base import ModelPlan

# The C allocator reuses the pages of smaller buffers, so their copies are cheap.
LARGE_BYTES = 2**25


def serves(plan: ModelPlan, params: Sequence[ParamInfo]) -> bool:
    is_large = sum(info.numel * info.master_dtype.itemsize for info in params) >= LARGE_BYTES
    return is_large and plan.comm.device.type == "cpu" and dist.get_backend(plan.mesh.shard.group) == "gloo"


class _Collective:
    """Implements FSDP's `Comm`. It always finishes before it returns."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        buffer = torch.empty(*size, dtype=dtype, device=device)
        use_huge_pages(buffer)
        return buffer


class AllGather(_Collective):
    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool = False
    ) -> None:
        # FSDP's input is this rank's part of the output.
        for rank, part in enumerate(output_tensor.view(torch.uint8).chunk(group.size())):
            dist.broadcast(part, group=group, group_src=rank)


class ReduceScatter(_Collective):
    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: Any,
        op: Any,
        async_op: bool = False,
    ) -> None:
        assert op == dist.ReduceOp.SUM
        reduce_scatter_pairwise(output_tensor, input_tensor.chunk(group.size()), group)


def reduce_scatter_pairwise(output: torch.Tensor, parts: Sequence[torch.Tensor], group: Any) -> None:
    """Gloo's own is an all-reduce, which sends twice as much. This rank's member of `parts` is overwritten."""
    rank, size = group.rank(), group.size()
    for distance in range(1, size):
        receiver = (rank + distance) % size
        transfers: list[Any] = []
        if len(output):
            transfers.append(dist.irecv(output, group=group, group_src=(rank - distance) % size))
        if len(parts[receiver]):
            transfers.append(dist.isend(parts[receiver], group=group, group_dst=receiver))
        for transfer in transfers:
            transfer.wait()
        if distance < size - 1:
            parts[rank].add_(output)
    if size > 1:
        output.add_(parts[rank])
    else:
        output.copy_(parts[rank])


def copy_in(gradients: list[torch.Tensor], buffer: torch.Tensor, ranks: int) -> None:
    """Lay out each rank's rows of all `gradients` together, padded with zeros, as `chunk_cat` does."""
    lengths = [math.ceil(len(each) / ranks) * math.prod(each.shape[1:]) for each in gradients]
    for gradient, place in zip(gradients, buffer.view(ranks, -1).split(lengths, 1), strict=True):
        flat, length = gradient.reshape(-1), place.shape[1]
        full, rest = divmod(len(flat), length)
        place[:full] = flat[: full * length].view(full, length)
        if full < ranks:
            place[full, :rest], place[full, rest:], place[full + 1 :] = flat[full * length :], 0, 0
