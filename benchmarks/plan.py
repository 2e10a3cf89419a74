"""The peak that `lockstep plan` predicts, over the peak tensor memory of real updates.

    python benchmarks/plan.py [CASE ...]

It runs on the tests' CUDA devices: this machine's GPUs, or else simulated ones, whose allocator counts the same
bytes. The peak is that of the second update, when the optimizer has its state.
"""

import argparse
import contextlib
import dataclasses
import gc
import json
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).parents[1]))
from lockstep.config.parallel_sizes import ParallelSizes
from tests.support import gpu_ranks, gpus

BACKENDS = ("ddp", "zero1", "zero2", "fsdp", "zero3")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    width: int = 128
    layers: int = 6
    vocabulary: int = 1024
    tokens: int = 32
    tied: bool = False
    mixed_precision: str = "bf16"
    accumulation: int = 2
    checkpoints: bool = False
    offloads: bool = False
    fused_loss: bool = False
    # The capacity that the engines are told of. With little, FSDP and ZeRO-3 keep nothing whole.
    memory: int = 2**34
    # ZeRO's bucket holds all of a model this small, unless it is made as much smaller as the model is.
    bucket: int | None = None
    experts: int = 0
    # The kinds of model parallelism, each of size 2.
    splits: tuple[str, ...] = ()
    ranks: int = 2

    @property
    def sizes(self):
        return ParallelSizes(**dict.fromkeys(self.splits, 2))

    @property
    def config(self):
        return {
            **(
                {"model_type": "mixtral", "num_local_experts": self.experts}
                if self.experts
                else {"model_type": "llama"}
            ),
            "vocab_size": self.vocabulary,
            "hidden_size": self.width,
            "intermediate_size": self.width * 11 // 4,
            "num_hidden_layers": self.layers,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "tie_word_embeddings": self.tied,
        }


TIGHT = {"memory": 2**20, "bucket": 50_000}
CASES = {
    "weights": Case(),
    "weights-tight": Case(**TIGHT),
    "fp32": Case(mixed_precision="no", accumulation=1, tied=True),
    "fp32-tight": Case(mixed_precision="no", accumulation=1, **TIGHT),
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


def predict(case, backends):
    from lockstep.models.parameters import COMPUTE_TYPES
    from lockstep.plan import choosing, ranks, stages, tracing, workload

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(case.config))
        loaded = workload.load_workload(folder, case.tokens, None)
    tracer = tracing.Tracer(
        loaded,
        COMPUTE_TYPES[case.mixed_precision],
        fused_loss=case.fused_loss,
        sizes=case.sizes,
        devices=case.ranks,
    )
    if case.checkpoints:
        tracer.checkpoint_activations()
    trace = stages.cut_into_stages(tracer.trace(), tracer.parts.stages)
    setting = ranks.Setting(
        devices=case.ranks,
        sizes=case.sizes,
        memory=case.memory,
        accumulation=case.accumulation,
        offloads=case.offloads,
    )
    with mock.patch.object(ranks, "LARGEST_BUCKET", case.bucket or ranks.LARGEST_BUCKET):
        return {backend: choosing.estimate(backend, trace, setting, {}).peak for backend in backends}


def measure(case, backend):
    """The largest of the ranks' peaks."""
    config, sizes, case = case.config, case.sizes.in_use(), argparse.Namespace(**dataclasses.asdict(case))

    @contextlib.contextmanager
    def like_a_gpu():
        """Left alone, the simulated device keeps all attention probabilities, and gloo copies whole buffers on it."""

        def flash_attention(
            query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, **_
        ):
            kernel = torch._scaled_dot_product_flash_attention_for_cpu
            return kernel(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]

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
            mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", flash_attention),
            mock.patch.object(dist, "all_gather_single", through_host(dist.all_gather_single)),
            mock.patch.object(dist, "reduce_scatter_single", through_host(dist.reduce_scatter_single)),
        ):
            yield
        dist.destroy_process_group(host_group)

    def train(strategy):
        from transformers import AutoConfig, AutoModelForCausalLM

        from lockstep.strategies.backends import base, zero_config

        with (
            like_a_gpu() if gpus.IS_SIMULATED else contextlib.nullcontext(),
            mock.patch.object(base, "memory_for_each_rank", return_value=case.memory),
            mock.patch.object(zero_config, "LARGEST_BUCKET", case.bucket or zero_config.LARGEST_BUCKET),
        ):
            gc.collect()
            before = torch.cuda.memory_allocated()
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
            model, optimizer = strategy.prepare(
                model, lambda m: torch.optim.AdamW(m.parameters(), fused=True)
            )
            ids = torch.arange(case.tokens) % case.vocabulary
            rows = [{"input_ids": ids, "labels": ids}] * (
                2 * strategy.data_parallel_size() * case.accumulation
            )
            for window in strategy.accumulate(strategy.prepare_loader(DataLoader(rows))):
                torch.cuda.reset_peak_memory_stats()
                strategy.forward_backward(window, lambda batch: model(**batch).loss, model)
                strategy.step(optimizer, max_grad_norm=1.0)
                strategy.zero_grad(optimizer)
            return torch.cuda.max_memory_allocated() - before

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
    return max(gpu_ranks.on_gpus(backend, case.ranks, train, **options, **sizes))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases := CASES | GPU_CASES))
    names = parser.parse_args().cases or list(CASES if gpus.IS_SIMULATED else GPU_CASES)
    if unknown := set(names) - set(cases):
        parser.error(f"There is no case {min(unknown)}. The cases are {', '.join(cases)}.")
    gpus.hide()
    print(f"| case | {' | '.join(BACKENDS)} |\n|---|{'---|' * len(BACKENDS)}")
    try:
        for name in names:
            case = cases[name]
            backends = [backend for backend in BACKENDS if backend != "ddp" or not case.offloads]
            cells = dict.fromkeys(BACKENDS, "")
            for backend, predicted in predict(case, backends).items():
                measured = measure(case, backend)
                cells[backend] = f"{predicted / measured:.2f} of {measured / 1e6:.1f} MB"
            print(f"| {name} | {' | '.join(cells.values())} |", flush=True)
    finally:
        gpu_ranks.close_all()


if __name__ == "__main__":
    main()
