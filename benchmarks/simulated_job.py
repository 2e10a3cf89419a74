"""Rank 0 of a large job with several process groups, on PyTorch's fake backend, and a count of what it sends."""

import collections
import math
from typing import Any

import collectives
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lockstep.ranks.process_group import ProcessGroupCommunicator
from lockstep.strategies.backends import ddp

# A collective or message is small if it carries at most so many bytes.
SMALL = 1024
MESSAGES = ("send", "recv_")


def join_fake_group(ranks: int) -> None:
    """It patches Lockstep's communicator for good, so call it in a process of its own."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    communicator: Any = ProcessGroupCommunicator
    communicator.new_group = lambda _, ranks=None, **__: dist.new_group(ranks and list(ranks))
    communicator._connect_sockets = lambda *_: None
    ddp.sum_bucket = collectives.all_reduce_bucket


class OnFakeGroup(collectives.OnFakeGroup):
    communicator = ProcessGroupCommunicator


class OtherRanks(TorchDispatchMode):
    """Counts what reaches a process group, and fills in the replies that the fake one leaves undefined.

    Its all-gathers already repeat this rank's part, so all ranks agree in every roll call.
    """

    def __init__(self) -> None:
        super().__init__()
        self.counts: collections.Counter[str] = collections.Counter()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            # It comes back as operations on local tensors, with the collectives among them.
            return NotImplemented
        result = function(*args, **(kwargs or {}))
        name = function.__name__.partition(".")[0]
        if function.namespace in ("c10d", "_c10d_functional") and name not in (
            "wait_tensor",
            "_wrap_tensor_autograd",
        ):
            self._count(name, args, result)
            self._reply(name, args)
        return result

    def _reply(self, name: str, args: Any) -> None:
        if name == "recv_":
            # Gradients are zero. An int32 is the vote of PyTorch's stages on whether they know their shapes.
            args[0][0].detach().fill_(args[0][0].dtype == torch.int32)
        elif name == "alltoall_base_" and not args[0].is_floating_point():
            # Each rank has as many tokens for this one as this one has for it.
            args[0].copy_(args[1])

    def _count(self, name: str, args: Any, result: Any) -> None:
        size = _group_in(args).size()
        if size == 1:
            return
        tensors = [[t for t in tree_leaves(each) if torch.is_tensor(t)] for each in (*args, result)]
        sizes = [sum(tensor.nbytes for tensor in own) for own in tensors if own]
        if name in MESSAGES:
            kind, sent = "messages" if sizes[0] > SMALL else "headers", sizes[0]
        else:
            is_roll_call = name == "allgather_" and tensors[0][0].dtype == torch.float64
            kind = "roll calls" if is_roll_call else "large" if max(sizes) > SMALL else "small"
            # As in a ring, where an all-reduce is a reduce-scatter and an all-gather.
            laps = 2 if name.replace("_", "") == "allreduce" else 1
            sent = math.ceil(laps * max(sizes) * (size - 1) / size)
        self.counts.update({kind: 1, "bytes" if kind in ("large", "messages") else "small bytes": sent})


def _group_in(args: Any) -> Any:
    boxed = [each for each in args if isinstance(each, torch.ScriptObject)]
    if boxed:
        return dist.ProcessGroup.unbox(boxed[0])
    return _resolve_process_group(args[-1]) if isinstance(args[-1], str) else args[-1]
