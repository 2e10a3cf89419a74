"""The peak that `lockstep plan` predicts, over the peak tensor memory of real updates.

It runs on the tests' CUDA devices: this machine's GPUs, or else simulated ones, whose allocator counts the same
bytes. The peak is that of the second update, when the optimizer has its state.
"""

import contextlib
import dataclasses
import gc
import tempfile
import types
from collections.abc import Iterator
from typing import Annotated, Any
from unittest import mock

import torch
import torch.distributed as dist
import typer
from torch.utils.data import DataLoader

from benchmarks.common.device_counts import fused_attention
from benchmarks.common.options import Backends
from benchmarks.common.reports import print_table
from benchmarks.common.workloads import MAX_GRAD_NORM, LanguageModel
from lockstep.config.parallel_sizes import ParallelSizes
from tests.support import gpu_ranks, gpus

BACKENDS = ("ddp", "zero1", "zero2", "fsdp", "zero3")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case(LanguageModel):
    width: int = 128
    layers: int = 6
    vocabulary: int = 1024
    heads: int = 4
    key_value_heads: int = 2
    bf16: bool = True
    tokens: int = 32
    tied: bool = False
    checkpoints: bool = False
    offloads: bool = False
    fused_loss: bool = False
    # The capacity that the engines are told of. With little, FSDP and ZeRO-3 keep nothing whole.
    memory: int = 2**34
    # ZeRO's bucket holds all of a model this small, unless it is made as much smaller as the model is.
    bucket: int | None = None
    # The kinds of model parallelism, each of size 2.
    splits: tuple[str, ...] = ()
    ranks: int = 2

    @property
    def sizes(self) -> ParallelSizes:
        return ParallelSizes(**dict.fromkeys(self.splits, 2))

    def config(self, **settings: Any) -> Any:
        return super().config(tie_word_embeddings=self.tied, use_cache=True, **settings)


TIGHT = {"memory": 2**20, "bucket": 50_000}
CASES = {
    "weights": Case(),
    "weights-tight": Case(**TIGHT),
    "fp32": Case(bf16=False, accumulation=1, tied=True),
    "fp32-tight": Case(bf16=False, accumulation=1, **TIGHT),
    "activations": Case(tokens=512, accumulation=1, layers=4, **TIGHT),
    "checkpointing": Case(tokens=256, checkpoints=True, **TIGHT),
    "vocabulary": Case(vocabulary=8192, tokens=64, layers=2, tied=True, **TIGHT),
    "fused-loss": Case(vocabulary=32768, width=32, layers=2, tokens=512, fused_loss=True, **TIGHT),
    "offload": Case(checkpoints=True, offloads=True, **TIGHT),
    # There is room to keep the weights whole, and none for the gradients.
    "larger": Case(width=384, vocabulary=4096, tokens=128, accumulation=3, memory=2**28, bucket=2_000_000),
    "tensor": Case(splits=("tensor",), ranks=4, tokens=128, **TIGHT),
    "expert": Case(splits=("expert",), ranks=4, experts=4, layers=2, tokens=128, **TIGHT),
    "pipeline": Case(splits=("pipeline",), ranks=4, tokens=256, accumulation=4, tied=True, **TIGHT),
    "tensor-pipeline": Case(splits=("tensor", "pipeline"), ranks=4, tokens=256, checkpoints=True, **TIGHT),
}

# Gigabytes, beside which a real GPU's library workspaces are small.
LARGE = {"width": 1024, "layers": 8, "vocabulary": 32000}
GPU_CASES = {
    "gpu-weights": Case(**LARGE, tokens=256, memory=2**35),
    "gpu-activations": Case(**LARGE, tokens=4096, accumulation=1, memory=2**35),
    "gpu-tight": Case(**LARGE, tokens=1024, checkpoints=True, fused_loss=True, memory=2**20),
}
ALL_CASES = CASES | GPU_CASES


def predict(case: Case, backends: list[str]) -> dict[str, int]:
    # Imported only now, once the GPUs are hidden from this process.
    from lockstep.plan import choosing, ranks, stages, tracing, workload

    with tempfile.TemporaryDirectory() as folder:
        case.config().save_pretrained(folder)
        loaded = workload.load_workload(folder, case.tokens, None)
    tracer = tracing.Tracer(
        loaded,
        case.mixed_precision,
        fused_loss=case.fused_loss,
        sizes=case.sizes,
        devices=case.ranks,
        # A tight case only pretends to be short of memory, and the fused loss goes by the device's.
        memory=Case.memory,
    )
    trace = stages.cut_into_stages(tracer.trace(case.checkpoints), tracer.parts.stages)
    setting = ranks.Setting(
        devices=case.ranks,
        sizes=case.sizes,
        memory=case.memory,
        accumulation=case.accumulation,
        offloads=case.offloads,
    )
    with mock.patch.object(ranks, "LARGEST_BUCKET", case.bucket or ranks.LARGEST_BUCKET):
        return {backend: choosing.estimate(backend, trace, setting, {}).peak for backend in backends}


