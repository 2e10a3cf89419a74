"""Rank 0 of a large job on PyTorch's fake backend, which sends nothing, and a record of what it would send."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lockstep
from benchmarks.common.processes import silence_libraries
from lockstep.config import detect_launcher
from lockstep.ranks.process_group import ProcessGroupCommunicator
from lockstep.strategies.backends import ddp

NOT_COLLECTIVES = ("wait_tensor", "_wrap_tensor_autograd")


def join_fake_group(ranks: int) -> None:
    """It patches Lockstep's communicator for good, so call it in a process of its own."""
    silence_libraries()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    os.environ["WORLD_SIZE"] = str(ranks)
    communicator: Any = ProcessGroupCommunicator
    communicator.new_group = lambda _, ranks=None, **__: dist.new_group(ranks and list(ranks))
    communicator._connect_sockets = lambda *_: None
    ddp.sum_bucket = _all_reduce_bucket


class _FakeGroupStrategy(lockstep.AccelerateStrategy):
    def connect(self) -> lockstep.Communicator:
        place = dataclasses.replace(detect_launcher(), size=dist.get_world_size())
        comm = ProcessGroupCommunicator(place, torch.device("cpu"), "gloo", timeout=60)
        comm.group = comm._host_group = dist.group.WORLD
        return comm


def create_strategy(backend: str, **options: Any) -> lockstep.DistributedStrategy:
    """Like Lockstep's own, on the fake group."""
    return _FakeGroupStrategy(config=lockstep.load_config(backend, **options))


def _all_reduce_bucket(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP's all-reduce, but with a result, which the fake group's future lacks."""
    dist.all_reduce(bucket.buffer(), group=group)
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


class Call(NamedTuple):
    name: str
    ranks: int
    dtype: torch.dtype | None
    # Of its largest argument or result.
    nbytes: int

    @property
    def sent(self) -> int:
        """By the mean rank, as in a ring, where an all-reduce is a reduce-scatter and an all-gather."""
        laps = 2 if self.name.replace("_", "") == "allreduce" else 1
        return math.ceil(laps * self.nbytes * (self.ranks - 1) / self.ranks)


def third_update(contender: Any, windows: list[Any]) -> list[Call]:
    """What reaches a process group once the engine has settled, from C++ too."""
    if isinstance(contender.model, DistributedDataParallel):
        contender.model.register_comm_hook(contender.model.process_group, _all_reduce_bucket)
    return [calls_of(functools.partial(contender.update, window)) for window in windows[:3]][-1]


def calls_of(action: Callable[[], object]) -> list[Call]:
    with _OtherRanks() as others:
        action()
    return others.calls


class _OtherRanks(TorchDispatchMode):
    """Records the calls, and fills in the replies that the fake group leaves undefined.

    Its all-gathers already repeat this rank's part, so all ranks agree in every roll call.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            # It comes back as operations on local tensors, with the collectives among them.
            return NotImplemented
        result = function(*args, **(kwargs or {}))
        name = function.__name__.partition(".")[0]
        if function.namespace not in ("c10d", "_c10d_functional") or name in NOT_COLLECTIVES:
            return result
        tensors = [[t for t in tree_leaves(each) if torch.is_tensor(t)] for each in (*args, result)]
        nbytes = max(sum(tensor.nbytes for tensor in own) for own in tensors)
        dtype = tensors[0][0].dtype if tensors[0] else None
        if (ranks := _group_in(args).size()) > 1:
            self.calls.append(Call(name.strip("_"), ranks, dtype, nbytes))
        if name == "recv_":
            # Gradients are zero. An int32 is the vote of PyTorch's stages on whether they know their shapes.
            args[0][0].detach().fill_(dtype == torch.int32)
        elif function.namespace == "c10d" and "reduce_scatter" in name:
            # Under torch 2.11 the fake group leaves this output as it was allocated.
            for output in tensors[0]:
                output.detach().zero_()
        elif name == "alltoall_base_" and not args[0].is_floating_point():
            # Each rank has as many tokens for this one as this one has for it.
            args[0].copy_(args[1])
        return result


def _group_in(args: Any) -> Any:
    boxed = [each for each in args if isinstance(each, torch.ScriptObject)]
    if boxed:
        return dist.ProcessGroup.unbox(boxed[0])
    return _resolve_process_group(args[-1]) if isinstance(args[-1], str) else args[-1]
