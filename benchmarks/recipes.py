"""What Muon, an EMA and the resume of a stream cost, as ratios within one run."""

import gc
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.flop_counter import FlopCounterMode

import lockstep
from benchmarks.common.memory import trim_heap
from benchmarks.common.options import Backends, Rounds, Size, Tiny
from benchmarks.common.processes import busiest_rank, import_libraries
from benchmarks.common.reports import print_table
from benchmarks.common.workloads import LanguageModel

LLAMA = LanguageModel(vocabulary=1024, width=128, layers=6, key_value_heads=2)
# The samples before the earlier of the two resumes, and in a batch.
FEW, BATCH = 1_000, 500


def muon(backend: str) -> dict[str, float]:
    """The bytes of this rank's Muon state, and the floating-point operations of its step."""
    with lockstep.create_strategy(backend, device="cpu") as strategy:
        model, optimizer = strategy.prepare(
            LLAMA.build_model(),
            lambda m: torch.optim.Muon([p for p in m.model.layers.parameters() if p.ndim == 2]),
        )
        strategy.backward(LLAMA.loss(model, LLAMA.window(0, 0)[0]), model)
        with FlopCounterMode(display=False) as counter:
            strategy.step(optimizer)
        held = sum(state["momentum_buffer"].nbytes for state in optimizer.state.values())
        return {"state": held, "work": counter.get_total_flops()}


def private_bytes() -> int:
    gc.collect()
    trim_heap()
    return psutil.Process().memory_full_info().uss


def ema(backend: str, workload: LanguageModel) -> float:
    """The growth of this rank's memory, in fp32 shards of the model."""
    with lockstep.create_strategy(backend, device="cpu") as strategy:
        model = workload.build_model()
        shard = 4 * model.num_parameters() / strategy.size()
        model, _ = strategy.prepare(model, lambda m: torch.optim.SGD(m.parameters()))
        before = private_bytes()
        average = strategy.create_ema(model, 0.999)
        average.update()
        return (private_bytes() - before) / shard


class Numbers(IterableDataset):
    done = 0

    def __iter__(self) -> Iterator[int]:
        while True:
            self.done += 1
            yield self.done

    def state_dict(self) -> dict[str, int]:
        return {"done": self.done}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.done = state["done"]


def resume(workers: int, many: int, rounds: int) -> float:
    """The time from `load` to the first batch after `many` samples, over that after `FEW`."""
    with lockstep.create_strategy("local", device="cpu") as strategy, tempfile.TemporaryDirectory() as folder:
        model = strategy.prepare_eval(torch.nn.Linear(1, 1))

        def job() -> tuple[Any, Any]:
            loader = strategy.prepare_loader(DataLoader(Numbers(), BATCH, num_workers=workers))
            return loader, strategy.create_checkpoint_handle(model, loader=loader)

        seconds: dict[int, list[float]] = {FEW: [], many: []}
        loader, handle = job()
        for count, _ in zip(range(BATCH, many + 1, BATCH), loader, strict=False):
            if count in seconds:
                handle.save(f"{folder}/{count}")
        for count in [*seconds] * rounds:
            loader, handle = job()
            began = time.perf_counter()
            handle.load(f"{folder}/{count}")
            assert next(iter(loader))[0] == count // max(workers, 1) + 1
            seconds[count].append(time.perf_counter() - began)
        return statistics.median(seconds[many]) / statistics.median(seconds[FEW])


def main(
    backends: Backends = "ddp,fsdp,zero2,zero3", ranks: Size = 4, rounds: Rounds = 25, tiny: Tiny = False
) -> None:
    import_libraries()
    averaged, many = (LLAMA, 2 * FEW) if tiny else (LLAMA.replace(width=1024), 1_000_000)
    alone = busiest_rank(muon, 1, "local")

    def row(backend: str) -> list[Any]:
        shares = [value / alone[name] for name, value in busiest_rank(muon, ranks, backend).items()]
        return [backend, *shares, max(lockstep.launch(ema, ranks, backend, averaged))]

    headings = [f"the busiest of {ranks} ranks", "Muon's state", "Muon's work", "an EMA, in shards"]
    print_table(headings, map(row, backends))
    rows = ([workers, lockstep.launch(resume, 1, workers, many, rounds)[0]] for workers in (0, 2))
    print_table(["workers", f"a resume at sample {many:,}, over one at {FEW:,}"], rows)