@contextlib.contextmanager
def like_a_gpu() -> Iterator[None]:
    """Left alone, the simulated device keeps all attention probabilities, and gloo copies whole buffers on it."""

    def through_host(collective):
        def run(*args, group=None, async_op=False, **kwargs):
            output, source, *rest = *args, *kwargs.values()
            result = torch.empty_like(output, device="cpu")
            on_host = host_group if dist.get_world_size(group) == dist.get_world_size() else group
            collective(result, source.cpu(), *rest, group=on_host)
            output.copy_(result)
            return types.SimpleNamespace(wait=lambda: None) if async_op else None

        return run

    # Smaller groups come with more ranks than devices, and then use gloo.
    host_group = dist.new_group(backend="gloo")
    with (
        fused_attention(),
        mock.patch.object(dist, "all_gather_single", through_host(dist.all_gather_single)),
        mock.patch.object(dist, "reduce_scatter_single", through_host(dist.reduce_scatter_single)),
        mock.patch("lockstep.strategies.backends.buckets.reduce_scatter_flat", dist.reduce_scatter_single),
    ):
        yield
    dist.destroy_process_group(host_group)


def train(strategy: Any, case: Case, is_simulated: bool) -> int:
    """This rank's peak."""
    from lockstep.strategies.backends import base, zero_config

    with (
        like_a_gpu() if is_simulated else contextlib.nullcontext(),
        mock.patch.object(base, "memory_for_each_rank", return_value=case.memory),
        mock.patch.object(zero_config, "LARGEST_BUCKET", case.bucket or zero_config.LARGEST_BUCKET),
    ):
        gc.collect()
        before = torch.cuda.memory_allocated()
        model, optimizer = strategy.prepare(
            case.build_unseeded(), lambda m: case.build_optimizer(m, fused=True)
        )
        ids = torch.arange(case.tokens) % case.vocabulary
        rows = [{"input_ids": ids, "labels": ids}] * (2 * strategy.data_parallel_size() * case.accumulation)
        for window in strategy.accumulate(strategy.prepare_loader(DataLoader(rows))):
            torch.cuda.reset_peak_memory_stats()
            strategy.forward_backward(window, lambda batch: case.loss(model, batch), model)
            strategy.step(optimizer, max_grad_norm=MAX_GRAD_NORM)
            strategy.zero_grad(optimizer)
        return torch.cuda.max_memory_allocated() - before


def measure(case: Case, backend: str) -> int:
    """The largest of the ranks' peaks."""
    options = {
        "mixed_precision": case.mixed_precision,
        "gradient_accumulation_steps": case.accumulation,
        "activation_checkpointing": case.checkpoints,
    }
    if case.offloads:
        options |= {"offload_optimizer": True, "offload_parameters": backend in ("fsdp", "zero3")}
    if case.fused_loss:
        options["fused_loss"] = True
    if not gpus.IS_SIMULATED:
        # Ranks that share a GPU would take gloo, whose own copies on the device would count.
        options["process_group_backend"] = "nccl"
    options |= case.sizes.in_use()
    return max(gpu_ranks.on_gpus(backend, case.ranks, train, case, gpus.IS_SIMULATED, **options))


def row(name: str, backends: list[str]) -> list[str]:
    case, cells = ALL_CASES[name], dict.fromkeys(backends, "")
    for backend, predicted in predict(case, [b for b in backends if b != "ddp" or not case.offloads]).items():
        measured = measure(case, backend)
        cells[backend] = f"{predicted / measured:.2f} of {measured / 1e6:.1f} MB"
    return [name, *cells.values()]


def main(
    cases: Annotated[list[str] | None, typer.Argument(help=", ".join(ALL_CASES))] = None,
    backends: Backends = BACKENDS,
) -> None:
    names = cases or list(CASES if gpus.IS_SIMULATED else GPU_CASES)
    if unknown := set(names) - set(ALL_CASES):
        raise typer.BadParameter(f"There is no case {min(unknown)}. The cases are {', '.join(ALL_CASES)}.")
    gpus.hide()
    try:
        print_table(["case", *backends], (row(name, backends) for name in names))
    finally:
        gpu_ranks.close_all()
