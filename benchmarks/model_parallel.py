"""Tensor, expert and pipeline parallelism on CPU ranks: memory, and traffic and time beside hand-written layouts.

    python benchmarks/model_parallel.py

- state: live tensor storage of the split weights, their gradients and their optimizer state, on the busiest rank;
- activations: each pipeline stage's peak, with few and with many micro-batches;
- traffic: what rank 0 of a simulated job sends in one update;
- time: updates on two ranks, in which Lockstep and the hand-written layout take turns.
"""

import argparse
import dataclasses
import gc
import logging
import time
import warnings
import weakref
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from collectives import all_reduce_bucket
from contenders import Window
from hand_written_layouts import BY_HAND
from overhead import describe
from sequence_memory import Allocations, storages
from simulated_job import OnFakeGroup, OtherRanks, join_fake_group
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from transformers import MixtralConfig, MixtralForCausalLM
from workload import MAX_GRAD_NORM, PRESETS, Workload

import lockstep
from lockstep.strategies.backends import base

TIMED = dataclasses.replace(
    PRESETS["cpu"],
    vocabulary=8192,
    width=512,
    mlp_width=1408,
    layers=8,
    key_value_heads=4,
    batch_size=1,
    length=256,
    accumulation=4,
)
# Llama 2 7B at a thirty-second of its width, so that the embeddings have their usual share.
WEIGHED = dataclasses.replace(
    TIMED, vocabulary=1000, width=128, mlp_width=344, layers=32, key_value_heads=8, length=4, accumulation=2
)
# Every dimension divides by 1,024, so that padding doesn't blur the comparison.
SIMULATED = dataclasses.replace(
    TIMED, vocabulary=1024, width=1024, mlp_width=1024, key_value_heads=8, length=64
)
SIMULATED_SIZES = {"tensor": 8, "expert": 8, "pipeline": 4}
# Parts of the names of the parameters that each kind splits.
SPLIT = {"tensor": ("_proj", "embed_tokens", "lm_head"), "expert": (".experts.",), "pipeline": ("",)}


class MixtureWorkload(Workload):
    def build_model(self) -> Any:
        """Two of eight experts for each token, in half as many blocks."""
        config = MixtralConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            intermediate_size=self.mlp_width,
            num_hidden_layers=self.layers // 2,
            num_attention_heads=self.heads,
            num_key_value_heads=self.key_value_heads,
            use_cache=False,
        )
        torch.manual_seed(0)
        return MixtralForCausalLM(config)


def adapt(workload: Workload, kind: str, options: argparse.Namespace, **changes: Any) -> Workload:
    if options.tiny:
        changes |= {"vocabulary": 64, "width": 64, "mlp_width": 64, "layers": 4, "length": 8}
    return (MixtureWorkload if kind == "expert" else Workload)(**vars(workload) | changes)


class Split:
    """The usual loop, with one more option."""

    def __init__(
        self,
        workload: Workload,
        backend: str,
        kind: str,
        size: int,
        updates: int,
        *,
        is_simulated: bool = False,
    ) -> None:
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        options: dict[str, Any] = {
            "device": "cpu",
            "mixed_precision": "bf16" if workload.bf16 else "no",
            "gradient_accumulation_steps": workload.accumulation,
            f"{kind}_parallel_size": size,
        }
        self.strategy = strategy = (
            OnFakeGroup(config=lockstep.load_config(backend, **options))
            if is_simulated
            else lockstep.create_strategy(backend, **options)
        )
        self.model, self.optimizer = strategy.prepare(workload.build_model(), workload.build_optimizer)
        readers = range(strategy.data_parallel_size())
        rows = [
            {"input_ids": row, "labels": row}
            for update in range(updates)
            for batches in zip(
                *(workload.window(update, rank, strategy.device) for rank in readers), strict=True
            )
            for batch in batches
            for row in batch["input_ids"]
        ]
        loader = strategy.prepare_loader(DataLoader(rows, workload.batch_size))
        self.windows = strategy.accumulate(loader, lockstep.count_tokens)

    def forward_backward(self, probe: Callable[[], None] = lambda: None) -> None:
        def loss_of(batch: dict[str, torch.Tensor]) -> torch.Tensor:
            probe()
            return self.model(**batch).loss

        self.strategy.forward_backward(next(self.windows), loss_of, self.model)

    def update(
        self, window: Window | None = None, probe: Callable[[], None] = lambda: None
    ) -> tuple[float, float]:
        """It reads the same window from its own loader. `probe` is called between the update's parts."""
        self.forward_backward(probe)
        probe()
        result = self.strategy.step(self.optimizer, max_grad_norm=MAX_GRAD_NORM)
        probe()
        self.strategy.zero_grad(self.optimizer)
        if result.skipped:
            raise RuntimeError("Lockstep skipped an update, which would make it look cheap.")
        return result.loss, result.grad_norm


