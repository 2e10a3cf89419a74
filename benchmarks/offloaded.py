"""Handing the device and the weights to a generation engine: `offloaded` and `iter_full_weights`.

Memory and time are measured on the tests' CUDA devices: this machine's GPUs, or else simulated ones. The bare copies
take one flat tensor of as many bytes as the model held to pinned memory and back, with and without
freeing it in between.
"""

import collections
from typing import Any

import torch

import lockstep
from benchmarks.common.options import BACKENDS, Backends, Rounds, Tiny
from benchmarks.common.processes import CPU_RANKS, import_libraries
from benchmarks.common.reports import print_table, ratios, with_range
from benchmarks.common.timing import take_turns
from benchmarks.common.workloads import LLAMA_4M, LanguageModel
from lockstep.transfers import empty_on_host
from tests.support import gpu_activity, gpu_ranks, gpus
from tests.support.traffic import Traffic

WORKLOAD = LLAMA_4M.replace(width=1024, layers=2, length=4, batch_size=1)


def leave_and_come_back(strategy: Any, workload: LanguageModel, rounds: int) -> list[Any]:
    before = gpu_activity.memory_in_use()
    model, optimizer = strategy.prepare(workload.build_model(), workload.build_optimizer)
    strategy.backward(workload.loss(model, workload.window(0, 0, strategy.device)[0]), model)
    strategy.step(optimizer)
    strategy.zero_grad(optimizer)
    held = gpu_activity.memory_in_use() - before
    with strategy.offloaded(model):
        left = gpu_activity.memory_in_use() - before
    host = empty_on_host([held], torch.uint8, pinned=True).zero_()
    state = [host.to(strategy.device)]

    def ours(_: int) -> None:
        with strategy.offloaded(model):
            pass

    def in_place(_: int) -> None:
        host.copy_(state[0])
        state[0].copy_(host)

    def freeing(_: int) -> None:
        host.copy_(state.pop())
        torch.cuda.empty_cache()
        state.append(host.to(strategy.device))

    own, *floors = take_turns([ours, freeing, in_place], range(rounds))
    return [held / 1e6, f"{left / held:.3%}", *(with_range(ratios(own, floor)) for floor in floors)]


def gathered_bytes(workload: LanguageModel, backend: str) -> list[float]:
    """In fp32 and in bf16, over those of one all-gather of all weights in that type."""

    def sent(dtype: torch.dtype) -> float:
        with Traffic() as traffic:
            collections.deque(strategy.iter_full_weights(model, dtype=dtype), maxlen=0)
        # An all-gather or a broadcast sends each byte to each other rank once.
        return sum(size * (2 if name == "allreduce" else 1) for name, size in traffic.calls) / (
            count * dtype.itemsize
        )

    model = workload.build_model()
    count = sum(parameter.numel() for parameter in model.parameters())
    with lockstep.create_strategy(backend, device="cpu") as strategy:
        model, _ = strategy.prepare(model, workload.build_optimizer)
        return [sent(torch.float32), sent(torch.bfloat16)]


def main(backends: Backends = BACKENDS, rounds: Rounds = 9, tiny: Tiny = False) -> None:
    workload = WORKLOAD.shrink() if tiny else WORKLOAD
    import_libraries()
    gpus.hide()
    try:
        rows = ([b, *gpu_ranks.on_gpus(b, 2, leave_and_come_back, workload, rounds)[0]] for b in backends)
        print_table(
            ["offloaded", "MB held", "left inside", "time over bare copies that free", "that don't"], rows
        )
    finally:
        gpu_ranks.close_all()
    rows = (
        [b, *(f"{each:.3f}" for each in lockstep.launch(gathered_bytes, CPU_RANKS, workload, b)[0])]
        for b in backends
    )
    print_table(["iter_full_weights' bytes over one all-gather's", "fp32", "bf16"], rows)
