"""What snapshots cost and save: the stall, the memory, the work lost to a fault, and the goodput that follows.

Two `torchrun` agents on this machine stand for two machines. Each has one FSDP rank and shared memory of its own, and
the copy to the peer goes over loopback. The state is that of fp32 layers under AdamW. A worker is killed, then one
with only a checkpoint to go on from, and last an agent with its memory. It needs about 9 times `--size` of memory.
"""

import contextlib
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import psutil
import torch
import typer

import lockstep
from benchmarks.common.memory import empty_page_cache
from benchmarks.common.options import Json, Rounds
from benchmarks.common.peers import BareCopy
from benchmarks.common.processes import free_port
from benchmarks.common.reports import print_table, ratios, write_json
from benchmarks.common.timing import timed
from benchmarks.common.workloads import LinearLayers

FAULT_SECONDS = 3600


def note(folder: Path, strategy: Any, event: str, **facts: Any) -> None:
    if strategy.is_coordinator():
        with (folder / "events").open("a") as file:
            print(json.dumps({"event": event, "time": time.time(), **facts}), file=file)


def train(folder: Path, workload: LinearLayers, rows: int, rounds: int) -> None:
    """Measures on its first start. Then it trains until it is killed."""
    began = psutil.Process().create_time()
    strategy = lockstep.create_strategy("fsdp", timeout=120)
    model, optimizer = strategy.prepare(workload.build_model(), workload.build_optimizer)
    handle = strategy.create_checkpoint_handle(model, optimizer=optimizer)
    checkpoints = lockstep.CheckpointManager(handle, folder / "run", keep=1)
    ready, step = time.time(), checkpoints.resume()
    note(folder, strategy, "resumed", step=step, began=began, ready=ready, size=strategy.size())

    def update() -> None:
        nonlocal step
        inputs = torch.randn(rows // strategy.size(), workload.width, device=strategy.device)
        strategy.backward(model(inputs).square().mean(), model)
        strategy.step(optimizer)
        strategy.zero_grad(optimizer)
        step += 1

    def slowest(action: Any) -> float:
        return max(strategy.allgather_object(timed(action)))

    if not step:
        update()
        bare_copy = BareCopy(workload, strategy.device)
        times: dict[str, list[float]] = {}
        # The first round allocates, and is left out.
        for _ in range(rounds + 1):
            for name, action in [
                ("update", update),
                ("bare copy", bare_copy),
                ("snapshot stall", lambda: checkpoints.snapshot(step)),
                ("update beside a snapshot", update),
                ("rest of a snapshot", checkpoints.wait),
                ("snapshot until whole", lambda: (checkpoints.snapshot(step), checkpoints.wait())),
                ("save stall", lambda: checkpoints.save(step)),
                ("update beside a save", update),
                ("rest of a save", checkpoints.wait),
            ]:
                times.setdefault(name, []).append(slowest(action))
        files = Path(os.environ["LOCKSTEP_SNAPSHOT_DIR"]).rglob("*")
        shards = sum(file.stat().st_size for file in files) * strategy.size() / workload.state_bytes
        times = {name: each[1:] for name, each in times.items()}
        note(folder, strategy, "measured", shards=shards, times=times)
        del bare_copy
    while True:
        update()
        checkpoints.snapshot(step)
        note(folder, strategy, "trained", step=step)


class Job:
    def __init__(self, folder: Path, memory: Path, arguments: list[str]) -> None:
        self.folder, self.memory, self._arguments = folder, memory, arguments
        (folder / "events").touch()
        self._port = free_port()

    @contextlib.contextmanager
    def agent(self, number: int) -> Iterator[psutil.Popen]:
        meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{self._port}", "--local-addr=127.0.0.1"]
        meeting += [f"--rdzv-conf=is_host={int(number == 0)}", "--nnodes=1:2", "--max-restarts=9"]
        variables = {"LOCKSTEP_SNAPSHOT_DIR": str(self.memory / str(number)), "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, "-m", "torch.distributed.run", *meeting, "-m", "benchmarks", "snapshots"]
        with (self.folder / "log").open("a") as log:
            environment = os.environ | variables | {"OMP_NUM_THREADS": "1"}
            process = psutil.Popen(
                [*command, *self._arguments], env=environment, stdout=log, stderr=subprocess.STDOUT
            )
        try:
            yield process
        finally:
            kill(process, with_parent=True)

    def events(self, name: str, after: float = 0) -> list[dict[str, Any]]:
        events = map(json.loads, (self.folder / "events").read_text().splitlines())
        return [each for each in events if each["event"] == name and each["time"] > after]

    def wait_for(self, name: str, after: float = 0, count: int = 1) -> dict[str, Any]:
        deadline = time.time() + 900
        while len(found := self.events(name, after)) < count:
            if time.time() > deadline:
                sys.exit((self.folder / "log").read_text())
            time.sleep(0.02)
        return found[count - 1]

    def recover(self, fault: Any) -> dict[str, float]:
        """The fault comes just after a snapshot's call has returned, which is the worst moment."""
        last = self.wait_for("trained", time.time(), 2)
        fault()
        struck = time.time()
        resumed = self.wait_for("resumed", struck)
        return {
            "detect": resumed["began"] - struck,
            "restart": resumed["ready"] - resumed["began"],
            "load": resumed["time"] - resumed["ready"],
            "updates lost": last["step"] - resumed["step"],
            "ranks": resumed["size"],
        }


def kill(agent: psutil.Popen, with_parent: bool = False) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [agent] * with_parent + agent.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def goodput(update: float, cost: float, every: int, lag: float, recovery: dict[str, float]) -> float:
    """The share of an hour with one fault that goes into updates that are kept.

    Keeping the state every `every` updates costs `cost` seconds, and it is safe `lag` seconds later.
    """
    period = every * update + cost
    lost = period / 2 + lag + sum(recovery[key] for key in ("detect", "restart", "load"))
    return (1 - lost / FAULT_SECONDS) * every * update / period


def summarize(
    measured: dict[str, Any], faults: dict[str, dict[str, float]], interval: float
) -> dict[str, float]:
    times = measured["times"]
    median = {name: statistics.median(each) for name, each in times.items()}
    update = median["update"]

    def cost(kind: str) -> float:
        return median[f"{kind} stall"] + max(0, median[f"update beside a {kind}"] - update)

    save_lag = median["update beside a save"] + median["rest of a save"]
    figures = {f"{name}, s": value for name, value in median.items()}
    figures |= {
        "stall over a bare copy": statistics.median(ratios(times["snapshot stall"], times["bare copy"])),
        "shards of memory a rank": measured["shards"],
    }
    for fault in ("process", "machine"):
        recovery, every = faults[fault], max(1, round(interval / update))
        lag, saves = median["snapshot until whole"], recovery | {"load": faults["checkpoint"]["load"]}
        figures[f"goodput, lost {fault}, a snapshot at each update"] = goodput(
            update, cost("snapshot"), 1, lag, recovery
        )
        figures[f"goodput, lost {fault}, snapshots at the best interval"] = max(
            goodput(update, cost("snapshot"), n, lag, recovery) for n in range(1, 1000)
        )
        figures[f"goodput, lost {fault}, saves alone every {interval:g} s"] = goodput(
            update, cost("save"), every, save_lag, saves
        )
        figures[f"goodput, lost {fault}, saves alone at the best interval"] = max(
            goodput(update, cost("save"), n, save_lag, saves)
            for n in range(math.ceil(save_lag / update), 10000)
        )
    return figures


def main(
    size: Annotated[float, typer.Option(help="GB of state.")] = 2,
    rows: Annotated[int, typer.Option(min=2, help="In an update, which set how long it takes.")] = 2048,
    rounds: Rounds = 5,
    save_interval: Annotated[float, typer.Option(help="Seconds, for the job without snapshots.")] = 1800,
    json: Json = None,
    worker: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    if worker:
        train(worker, LinearLayers.with_state(size, at_least=1), rows, rounds)
        return
    with contextlib.ExitStack() as stack:
        folder, memory = (
            Path(stack.enter_context(tempfile.TemporaryDirectory(dir=each))).resolve()
            for each in (".", "/dev/shm")
        )
        job = Job(
            folder, memory, [f"--size={size}", f"--rows={rows}", f"--rounds={rounds}", f"--worker={folder}"]
        )
        first, second = (stack.enter_context(job.agent(number)) for number in (0, 1))
        measured = job.wait_for("measured")

        def lose_snapshots() -> None:
            kill(second)
            (folder / "run" / "lockstep-run.json").unlink()
            empty_page_cache(folder / "run")

        def lose_machine() -> None:
            kill(second, with_parent=True)
            shutil.rmtree(memory / "1")

        faults = {"process": job.recover(lambda: kill(second)), "checkpoint": job.recover(lose_snapshots)}
        faults["machine"] = job.recover(lose_machine)
        kill(first, with_parent=True)
    figures = summarize(measured, faults, save_interval)
    print_table(["figure", "measured"], ([name, f"{value:.3f}"] for name, value in figures.items()))
    print_table(["recovery", *faults["process"]], ([name, *each.values()] for name, each in faults.items()))
    write_json(json, {"figures": figures, "faults": faults, "measured": measured})
