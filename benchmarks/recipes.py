"""What Muon, an average and the resume of a stream cost, as ratios within one run.

python benchmarks/recipes.py
"""

import argparse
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
from transformers import LlamaConfig, LlamaForCausalLM

import lockstep
from lockstep.host_memory import give_back_free_pages


def llama(width: int) -> LlamaForCausalLM:
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_hidden_layers": 6}
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=1024, num_attention_heads=8, num_key_value_heads=2, **sizes)
    )


def muon(backend: str) -> tuple[int, int]:
    """The bytes of this rank's Muon state, and the floating-point operations of its step."""
    with lockstep.create_strategy(backend, device="cpu") as strategy:
        model, optimizer = strategy.prepare(
            llama(128), lambda m: torch.optim.Muon([p for p in m.model.layers.parameters() if p.ndim == 2])
        )
        ids = torch.arange(16).view(1, -1)
        strategy.backward(model(ids, labels=ids).loss, model)
        with FlopCounterMode(display=False) as counter:
            strategy.step(optimizer)
        return sum(
            state["momentum_buffer"].nbytes for state in optimizer.state.values()
        ), counter.get_total_flops()


def resident() -> int:
    gc.collect()
    give_back_free_pages()
    return psutil.Process().memory_full_info().uss


def average(backend: str) -> float:
    """The growth of this rank's memory, in fp32 shards of the model."""
    with lockstep.create_strategy(backend, device="cpu") as strategy:
        model = llama(1024)
        shard = 4 * sum(p.numel() for p in model.parameters()) / strategy.size()
        model, _ = strategy.prepare(model, lambda m: torch.optim.SGD(m.parameters()))
        before = resident()
        ema = strategy.create_ema(model, 0.999)
        ema.update()
        return (resident() - before) / shard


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


def resume(workers: int) -> float:
    """The time from `load` to the first batch after a million samples, over that after a thousand."""
    with lockstep.create_strategy("local", device="cpu") as strategy, tempfile.TemporaryDirectory() as folder:
        model = strategy.prepare_eval(torch.nn.Linear(1, 1))

        def job() -> tuple[Any, Any]:
            loader = strategy.prepare_loader(DataLoader(Numbers(), 500, num_workers=workers))
            return loader, strategy.create_checkpoint_handle(model, loader=loader)

        loader, handle = job()
        for count, _ in zip(range(500, 1_000_001, 500), loader, strict=False):
            if count in (1_000, 1_000_000):
                handle.save(f"{folder}/{count}")
        seconds: dict[int, list[float]] = {1_000: [], 1_000_000: []}
        for count in [*seconds] * 25:
            loader, handle = job()
            began = time.perf_counter()
            handle.load(f"{folder}/{count}")
            assert next(iter(loader))[0] == count // max(workers, 1) + 1
            seconds[count].append(time.perf_counter() - began)
        return statistics.median(seconds[1_000_000]) / statistics.median(seconds[1_000])


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    (whole,) = lockstep.launch(muon, 1, "local")
    print(
        "| the busiest of 4 ranks | Muon's state | Muon's work | an average, in shards |\n|---|---|---|---|"
    )
    for backend in ("ddp", "fsdp", "zero2", "zero3"):
        parts = zip(*lockstep.launch(muon, 4, backend), strict=True)
        state, work = (max(part) / total for part, total in zip(parts, whole, strict=True))
        print(f"| `{backend}` | {state:.2f} | {work:.2f} | {max(lockstep.launch(average, 4, backend)):.2f} |")
    for workers in (0, 2):
        ratio = lockstep.launch(resume, 1, workers)[0]
        print(f"With {workers} workers, a resume at sample 1,000,000 takes {ratio:.2f} times that at 1,000.")


if __name__ == "__main__":
    main()
