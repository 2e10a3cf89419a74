"""Lockstep's checkpoints beside the floors and the peers, as ratios within one run.

    python benchmarks/checkpoints.py --sizes 0.5 5 --json checkpoints.json

The state is that of fp32 layers under AdamW. Each contender runs in fresh processes, in interleaved rounds.
A time is the slowest rank's, and the table shows the median round. The 5 GB size needs about 20 GB of memory.
"""

import argparse
import contextlib
import ctypes
import importlib.util
import json
import os
import platform
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lockstep

WIDTH = 2048
# A weight and AdamW's two moments, four bytes each.
LAYER_BYTES = 12 * WIDTH**2
EXPORT_FILE_BYTES = 2**26
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"

Figures = dict[str, float]


def build(layers: int) -> nn.Sequential:
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False)) for _ in range(layers)))


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters())


def loss(model: nn.Module) -> torch.Tensor:
    return model(torch.randn(2, WIDTH, device=DEVICE)).sum()


def join_ranks() -> None:
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo")


def timed(action: Callable[[], object]) -> float:
    if dist.is_initialized():
        dist.barrier()
    start = time.perf_counter()
    action()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def settle(folder: Path) -> None:
    """Put the folder on the disk and out of the page cache. Some peers' saves return with neither done."""
    if dist.is_initialized():
        dist.barrier()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm_up(folder: Path) -> None:
    """Put the folder in the page cache, which a load may have read past."""
    buffer = bytearray(2**22)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            while file.readinto(buffer):
                pass


def save_and_load(folder: Path, save: Callable[[], object], load: Callable[[], object]) -> Figures:
    figures = {"save": timed(save)}
    figures["durable save"] = figures["save"] + timed(lambda: settle(folder))
    figures["cold load"] = timed(load)
    warm_up(folder)
    return figures | {"warm load": timed(load)}


@contextlib.contextmanager
def extra_memory(figures: Figures, name: str) -> Iterator[None]:
    """The rise of this rank's resident memory. Sampling takes time, so nothing is timed inside."""
    # Memory that the allocator has kept would hide a rise.
    ctypes.CDLL(None).malloc_trim(0)
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample() -> None:
        while not done.wait(0.002):
            samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    yield
    done.set()
    sampler.join()
    figures[name] = max(*samples, process.memory_info().rss) - samples[0]


def floors(layers: int, folder: Path) -> Figures:
    """Each rank's share of the bytes: written with fsync on one thread or four, and copied to host memory."""
    join_ranks()
    rank, size = dist.get_rank(), dist.get_world_size()
    state = [torch.randn(WIDTH**2 // size, device=DEVICE) for _ in range(3 * layers)]
    host = [torch.zeros(len(tensor), pin_memory=DEVICE == "cuda") for tensor in state]

    def copy() -> None:
        for target, tensor in zip(host, state, strict=True):
            target.copy_(tensor, non_blocking=True)

    def write_file(index: int, files: int) -> None:
        with (folder / f"{rank}-{index}-of-{files}").open("wb") as file:
            file.writelines(tensor.numpy().data for tensor in host[index::files])
            file.flush()
            os.fsync(file.fileno())

    def write(files: int) -> float:
        with ThreadPoolExecutor(files) as pool:
            return timed(lambda: list(pool.map(write_file, range(files), [files] * files)))

    return {
        "stall": statistics.median(timed(copy) for _ in range(3)),
        "durable save": min(write(1), write(4)),
    }


def ours(layers: int, folder: Path, backend: str) -> Figures:
    with lockstep.create_strategy(backend, device=DEVICE) as strategy:
        model, optimizer = strategy.prepare(build(layers), adamw)
        strategy.backward(loss(model), model)
        strategy.step(optimizer)
        strategy.zero_grad(optimizer)
        handle = strategy.create_checkpoint_handle(model, optimizer=optimizer)
        figures = save_and_load(folder, lambda: handle.save(folder), lambda: handle.load(folder))
        with extra_memory(figures, "export memory"):
            strategy.export(model, folder / "out", max_shard_size=EXPORT_FILE_BYTES)
        with extra_memory(figures, "background memory"):
            handle.save(folder, wait=False)
            handle.wait()
        figures["stall"] = timed(lambda: handle.save(folder, wait=False))
        handle.wait()
    return figures


def torch_dcp(layers: int, folder: Path) -> Figures:
    join_ranks()
    model, mesh = build(layers), init_device_mesh(DEVICE, (dist.get_world_size(),))
    for block in [*model, model]:
        fully_shard(block, mesh=mesh)
    optimizer = adamw(model)
    loss(model).backward()
    optimizer.step()
    optimizer.zero_grad()

    def state() -> dict[str, Any]:
        return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))

    def load() -> None:
        loaded = state()
        dcp.load(loaded, checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )

    figures = save_and_load(folder, lambda: dcp.save(state(), checkpoint_id=folder), load)
    group, saves = dist.new_group(backend="gloo"), []

    def start() -> None:
        saves.append(dcp.async_save(state(), checkpoint_id=folder / str(len(saves)), process_group=group))

    with extra_memory(figures, "background memory"):
        start()
        saves[-1].result()
    figures["stall"] = timed(start)
    saves[-1].result()
    return figures


def accelerate(layers: int, folder: Path) -> Figures:
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=DEVICE == "cpu"), build(layers)
    model, optimizer = accelerator.prepare(model, adamw(model))
    accelerator.backward(loss(model))
    optimizer.step()
    optimizer.zero_grad()
    return save_and_load(
        folder, lambda: accelerator.save_state(folder), lambda: accelerator.load_state(folder)
    )


