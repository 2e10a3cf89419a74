"""The work of one rank in a job of thousands, simulated in one process.

A save is the coordinator's own: planning, writing its tiny shards, and committing all ranks' reports. A load is
the last rank's of a job half as large, up to its first read of data. The peer is the planner of
`torch.distributed.checkpoint`. Each contender runs in a fresh process, which is stopped at a limit on time and memory.
"""

import functools
import multiprocessing
import os
import pickle
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
import psutil
import torch
import torch.distributed as dist
import typer
from torch import nn
from torch.distributed.checkpoint import metadata as dcp_metadata
from torch.distributed.checkpoint import planner as dcp_planner
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.utils.data import DataLoader

import lockstep
from benchmarks.common.options import Tiny, commas
from benchmarks.common.reports import print_table
from lockstep.checkpointing import open_folder
from lockstep.checkpointing.format.manifest import BLOCK_BYTES, MANIFEST, Manifest
from lockstep.checkpointing.format.planning import Item, WriteResult
from lockstep.checkpointing.format.reader import Reader, Request
from lockstep.checkpointing.snapshot import Snapshot
from lockstep.checkpointing.writer import Save
from lockstep.ranks.watchdog import Watchdog
from lockstep.shards import Shard

WIDTH = 4
STATES = [("model", ""), ("optimizer", "/exp_avg"), ("optimizer", "/exp_avg_sq")]
KINDS: Any = {"model": "model", "optimizer": "optimizer"}
SAVE_ID = "5" * 16

# A contender sets up, yields, and then does the work that is measured.
Contender = Callable[..., Iterator[None]]


def tensor_names(parameters: int) -> list[tuple[str, str]]:
    names = [
        f"model.layers.{index // 500}.mlp.experts.{index % 500}.up_proj.weight" for index in range(parameters)
    ]
    return [(part, name + suffix) for part, suffix in STATES for name in names]


def items_of(rank: int, ranks: int, parameters: int) -> list[Item]:
    """As under FSDP, with one row of each tensor on each rank."""
    shard = Shard(shape=(ranks, WIDTH), data=torch.zeros(WIDTH), start=rank * WIDTH, chunk=WIDTH)
    return [Item(part, name, shard.like(torch.zeros(WIDTH))) for part, name in tensor_names(parameters)]


def our_save(ranks: int, parameters: int, path: Path) -> Iterator[None]:
    facts = {"id": SAVE_ID, "step": 0, "created": "", "written_by": "", "seed": 0, "export": None}
    header = Manifest(**facts, world_size=ranks, data_parallel_size=ranks, block_size=BLOCK_BYTES)
    folder = open_folder(path)
    # All other ranks report the same, and their files are links to rank 1's.
    other = Save(folder, Snapshot(header, KINDS, items_of(1, ranks, parameters)), 1)
    other.write()
    for file in list(path.glob("data-*/rank00001*")):
        for rank in range(2, ranks):
            os.link(file, file.with_name(file.name.replace("rank00001", f"rank{rank:05d}")))
    items = items_of(0, ranks, parameters)
    yield
    save = Save(folder, Snapshot(header, KINDS, items), 0)
    save.write()
    sent = [msgspec.msgpack.encode(save.report), *[msgspec.msgpack.encode(other.report)] * (ranks - 1)]
    reports = [msgspec.msgpack.decode(raw, type=WriteResult) for raw in sent]
    folder.replace(MANIFEST, [save.build_manifest(reports)])


def our_load(ranks: int, parameters: int, path: Path) -> Iterator[None]:
    outs = {name: torch.empty(2 * WIDTH) for name in tensor_names(parameters)}
    yield
    reader = Reader.open(open_folder(path))
    reader.check_sizes()
    start = (ranks - 2) * WIDTH
    assert reader.plan(
        Request(reader.part(part).tensors[name], out, start) for (part, name), out in outs.items()
    )


def dcp_save(ranks: int, parameters: int, path: Path) -> Iterator[None]:
    names = [f"{part}.{name}" for part, name in tensor_names(parameters)]
    properties = dcp_metadata.TensorProperties(dtype=torch.float32)
    yield

    def plan_of(rank: int) -> Any:
        """What the coordinator unpickles from one rank."""
        chunk = dcp_metadata.ChunkStorageMetadata(torch.Size([rank, 0]), torch.Size([1, WIDTH]))
        data = dcp_planner.TensorWriteData(chunk, properties, torch.Size([ranks, WIDTH]))
        indexes = (dcp_metadata.MetadataIndex(name, chunk.offsets) for name in names)
        kind = dcp_planner.WriteItemType.SHARD
        return dcp_planner.SavePlan(
            [dcp_planner.WriteItem(index, kind, tensor_data=data) for index in indexes]
        )

    _, metadata = DefaultSavePlanner(flatten_state_dict=False).create_global_plan(
        list(map(plan_of, range(ranks)))
    )
    (path / ".metadata").write_bytes(pickle.dumps(metadata))