class LiveStorage(TorchDispatchMode):
    """Every storage that an operation has returned, at its present size: FSDP frees one by resizing it."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.most = 0

    def probe(self) -> None:
        self.most = max(self.most, sum(each.nbytes() for each in self._seen if each.device.type == "cpu"))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        result = function(*args, **(kwargs or {}))
        self._seen.update(storages(result))
        return result


def held(workload: Workload, backend: str, kind: str, size: int) -> int:
    """The most bytes that are alive before a micro-batch, before the step or after it, in the second update."""
    # As for any model that needs splitting, there is no room to keep all-gathered weights through the update.
    with LiveStorage() as live, mock.patch.object(base, "memory_for_each_rank", return_value=1):
        contender = Split(workload, backend, kind, size, 2)
        contender.update()
        gc.collect()
        contender.update(probe=live.probe)
    return live.most


def state(options: argparse.Namespace) -> None:
    print(f"| n times a rank's share (target 1.1) | precision | n | {' | '.join(options.backends)} |")
    print("|---" * (3 + len(options.backends)) + "|")
    for kind in options.kinds:
        for precision in options.precisions:
            workload = adapt(WEIGHED, kind, options, bf16=precision == "bf16")
            with torch.device("meta"):
                sizes = {name: p.numel() for name, p in workload.build_model().named_parameters()}
            split = sum(n for name, n in sizes.items() if any(part in name for part in SPLIT[kind]))
            (alone,) = lockstep.launch(held, 1, workload, "local", kind, 1)
            whole = alone * (1 - split / sum(sizes.values()))
            for size in options.sizes:
                cells = []
                for backend in options.backends:
                    busiest = max(lockstep.launch(held, size, workload, backend, kind, size))
                    # Only the least that the other weights could take is left out, so any overhead counts as split.
                    others = whole / size if kind == "expert" and backend != "ddp" else whole
                    cells.append(f"{size * (busiest - others) / (alone - whole):.2f}")
                print(f"| {kind} | {precision} | {size} | {' | '.join(cells)} |", flush=True)


def peak(workload: Workload, backend: str, stages: int) -> int:
    contender = Split(workload, backend, "pipeline", stages, 2)
    # This allocates the gradients, and the second window adds to them.
    contender.forward_backward()
    # What only the garbage collector would free counts as held, and the figures are the same in every run.
    gc.disable()
    with Allocations() as allocations:
        contender.forward_backward()
    return allocations.peak


def activations(options: argparse.Namespace) -> None:
    print("| stages | micro-batches | each stage's peak, MiB |\n|---|---|---|")
    for stages in options.sizes:
        for count in (4, 16):
            workload = adapt(PRESETS["cpu"], "pipeline", options, layers=8, accumulation=count)
            peaks = lockstep.launch(peak, stages, workload, options.backends[0], stages)
            print(f"| {stages} | {count} | {', '.join(f'{own / 2**20:.1f}' for own in peaks)} |", flush=True)


def count(workload: Workload, backend: str, kind: str, ranks: int, is_lockstep: bool) -> dict[str, int]:
    warnings.simplefilter("ignore")
    join_fake_group(ranks)
    size = SIMULATED_SIZES[kind]
    if is_lockstep:
        contender: Any = Split(workload, backend, kind, size, 4, is_simulated=True)
    else:
        contender = BY_HAND[kind](workload, backend, size)
        if backend == "ddp":
            contender.model.register_comm_hook(contender.model.process_group, all_reduce_bucket)
    for update in range(3):
        with OtherRanks() as others:
            contender.update(workload.window(update, 0, torch.device("cpu")))
    return others.counts


def traffic(options: argparse.Namespace) -> None:
    columns = ("large", "messages", "bytes", "small", "headers", "roll calls", "small bytes")
    print(f"| Lockstep / by hand | ranks | {' | '.join(columns)} |\n" + "|---" * (2 + len(columns)) + "|")
    for kind in options.kinds:
        for backend in ("fsdp",) if kind == "tensor" else ("ddp", "fsdp"):
            for ranks in options.simulated_ranks:
                given = adapt(SIMULATED, kind, options), backend, kind, ranks
                ours, theirs = (lockstep.launch(count, 1, *given, each)[0] for each in (True, False))
                cells = " | ".join(f"{ours[column]:,} / {theirs[column]:,}" for column in columns)
                print(f"| {kind} {SIMULATED_SIZES[kind]}, {backend} | {ranks} | {cells} |", flush=True)


def take_turns(workload: Workload, backend: str, kind: str, updates: int) -> torch.Tensor:
    """For Lockstep and the hand-written layout, each update's seconds, loss and gradient norm."""
    ours = Split(workload, backend, kind, 2, updates)
    theirs = BY_HAND[kind](workload, backend, 2)
    records = torch.zeros(2, updates, 3, dtype=torch.float64)
    for update in range(updates):
        window = workload.window(update, theirs.data_rank, torch.device("cpu"))
        for index in (update % 2, 1 - update % 2):
            dist.barrier()
            started = time.perf_counter()
            numbers = (ours, theirs)[index].update(window)
            dist.barrier()
            records[index, update] = torch.tensor([time.perf_counter() - started, *numbers])
    return records


