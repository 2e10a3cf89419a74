"""How far a rank's host memory grows from building a model to the end of `prepare`, on Linux.

Each figure is the largest peak over the ranks, as a fraction of the model in fp32. The same run measures
building the model outside `init_context`, as one would with no help from the strategy.
"""

import contextlib
import itertools
import tempfile

import torch
import transformers

import lockstep
from benchmarks.common.memory import resident_peak
from benchmarks.common.options import Json, Size
from benchmarks.common.processes import import_libraries
from benchmarks.common.reports import print_table, write_json
from benchmarks.common.workloads import LanguageModel

BACKENDS = ("fsdp", "zero3")
CASES = ["outside init_context", "from_pretrained", "from_pretrained, bf16 file", "lazy=True"]
TINY = LanguageModel(vocabulary=128, width=16, layers=2)


def write_files(workload: LanguageModel, folder: str) -> int:
    model = workload.build_model()
    model.save_pretrained(f"{folder}/fp32")
    model.to(torch.bfloat16).save_pretrained(f"{folder}/bf16")
    return 4 * model.num_parameters()


def growth(backend: str, case: str, workload: LanguageModel, folder: str) -> int:
    def build(workload: LanguageModel, folder: str) -> None:
        is_lazy = case == "lazy=True"
        with contextlib.nullcontext() if case == CASES[0] else strategy.init_context(lazy=is_lazy):
            if is_lazy:
                model = workload.build_unseeded()
            else:
                path = f"{folder}/{'bf16' if 'bf16' in case else 'fp32'}"
                model = transformers.LlamaForCausalLM.from_pretrained(path, dtype="float32")
        strategy.prepare(model, workload.build_optimizer)

    with lockstep.create_strategy(backend, device="cpu") as strategy:
        # A tiny model first, so that the code's own pages don't count.
        build(TINY, f"{folder}/tiny")
        before = resident_peak(reset=True)
        build(workload, folder)
        return resident_peak() - before


def main(ranks: Size = 4, width: Size = 1024, layers: Size = 16, json: Json = None) -> None:
    transformers.logging.disable_progress_bar()
    import_libraries()
    workload = LanguageModel(vocabulary=8 * width, width=width, layers=layers)
    results: dict[str, dict[str, float]] = {case: {} for case in CASES}
    with tempfile.TemporaryDirectory() as folder:
        lockstep.launch(write_files, 1, TINY, f"{folder}/tiny")
        (model_bytes,) = lockstep.launch(write_files, 1, workload, folder)
        for case, backend in itertools.product(CASES, BACKENDS):
            busiest = max(lockstep.launch(growth, ranks, backend, case, workload, folder))
            results[case][backend] = busiest / model_bytes
    rows = ([case, *fractions.values()] for case, fractions in results.items())
    print_table([f"{model_bytes / 1e9:.2f} GB in fp32, {ranks} ranks", *BACKENDS], rows)
    write_json(json, {"model_bytes": model_bytes, "growth": results})
