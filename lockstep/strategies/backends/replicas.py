"""Keeping the weights that tensor parallelism leaves whole bit-equal on its ranks.

Each rank computes their gradients by itself, and on a GPU atomics and autotuning make those differ in the last bits.
"""

from collections.abc import Iterator, Sequence

import torch

from lockstep.ranks.communicator import Communicator

# Small gradients are copied into one buffer, whose memory this bounds.
BUCKET_BYTES = 256 * 2**20


def broadcast_gradients(gradients: Sequence[torch.Tensor], comm: Communicator) -> None:
    """Overwrite them with those of the first rank of `comm`. Collective."""
    for bucket in _buckets([gradient for gradient in gradients if gradient.numel()]):
        if len(bucket) == 1:
            comm.broadcast_(bucket[0])
            continue
        flat = torch.cat([gradient.reshape(-1) for gradient in bucket])
        comm.broadcast_(flat)
        if comm.rank:
            for gradient, piece in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
                gradient.copy_(piece.view(gradient.shape))


def _buckets(gradients: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    filling: dict[object, list[torch.Tensor]] = {}
    sizes: dict[object, int] = {}
    for gradient in gradients:
        kind = gradient.device, gradient.dtype
        if kind in filling and sizes[kind] + gradient.nbytes > BUCKET_BYTES:
            yield filling.pop(kind)
            del sizes[kind]
        filling.setdefault(kind, []).append(gradient)
        sizes[kind] = sizes.get(kind, 0) + gradient.nbytes
    yield from filling.values()
