"""Lockstep's checkpoints beside the floors and the peers, as ratios within one run.

The state is that of fp32 layers under AdamW. Each contender runs in fresh processes, in interleaved rounds.
A time is the slowest rank's, and the table shows the median round. The 5 GB size needs about 20 GB of memory.
"""

import functools
import importlib.util
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.distributed as dist
import typer

from benchmarks.common.memory import empty_page_cache, fill_page_cache, resident_rise
from benchmarks.common.options import Json, Rounds, Size, commas
from benchmarks.common.peers import (
    Accelerate,
    BareCopy,
    Contender,
    DeepSpeed,
    Fabric,
    Lockstep,
    PyTorch,
    join_ranks,
)
from benchmarks.common.processes import CPU_RANKS, busiest_rank, import_libraries, silence_libraries
from benchmarks.common.reports import describe_hardware, print_table, with_range, write_json
from benchmarks.common.timing import in_rounds, timed
from benchmarks.common.workloads import LinearLayers

GPUS = torch.cuda.device_count()
EXPORT_FILE_BYTES = 2**26
# By name: the contender, the package that it needs, and whether it shards. Under DDP one rank writes all, so
# the peers that don't shard run in one process, which spares memory and can only flatter their loads.
PEERS = {
    "dcp": (functools.partial(PyTorch, backend="fsdp", frees=True), "torch", True),
    "deepspeed": (functools.partial(DeepSpeed, backend="zero3"), "deepspeed", True),
    "accelerate": (functools.partial(Accelerate, backend="ddp"), "accelerate", False),
    "fabric": (functools.partial(Fabric, backend="auto"), "lightning", False),
}
TIMES = ["save", "durable save", "cold load", "warm load", "stall"]
# A figure of Lockstep's, and the contender that it is divided by.
RATIOS = [("durable save", "floor"), ("cold load", "dcp"), ("warm load", "dcp"), ("stall", "floor")]

Figures = dict[str, float]


def floors(workload: LinearLayers, folder: Path) -> Figures:
    """Each rank's share of the bytes: written with fsync on one thread or four, and copied to host memory."""
    copy = BareCopy(workload, join_ranks(workload))

    def write_file(index: int, files: int) -> None:
        with (folder / f"{dist.get_rank()}-{index}-of-{files}").open("wb") as file:
            file.writelines(tensor.numpy().data for tensor in copy.host[index::files])
            file.flush()
            os.fsync(file.fileno())

    def write(files: int) -> float:
        with ThreadPoolExecutor(files) as pool:
            return timed(lambda: list(pool.map(write_file, range(files), [files] * files)))

    return {
        "stall": statistics.median(timed(copy) for _ in range(3)),
        "durable save": min(write(1), write(4)),
    }


def save_and_load(
    build: Callable[[LinearLayers], Contender], workload: LinearLayers, folder: Path
) -> Figures:
    silence_libraries()
    contender = build(workload)
    contender.update(*contender.windows(1))
    figures = {"save": timed(lambda: contender.save(folder))}
    figures["durable save"] = figures["save"] + timed(lambda: empty_page_cache(folder))
    figures["cold load"] = timed(lambda: contender.load(folder))
    fill_page_cache(folder)
    figures["warm load"] = timed(lambda: contender.load(folder))
    if isinstance(contender, Lockstep):
        with resident_rise(figures, "export memory"):
            contender.strategy.export(contender.model, folder / "out", max_shard_size=EXPORT_FILE_BYTES)
    # The other peers have no save in the background.
    if isinstance(contender, Lockstep | PyTorch):
        with resident_rise(figures, "background memory"):
            contender.start_save(folder)()
        waits = []
        figures["stall"] = timed(lambda: waits.append(contender.start_save(folder)))
        waits[0]()
    return figures


def measure(workload: LinearLayers, builders: dict[str, Any], ranks: int, rounds: int, disk: Path) -> Any:
    contenders = {"floor": floors} | {
        name: functools.partial(save_and_load, b) for name, b in builders.items()
    }
    runs: dict[str, dict[str, list[float]]] = {name: {} for name in contenders}
    for _, name in in_rounds(contenders, rounds):
        size = 1 if name in PEERS and not PEERS[name][2] else ranks
        with tempfile.TemporaryDirectory(prefix="checkpoint-benchmark-", dir=disk) as folder:
            for figure, value in busiest_rank(contenders[name], size, workload, Path(folder)).items():
                runs[name].setdefault(figure, []).append(value)
        os.sync()
    medians = {
        name: {key: statistics.median(each) for key, each in own.items()} for name, own in runs.items()
    }
    mine, size = medians["lockstep"], workload.state_bytes
    ratios = {
        f"{key} / {other}": mine[key] / medians[other][key] for key, other in RATIOS if other in medians
    }
    ratios["background memory / one shard"] = mine["background memory"] * ranks / size
    ratios["export memory / one file"] = mine["export memory"] / min(EXPORT_FILE_BYTES, size / 3)
    rows = (
        [name, *(own.get(key) and with_range(own[key], 3) for key in TIMES)] for name, own in runs.items()
    )
    print_table([f"{size / 1e9:.1f} GB, seconds", *TIMES], rows)
    print_table(["Lockstep", "ratio"], ratios.items())
    return {"bytes": size, "rounds": runs, "medians": medians, "ratios": ratios}


def main(
    sizes: Annotated[Any, commas("Of the state, in GB.", float)] = "0.5,5",
    ranks: Size = GPUS or CPU_RANKS,
    backend: Annotated[str, typer.Option(help="Lockstep's.")] = "fsdp",
    peers: Annotated[Any, commas("Those that are installed run.", choices=PEERS)] = tuple(PEERS),
    rounds: Rounds = 3,
    folder: Annotated[Path, typer.Option(exists=True, help="On the disk to measure.")] = Path(),
    json: Json = None,
) -> None:
    builders = {"lockstep": functools.partial(Lockstep, backend=backend)}
    for name in peers:
        if importlib.util.find_spec(PEERS[name][1]):
            builders[name] = PEERS[name][0]
        else:
            print(f"{name} is not installed, so it is left out.", file=sys.stderr)
    device = "cuda" if GPUS else "cpu"
    import_libraries(device)
    record = {"machine": describe_hardware(device), "torch": torch.__version__}
    record |= {"ranks": ranks, "backend": backend, "results": []}
    for gigabytes in sizes:
        workload = LinearLayers.with_state(gigabytes, at_least=2, device=device)
        record["results"].append(measure(workload, builders, ranks, rounds, folder))
        write_json(json, record)
