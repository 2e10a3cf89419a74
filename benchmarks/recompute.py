"""What each kind of activation checkpointing holds after the forward pass, and what it computes again.

Both are counts, in bf16, of models with the proportions of well-known ones at a sixteenth of their width and length.
"""

from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

import lockstep
from benchmarks.common.memory import Allocations
from benchmarks.common.options import Tiny
from benchmarks.common.processes import silence_libraries
from benchmarks.common.reports import print_table
from benchmarks.common.workloads import LanguageModel

KINDS = (False, "selective", 0.5, True)
LAYERS = 8


def llama(width: int, mlp_width: int, heads_for_each_key: int) -> LanguageModel:
    sizes = {"width": width, "mlp_width": mlp_width, "key_value_heads": 8 // heads_for_each_key}
    return LanguageModel(bf16=True, vocabulary=64, layers=LAYERS, length=128, accumulation=1, **sizes)


MODELS = {
    "Llama 1.1B": llama(128, 352, 8),
    "Llama 3 8B": llama(256, 896, 4),
    "Llama 2 7B": llama(256, 688, 1),
}


def count_attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    """PyTorch has no formula for its CPU kernel. Keys and values count once for each head that reads them."""
    return sdpa_flop_count(query, *((*query[:2], *each[2:]) for each in (key, value)))


def measure(workload: LanguageModel, kind: bool | float | str) -> tuple[int, int, float]:
    """The bytes that the blocks hold, the operations of the backward pass, and the gradient's norm."""
    options = {"device": "cpu", "mixed_precision": workload.mixed_precision, "activation_checkpointing": kind}
    with lockstep.create_strategy("local", **options) as strategy:
        model, optimizer = strategy.prepare(workload.build_model().train(), workload.build_optimizer)
        allocations, live = Allocations(), []
        first, *_, last = workload.blocks(model)
        # The first block's input stands in for the last one's output.
        first.register_forward_pre_hook(lambda *_: live.append(allocations.live))
        last.register_forward_hook(lambda *_: live.append(allocations.live))
        with allocations:
            loss = workload.loss(model, workload.window(0, 0)[0])
        attention = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: count_attention}
        with FlopCounterMode(display=False, custom_mapping=attention) as counter:
            strategy.backward(loss, model)
        return live[1] - live[0], counter.get_total_flops(), strategy.step(optimizer).grad_norm


def rows(name: str, workload: LanguageModel) -> list[list[Any]]:
    found = {kind: measure(workload, kind) for kind in KINDS}
    (plain_bytes, plain_flops, norm), (_, full_flops, _) = found[False], found[True]
    if any(abs(each[2] - norm) > 1e-6 * norm for each in found.values()):
        raise RuntimeError(f"The gradients of {name} differ between the kinds: {found}")
    return [
        [name, str(kind), f"{held / plain_bytes:.3f}", (flops - plain_flops) / (full_flops - plain_flops)]
        for kind, (held, flops, _) in found.items()
        if kind
    ]


def main(tiny: Tiny = False) -> None:
    silence_libraries()
    chosen = {"tiny": MODELS["Llama 1.1B"].shrink()} if tiny else MODELS
    headings = ["model", "activation_checkpointing", "activations / plain", "extra operations / full"]
    print_table(headings, (row for name, workload in chosen.items() for row in rows(name, workload)))
