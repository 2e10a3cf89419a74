"""The collectives of one update at 8, 64 and 1,024 ranks, for Lockstep and the bare engines.

    python benchmarks/collectives.py

One process plays rank 0 of PyTorch's fake process group, which sends nothing.
"""

import dataclasses
import importlib
import logging
import os
import warnings
from typing import Any

import torch
import torch.distributed as dist
from contenders import DeepSpeed, Lockstep, PyTorch
from rich.console import Console
from rich.table import Table
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from workload import PRESETS

import lockstep
from lockstep.config import detect_launcher
from lockstep.ranks.process_group import ProcessGroupCommunicator
from lockstep.strategies.backends import ddp

# Every first dimension divides by 1,024, so that padding doesn't blur the comparison.
WORKLOAD = dataclasses.replace(
    PRESETS["cpu"],
    vocabulary=1024,
    width=1024,
    mlp_width=1024,
    layers=2,
    key_value_heads=8,
    batch_size=1,
    length=4,
)
# A collective is small if it carries at most this many bytes for each rank.
SMALL = 128


class Traffic(TorchDispatchMode):
    """Sees the collectives that reach a process group, those from C++ too."""

    def __init__(self) -> None:
        super().__init__()
        # Each one's name, and the bytes of its largest argument.
        self.calls: list[tuple[str, int]] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.namespace == "c10d":
            sizes = [sum(t.nbytes for t in tree_leaves(arg) if isinstance(t, torch.Tensor)) for arg in args]
            self.calls.append((function.__name__.partition(".")[0].strip("_"), max(sizes)))
        return function(*args, **(kwargs or {}))


class Mirrors(ProcessGroupCommunicator):
    """All other ranks say what this one says."""

    def allgather_object(self, value: Any) -> list[Any]:
        return [value] * self.size


class OnFakeGroup(lockstep.AccelerateStrategy):
    communicator: type[ProcessGroupCommunicator] = Mirrors

    def connect(self) -> lockstep.Communicator:
        size = dist.get_world_size()
        place = dataclasses.replace(detect_launcher(), size=size)
        comm = self.communicator(place, torch.device("cpu"), "gloo", timeout=60)
        comm.group = comm._host_group = dist.group.WORLD
        return comm


def all_reduce_bucket(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP's all-reduce, but with a result, which the fake group's future lacks."""
    dist.all_reduce(bucket.buffer(), group=group)
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def count(backend: str, ranks: int, is_lockstep: bool, frees: bool) -> dict[str, int]:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    windows = [WORKLOAD.window(update, 0, torch.device("cpu")) for update in range(4)]
    if is_lockstep:
        ddp.sum_bucket = all_reduce_bucket
        config = lockstep.load_config(
            backend, device="cpu", gradient_accumulation_steps=WORKLOAD.accumulation
        )
        contender: Any = Lockstep(WORKLOAD, backend, strategy=OnFakeGroup(config=config))
        contender.read_from(windows)
    else:
        os.environ["WORLD_SIZE"] = str(ranks)
        contender = (DeepSpeed if backend.startswith("zero") else PyTorch)(WORKLOAD, backend, frees=frees)
        if backend == "ddp":
            contender.model.register_comm_hook(None, all_reduce_bucket)
    for window in windows[:2]:
        contender.update(window)
    with Traffic() as traffic:
        contender.update(windows[2])
    large = [
        size for name, size in traffic.calls if size > SMALL * (ranks if name.startswith("allgather") else 1)
    ]
    return {"large": len(large), "bytes": sum(large), "small": len(traffic.calls) - len(large)}


def compare(backend: str, ranks: int, bare_frees: bool = False) -> tuple[dict[str, int], dict[str, int]]:
    """Lockstep's counts, and the bare engine's, which with `bare_frees` frees each block after use."""
    ours, bare = (
        lockstep.launch(count, 1, backend, ranks, is_lockstep, bare_frees)[0] for is_lockstep in (True, False)
    )
    return ours, bare


def main() -> None:
    # Once here, and not in every forked process.
    os.environ["DS_ACCELERATOR"] = "cpu"
    importlib.import_module("deepspeed")
    table = Table(
        "backend", "ranks", "large collectives", "their MB", "small collectives", title="Lockstep / bare"
    )
    for backend in ("ddp", "fsdp", "zero1", "zero2", "zero3"):
        for ranks in (8, 64, 1024):
            ours, bare = compare(backend, ranks)
            megabytes = f"{ours['bytes'] / 1e6:.1f} / {bare['bytes'] / 1e6:.1f}"
            large, small = (f"{ours[kind]} / {bare[kind]}" for kind in ("large", "small"))
            table.add_row(backend, str(ranks), large, megabytes, small)
    Console().print(table)


if __name__ == "__main__":
    main()