def fabric(layers: int, folder: Path) -> Figures:
    from lightning.fabric import Fabric

    engine, model, path = Fabric(accelerator=DEVICE, devices=1), build(layers), folder / "state.ckpt"
    model, optimizer = engine.setup(model, adamw(model))
    engine.backward(loss(model))
    optimizer.step()
    optimizer.zero_grad()
    state = {"model": model, "optimizer": optimizer}
    return save_and_load(folder, lambda: engine.save(path, state), lambda: engine.load(path, state))


def deepspeed_zero3(layers: int, folder: Path) -> Figures:
    import deepspeed

    # Its shared-memory transport would be compiled first, and has no part in a checkpoint.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    os.environ["LOCAL_SIZE"] = os.environ["WORLD_SIZE"]
    join_ranks()
    model = build(layers)
    zero = {"stage": 3, "reduce_bucket_size": WIDTH**2}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)
    engine.backward(loss(engine))
    engine.step()
    return save_and_load(
        folder, lambda: engine.save_checkpoint(folder), lambda: engine.load_checkpoint(folder)
    )


# By name: the function, the package that it needs, and whether it shards. Under DDP one rank writes all, so
# the peers that don't shard run in one process, which spares memory and can only flatter their loads.
PEERS = {
    "dcp": (torch_dcp, "torch", True),
    "deepspeed": (deepspeed_zero3, "deepspeed", True),
    "accelerate": (accelerate, "accelerate", False),
    "fabric": (fabric, "lightning", False),
}
TIMES = ["save", "durable save", "cold load", "warm load", "stall"]
# A figure of Lockstep's, the contender that it is divided by, and the most that the ratio should be.
TARGETS = [
    ("durable save", "floor", 1.5),
    ("cold load", "dcp", 1.0),
    ("warm load", "dcp", 1.0),
    ("stall", "floor", 2.0),
]


def measure(gigabytes: float, options: argparse.Namespace) -> dict[str, Any]:
    layers = max(2, round(gigabytes * 1e9 / LAYER_BYTES))
    contenders: dict[str, tuple[Any, ...]] = {"floor": (floors, options.ranks)}
    contenders["lockstep"] = (ours, options.ranks, options.backend)
    contenders |= {name: (PEERS[name][0], options.ranks if PEERS[name][2] else 1) for name in options.peers}
    rounds: dict[str, dict[str, list[float]]] = {name: {} for name in contenders}
    for number in range(options.rounds):
        for name, (function, ranks, *more) in contenders.items():
            print(f"{gigabytes} GB, round {number + 1} of {options.rounds}: {name}", file=sys.stderr)
            with tempfile.TemporaryDirectory(prefix="checkpoint-benchmark-", dir=options.folder) as folder:
                everyone = lockstep.launch(function, ranks, layers, Path(folder), *more)
            os.sync()
            for figure in everyone[0]:
                rounds[name].setdefault(figure, []).append(max(rank[figure] for rank in everyone))
    medians = {
        name: {figure: statistics.median(values) for figure, values in figures.items()}
        for name, figures in rounds.items()
    }
    mine, size = medians["lockstep"], layers * LAYER_BYTES
    ratios = {
        f"{figure} / {other}": {"ratio": mine[figure] / medians[other][figure], "target": f"at most {target}"}
        for figure, other, target in TARGETS
        if other in medians
    }
    for name, ratio in [
        ("background memory / one shard", mine["background memory"] * options.ranks / size),
        ("export memory / one file", mine["export memory"] / min(EXPORT_FILE_BYTES, size / 3)),
    ]:
        ratios[name] = {"ratio": ratio, "target": "about 1"}
    return {"bytes": size, "rounds": rounds, "medians": medians, "ratios": ratios}


def print_tables(result: dict[str, Any]) -> None:
    print(f"\n| {result['bytes'] / 1e9:.1f} GB, seconds (range) | {' | '.join(TIMES)} |")
    print("|---" * (1 + len(TIMES)) + "|")
    for name, figures in result["rounds"].items():
        columns = (figures.get(figure) for figure in TIMES)
        cells = [f"{statistics.median(v):.3f} ({min(v):.2f}-{max(v):.2f})" if v else "" for v in columns]
        print(f"| {name} | {' | '.join(cells)} |")
    print("\n| Lockstep | ratio | target |\n|---|---|---|")
    for name, row in result["ratios"].items():
        print(f"| {name} | {row['ratio']:.2f} | {row['target']} |")


def main() -> None:
    installed = [name for name, (_, package, _) in PEERS.items() if importlib.util.find_spec(package)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sizes", type=float, nargs="+", default=[0.5, 5], help="of the state, in GB")
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--backend", default="fsdp", help="Lockstep's")
    parser.add_argument("--peers", nargs="*", choices=installed, help="by default, all that are installed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--json", type=Path, help="where to write every figure")
    options = parser.parse_args()
    if options.peers is None:
        options.peers = installed
        for name in PEERS.keys() - installed:
            print(f"{name} is not installed, so it is left out.", file=sys.stderr)
    machine = (
        torch.cuda.get_device_name() if DEVICE == "cuda" else f"{os.cpu_count()} {platform.machine()} cores"
    )
    report = {
        "machine": machine,
        "torch": torch.__version__,
        "ranks": options.ranks,
        "backend": options.backend,
    }
    # Ranks are forked from this process, and would each import the optimizers' compiler support anew.
    importlib.import_module("torch._dynamo")
    results = []
    for gigabytes in options.sizes:
        results.append(measure(gigabytes, options))
        print_tables(results[-1])
        if options.json:
            options.json.write_text(json.dumps(report | {"results": results}, indent=2) + "\n")


if __name__ == "__main__":
    main()