def dcp_load(ranks: int, parameters: int, path: Path) -> Iterator[None]:
    wanted = dcp_metadata.ChunkStorageMetadata(torch.Size([ranks - 2, 0]), torch.Size([2, WIDTH]))
    yield
    tensors = pickle.loads((path / ".metadata").read_bytes()).state_dict_metadata
    assert [create_read_items_for_chunk_list(name, tensor, [wanted]) for name, tensor in tensors.items()]


class Copies(lockstep.Communicator):
    """Rank 0 of a job in which every rank sends what this one does."""

    def allgather_object(self, value: Any) -> list[Any]:
        sent = pickle.dumps(value)
        return [pickle.loads(sent) for _ in range(self.size)]

    def broadcast_(self, tensor: torch.Tensor, src: int = 0) -> None:
        pass


def prepare(ranks: int) -> Iterator[None]:
    class Simulated(lockstep.DistributedStrategy):
        def connect(self) -> lockstep.Communicator:
            return Copies(rank=0, size=ranks, local_rank=0, local_size=8, device=torch.device("cpu"))

    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(500)))
    optimizer = torch.optim.SGD(model.parameters())
    yield
    Simulated().prepare(model, optimizer)


def survey(ranks: int) -> Iterator[None]:
    """One rank's, after a failure. The others read its result."""
    store = dist.HashStore()
    for rank in range(ranks):
        store.set(f"position/{rank}", '["in step", 1, false, 0]')
    yield
    Watchdog(store, rank=0, size=ranks, timeout=0.01).explain("step")


def shuffle(samples: int) -> Iterator[None]:
    strategy = lockstep.create_strategy("local", device="cpu", seed=0)
    next(iter(strategy.prepare_loader(DataLoader(range(8), shuffle=True))))
    yield
    next(iter(strategy.prepare_loader(DataLoader(range(samples), shuffle=True))))


def measure(seconds: float, gib: float, contender: Contender, *args: Any) -> tuple[float, float, bool]:
    """Seconds, the rise of resident memory in bytes, and whether it finished within the limits."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def run() -> None:
        steps = contender(*args)
        next(steps)
        sender.send(psutil.Process().memory_info().rss)
        began = time.perf_counter()
        next(steps, None)
        sender.send(time.perf_counter() - began)
        time.sleep(60)

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    sender.close()
    try:
        before, began, rise = receiver.recv(), time.perf_counter(), 0
        while True:
            is_done = receiver.poll(0.005)
            rise = max(rise, psutil.Process(child.pid).memory_info().rss - before)
            if is_done:
                return receiver.recv(), rise, True
            if time.perf_counter() - began > seconds or rise > gib * 2**30:
                return time.perf_counter() - began, rise, False
    finally:
        child.kill()
        child.join()


def cell(seconds: float, rise: float, is_done: bool) -> str:
    return f"{'' if is_done else 'stopped at '}{seconds:.2f} s, {rise / 2**20:.0f} MiB"


def parse_job(job: str) -> tuple[int, int]:
    ranks, parameters = job.split("x")
    return int(ranks), int(parameters)


def main(
    jobs: Annotated[Any, commas("Each as RANKSxPARAMETERS.", parse_job)] = "64x1000,4096x1000,512x50000",
    seconds: Annotated[float, typer.Option(help="The time at which a contender is stopped.")] = 30,
    gib: Annotated[float, typer.Option(help="The memory at which a contender is stopped.")] = 3,
    tiny: Tiny = False,
) -> None:
    torch.set_num_threads(1)
    with lockstep.create_strategy("local", device="cpu") as strategy:
        strategy.prepare(nn.Linear(1, 1), lambda model: torch.optim.SGD(model.parameters()))
    run = functools.partial(measure, seconds, gib)

    def checkpoint_row(job: tuple[int, int]) -> list[str]:
        with tempfile.TemporaryDirectory() as folder:
            args = *job, Path(folder)
            save, their_save, load = (run(contender, *args) for contender in (our_save, dcp_save, our_load))
            their_load = cell(*run(dcp_load, *args)) if their_save[2] else "not reached"
            manifest = f"{Path(folder, MANIFEST).stat().st_size / 2**20:.2f} MiB"
        return ["x".join(map(str, job)), cell(*save), cell(*their_save), cell(*load), their_load, manifest]

    world_sizes, samples = (256, 1024, 4096), 20_000_000
    if tiny:
        jobs, world_sizes, samples = [(8, 20)], (8, 16, 32), 100_000
    headings = ["ranks x parameters", "save", "dcp's", "load", "dcp's", "manifest"]
    print_table(headings, map(checkpoint_row, jobs))
    rows = ([ranks, cell(*run(prepare, ranks)), cell(*run(survey, ranks))] for ranks in world_sizes)
    print_table(["ranks", "prepare, with 1,000 parameters", "the watchdog's survey"], rows)
    print(f"\nA shuffled order of {samples:,}: {run(shuffle, samples)[1] / samples:.1f} bytes a sample.")