def speed(options: argparse.Namespace) -> None:
    print("| kind | backend | time over by hand (target 1.05) | by hand, s | losses within | norms within |")
    print("|---" * 6 + "|")
    for kind in options.kinds:
        for backend in options.backends:
            workload = adapt(TIMED, kind, options)
            updates = workload.warm_up_updates + options.updates
            ours, theirs = lockstep.launch(take_turns, workload.ranks, workload, backend, kind, updates)[0]
            _, losses, norms = (ours / theirs - 1).abs().amax(0).tolist()
            if not (losses < 1e-3 and norms < 1e-2):
                raise SystemExit(
                    f"{kind}, {backend}: losses differ by {losses:.0e}, and norms by {norms:.0e}."
                )
            own, other = (records[workload.warm_up_updates :, 0] for records in (ours, theirs))
            cells = f"{describe(other.tolist(), own.tolist())} | {other.median():.2f} | {losses:.0e} | {norms:.0e}"
            print(f"| {kind} | {backend} | {cells} |", flush=True)


def main() -> None:
    parts = {"state": state, "activations": activations, "traffic": traffic, "time": speed}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--kinds", nargs="+", choices=BY_HAND, default=list(BY_HAND))
    parser.add_argument("--backends", nargs="+", default=["ddp", "fsdp"], help="for all parts but traffic")
    parser.add_argument("--sizes", nargs="+", type=int, default=[2, 4], help="for the two parts on memory")
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "bf16"], default=["fp32", "bf16"])
    parser.add_argument("--simulated-ranks", nargs="+", type=int, default=[64, 1024])
    parser.add_argument("--updates", type=int, default=40, help="that are timed")
    parser.add_argument("--tiny", action="store_true", help="a rehearsal, whose figures mean nothing")
    options = parser.parse_args()
    for name in options.parts:
        print(f"\n{name}\n", flush=True)
        parts[name](options)


if __name__ == "__main__":
    main()
