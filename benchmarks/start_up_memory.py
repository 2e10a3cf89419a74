"""How far a rank's host memory grows from building a model to the end of `prepare`, on Linux.

    python benchmarks/start_up_memory.py

Each figure is the largest peak over the ranks, as a fraction of the model in fp32. The same run measures
building the model outside `init_context`, as one would with no help from the strategy.
"""

import argparse
import contextlib
import importlib
import json
import os
import re
import tempfile
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.utils import logging

import lockstep

CASES = ["outside init_context", "from_pretrained", "from_pretrained, bf16 file", "lazy=True"]


def llama(width: int, layers: int) -> LlamaConfig:
    sizes = {"hidden_size": width, "intermediate_size": 11 * width // 4, "num_hidden_layers": layers}
    return LlamaConfig(vocab_size=8 * width, num_attention_heads=8, **sizes)


def write_files(config: LlamaConfig, folder: str) -> int:
    model = LlamaForCausalLM(config)
    model.save_pretrained(f"{folder}/fp32")
    model.to(torch.bfloat16).save_pretrained(f"{folder}/bf16")
    return 4 * model.num_parameters()


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def growth(backend: str, case: str, config: LlamaConfig, folder: str) -> int:
    def build(config: LlamaConfig, folder: str) -> None:
        is_lazy = case == "lazy=True"
        with contextlib.nullcontext() if case == CASES[0] else strategy.init_context(lazy=is_lazy):
            path = f"{folder}/{'bf16' if 'bf16' in case else 'fp32'}"
            model = (
                LlamaForCausalLM(config)
                if is_lazy
                else LlamaForCausalLM.from_pretrained(path, dtype="float32")
            )
        strategy.prepare(model, lambda m: torch.optim.AdamW(m.parameters()))

    with lockstep.create_strategy(backend, device="cpu") as strategy:
        # A tiny model first, so that the code's own pages don't count.
        build(llama(16, 2), f"{folder}/tiny")
        Path("/proc/self/clear_refs").write_text("5")
        before = resident_bytes("VmRSS")
        build(config, folder)
        return resident_bytes("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    # Once here, and not in every forked rank.
    os.environ["DS_ACCELERATOR"] = "cpu"
    importlib.import_module("deepspeed")
    config = llama(arguments.width, arguments.layers)
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        lockstep.launch(write_files, 1, llama(16, 2), f"{folder}/tiny")
        (model_bytes,) = lockstep.launch(write_files, 1, config, folder)
        for case in CASES:
            results[case] = {
                backend: max(lockstep.launch(growth, arguments.ranks, backend, case, config, folder))
                / model_bytes
                for backend in ("fsdp", "zero3")
            }
    table = Table(
        "built", "fsdp", "zero3", title=f"{model_bytes / 1e9:.2f} GB in fp32, {arguments.ranks} ranks"
    )
    for case, fractions in results.items():
        table.add_row(case, *(f"{fraction:.2f}" for fraction in fractions.values()))
    Console().print(table)
    if arguments.json:
        arguments.json.write_text(json.dumps({"model_bytes": model_bytes, "growth": results}, indent=2))


if __name__ == "__main__":
    main()
